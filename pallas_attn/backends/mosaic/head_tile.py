"""One head of one row tile, as a warpgroup sees it: what it holds throughout, and how its results leave."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_attn.algorithm import dropout, remainder, scores
from pallas_attn.algorithm.softmax import OnlineSoftmax
from pallas_attn.backends.mosaic.aux_inputs import AuxKind, AuxSpec, Gains
from pallas_attn.backends.mosaic.outputs import BackwardOutputs, Output, Store, Sums
from pallas_attn.backends.mosaic.refs import Cut, Ref, divide, span
from pallas_attn.backends.mosaic.spec import Spec, TileInfo
from pallas_attn.core.arrays import Index, Scalar
from pallas_attn.core.operands import Operands
from pallas_attn.core.passes import Attended, remainder_width

type _Summary = tuple[TileInfo, list[Array]]  # What outlives a head tile's loop: its scalars.


class RowGradients[T](NamedTuple):
    """The gradients that stay on chip for a whole work tile. A pass has those that are not `None`."""

    dk_or_dq: T | None
    dv: T | None

    @staticmethod
    def among[U](outputs: BackwardOutputs[U], spec: Spec) -> "RowGradients[U]":
        return RowGradients(outputs.dk if spec.computes.keys_are_rows else outputs.dq, outputs.dv)


@dataclasses.dataclass(frozen=True, kw_only=True)
class HeadTile:
    spec: Spec
    info: TileInfo
    held: dict[AuxSpec, Array]  # The scalars, and the vectors along the rows.
    row_offset: Index  # The warpgroup's first row, within the row tile.
    height: int

    @property
    def first_row(self) -> Array:
        return self.spec.first_row(self.info) + self.row_offset

    @property
    def rows(self) -> Cut:
        return span(self.first_row, self.height)

    @property
    def scalars(self) -> Operands[Array]:
        """The operands that are one number for the whole head tile; `None` for the others."""
        return self.spec.aux.tree.operands.map(lambda aux, _: self.held[aux] if aux.kind is AuxKind.SCALAR else None)

    @property
    def units(self) -> scores.Units:
        return scores.Units.of(self.spec.problem, self.scalars)

    @property
    def gains(self) -> Gains[Scalar]:
        """The last factor of each gradient."""
        scale = scores.scale_of(self.scalars, self.spec.problem.settings) + jnp.float32(0)
        gains = Gains[Scalar](dq=scale, dk=scale, dv=self.dropout_gain, d_scores=1.0)
        if (scaled := self.spec.aux.tree.gains) is None:
            return gains
        return Gains._make(gain * self.held[aux] for gain, aux in zip(gains, scaled, strict=True))

    @property
    def dropout_gain(self) -> float:
        return dropout.gain(self.spec.problem.settings.dropout_rate)

    def start_softmax(self) -> OnlineSoftmax:
        problem, zeros = self.spec.problem, self.spec.layout.zeros(self.height)
        has_unit = self.spec.scales_values and self.spec.dtype == jnp.float16  # bfloat16 has range enough.
        return OnlineSoftmax.start(zeros, problem.query.dtype, fused=self.units.bounded, has_unit=has_unit)

    def finish_softmax(self, softmax: OnlineSoftmax, outputs: Attended[Output]) -> Array:
        """Stores the statistics, and returns the factor that makes each row of the accumulator the output."""
        sinks = self.spec.aux.tree.operands.sinks
        factor, stats = softmax.finish(self.units, None if sinks is None else self.held[sinks])
        for output, vector in zip(outputs.stats, stats, strict=True):
            output.ref[self._split_and_batch, self.info.head, self.rows] = vector
        return factor * self.dropout_gain

    def store_output(self, acc: Array, factor: Array, outputs: Attended[Output], store: Store) -> None:
        layout, dtype, index = (
            self.spec.layout,
            outputs.out.spec.dtype,
            (self._split_and_batch, self.rows, self.info.head),
        )
        out = layout.scale_rows(acc, factor)
        store(out, outputs.out, index, 0)
        if outputs.remainder is not None:
            if missing := 2 * remainder_width(out.shape[1]) - out.shape[1]:
                out = jnp.concatenate([out, layout.zeros(len(out), missing)], 1)
            words = remainder.encode(out, out.astype(dtype).astype(out.dtype), dtype)
            store(lax.bitcast_convert_type(words, dtype), outputs.remainder, index, 0)

    @property
    def _split_and_batch(self) -> Array:
        return divide(self.info.row_tile, self.spec.key_splits)[1] * self.spec.schedule.batch_size + self.info.batch

    def start_sums(self, outputs: Sums[Output]) -> Sums[Array]:
        return jax.tree.map(lambda _: self.spec.layout.zeros(self.height), outputs)

    def store_sums(self, sums: Sums[Array], outputs: Sums[Output]) -> None:
        for output, vector in zip(jax.tree.leaves(outputs), jax.tree.leaves(sums), strict=True):
            output.ref[self.info.batch, self.info.head, self.rows] = vector

    def store_row_gradients(
        self, gradients: RowGradients[Array] | RowGradients[Ref], outputs: BackwardOutputs[Output], store: Store
    ) -> None:
        gains = self.gains
        factors = gains.dk if self.spec.computes.keys_are_rows else gains.dq, gains.dv
        for output, gradient, factor in zip(RowGradients.among(outputs, self.spec), gradients, factors, strict=True):
            if output is not None and gradient is not None:
                index = self.info.batch, self.rows, self.spec.head_among(output.spec.shape[-2], self.info)
                store(gradient[...] * factor if output.spec.scaled else gradient[...], output, index, 0)

    def store_dq(self, dq: Array, output: Output, first_query: Array, column: Index, store: Store) -> None:
        """One step's share of dQ, in the fused pass."""
        index = self.info.batch, span(first_query, len(dq)), self.info.head
        store(dq * self.gains.dq if output.spec.scaled else dq, output, index, column)


def each_bundle[C](
    spec: Spec, row_offset: Index, height: int, body: Callable[[Array, C], tuple[list[HeadTile], C]], carry: C
) -> tuple[list[HeadTile], C]:
    """Runs `body(n, carry)` for each head of a work tile. It returns a head tile for each member.

    The last come back, to store what the heads have summed.
    """
    scalars, zero = spec.aux.of(AuxKind.SCALAR), jnp.int32(0)

    def run(n: Array, state: tuple[list[_Summary], C]) -> tuple[list[_Summary], C]:
        tiles, carry = body(n, state[1])
        return [(tile.info, [tile.held[aux] for aux in scalars]) for tile in tiles], carry

    start = [(TileInfo._make(zero for _ in TileInfo._fields), [aux.decode(zero) for aux in scalars])] * spec.members
    summaries, carry = lax.fori_loop(zero, jnp.int32(spec.heads_per_tile), run, (start, carry))
    tiles = [
        HeadTile(
            spec=spec, info=info, held=dict(zip(scalars, values, strict=True)), row_offset=row_offset, height=height
        )
        for info, values in summaries
    ]
    return tiles, carry


def each_head_tile[C](
    spec: Spec, row_offset: Index, height: int, body: Callable[[Array, C], tuple[HeadTile, C]], carry: C
) -> tuple[HeadTile, C]:
    """`each_bundle`, for an architecture that makes no bundles."""

    def alone(n: Array, carry: C) -> tuple[list[HeadTile], C]:
        tile, carry = body(n, carry)
        return [tile], carry

    (tile,), carry = each_bundle(spec, row_offset, height, alone, carry)
    return tile, carry
