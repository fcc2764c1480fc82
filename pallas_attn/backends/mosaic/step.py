"""One tile of scores, as a warpgroup sees it: everything between the matmuls."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_attn.algorithm import dropout, scores
from pallas_attn.algorithm.masking import Band, Frame
from pallas_attn.algorithm.relative_bias import RelativeTiles
from pallas_attn.algorithm.softmax import Absorbed, OnlineSoftmax
from pallas_attn.backends.mosaic import elementwise
from pallas_attn.backends.mosaic.aux_inputs import AuxKind, AuxSpec, outer_index
from pallas_attn.backends.mosaic.head_tile import HeadTile
from pallas_attn.backends.mosaic.outputs import BackwardOutputs, Output, Store, Sums
from pallas_attn.backends.mosaic.refs import Ref, span
from pallas_attn.backends.mosaic.spec import Spec
from pallas_attn.core.arrays import Index, fill_in, map_present
from pallas_attn.core.operands import Operands


class Scored(NamedTuple):
    scores: scores.Scores
    operands: Operands[Array]  # A tile or a scalar for each.
    frame: Frame


def _with_float16_mantissa(x: Array) -> Array:
    """Rounds a float32 as float16 will once it is scaled, whatever its exponent is now."""
    return lax.bitcast_convert_type((lax.bitcast_convert_type(x, jnp.int32) + 0x1000) & ~0x1FFF, jnp.float32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Step:
    tile: HeadTile
    column: Array
    masked: bool
    buffer: Callable[[AuxSpec], Ref]  # Where this step's part of an operand is.

    @property
    def spec(self) -> Spec:
        return self.tile.spec

    def score(self, products: Array) -> Scored:
        """S, from a tile of q·k."""
        aux, frame = self.spec.aux.tree, self._frame()
        operands = aux.operands.map(lambda x, _: self._read(x) if self.masked or not x.masked_only else None)
        if aux.relative is not None and self.masked:
            operands = operands.replace(table=self._read(aux.relative.strip))
        elif aux.relative is not None:
            ends = self._read(aux.relative.before), self._read(aux.relative.after)
            operands = operands.replace(table=jnp.where(self._lies_before(frame), *ends))
        x = scores.score(products, operands, frame, self.tile.units, self.spec.problem.settings, masked=self.masked)
        return Scored(x, operands, frame)

    def absorb(self, softmax: OnlineSoftmax, scored: Scored, *, count: bool = True) -> Absorbed:
        """The forward pass's weights, ready to be rounded and to multiply V.

        Without `count`, the caller adds them to the row's sum. It may only if nothing drops or scales them.
        """
        absorbed = softmax.absorb(scored.scores.values, self.tile.units, self._spread)
        if (scales := scored.operands.value_outliers) is not None:
            rounded = _with_float16_mantissa(absorbed.weights)
            absorbed = absorbed._replace(softmax=absorbed.softmax.count(rounded), weights=rounded)
        elif count:
            rounded = self.spec.layout.to_float32(absorbed.weights.astype(self.spec.problem.query.dtype))
            absorbed = absorbed._replace(softmax=absorbed.softmax.count(rounded))
        if scales is None and (scales := scored.operands.value_scales) is not None and self.masked:
            scales = jnp.where(absorbed.weights > 0, scales, 0)  # Those of slots that are not in use may be NaN.
        if softmax.unit is not None:
            absorbed = absorbed.with_value_scales(scales, self._spread)
        elif scales is not None:
            absorbed = absorbed._replace(weights=absorbed.weights * scales)
        return absorbed._replace(weights=self.drop(absorbed.weights, scored))

    def weights(self, scored: Scored) -> Array:
        """The backward pass's P."""
        stats = self.spec.aux.tree.stats
        assert stats is not None
        return scores.weights(scored.scores, self._read(stats.row_max), self._read(stats.log_sum), self.tile.units)

    def drop(self, weights: Array, scored: Scored) -> Array:
        return dropout.drop(weights, scored.operands, self.spec.problem.settings.dropout_rate)

    def differentiate(
        self,
        scored: Scored,
        weights: Array,
        d_weights: Array,
        sums: Sums[Array],
        outputs: BackwardOutputs[Output],
        store: Store,
    ) -> tuple[Array, Sums[Array]]:
        """dS, ready to multiply Q and K, from P and dP. The operands' gradients are stored or summed on the way."""
        settings, stats = self.spec.problem.settings, self.spec.aux.tree.stats
        assert stats is not None
        delta = self._read(stats.delta)
        if not jax.tree.leaves((outputs.dense, outputs.d_strip, outputs.sums)):
            # The cap's factor joins the weights early, which frees the registers of the tanh.
            weights = scores.through_cap(weights, scored.scores)
            return scores.score_gradient(weights, d_weights, delta, scored.operands, settings), sums
        d_scores = scores.score_gradient(weights, d_weights, delta, scored.operands, settings)
        true = d_scores if self.spec.aux.tree.gains is None else d_scores * self.tile.gains.d_scores
        wanted = fill_in(outputs.dense, outputs.sums.operands)
        terms = scores.operand_terms(true, scored.operands, scored.frame, wanted)
        map_present(lambda output, term: self._add_tile(term, output, store), outputs.dense, terms)
        if outputs.d_strip is not None and self.masked:
            self._add_to_strip(true, scored.frame, outputs.d_strip, store)
        d_products = scores.through_cap(d_scores, scored.scores)
        return d_products, Sums(
            operands=map_present(lambda so_far, term: so_far + term.sum(1), sums.operands, terms),
            relative=self._add_to_ends(true, scored.frame, sums.relative),
        )

    def _spread(self, vector: Array) -> Array:
        return self.spec.layout.spread_rows(vector, self.spec.grid.columns)

    def _read(self, aux: AuxSpec | None) -> Array:
        """A tile or a scalar."""
        assert aux is not None
        tile = self.tile
        if aux in tile.held:
            return tile.held[aux] if aux.kind is AuxKind.SCALAR else self._spread(tile.held[aux])
        return self.spec.aux.read(aux, self.buffer(aux), tile.row_offset, tile.height)

    def _frame(self) -> Frame:
        tile, spec = self.tile, self.spec
        rows = tile.first_row + spec.layout.row_indices(tile.height)
        if spec.folded_tokens:
            rows = lax.rem(rows, jnp.int32(spec.folded_tokens))
        lane, steps = spec.layout.column_indices(tile.height, spec.grid.columns)
        band = Band.of(tile.scalars, spec.problem.settings, spec.grid.transposed, spec.grid.ends)
        return Frame(
            band=band,
            rows=rows,
            origin=lane + self.column,
            steps=steps,
            spread=self._spread,
            run=elementwise.run,
            masked=self.masked,
        )

    def _lies_before(self, frame: Frame) -> Array:
        """For a tile that is out of the relative bias's reach: on which side."""
        return self.column - self.spec.first_row(self.tile.info) < frame.band.shift

    def _outer_index(self, output: Output) -> Index:
        return outer_index(output.spec.outer, self.spec.problem.batch, self.tile.info.batch, self.tile.info.head)

    def _add_tile(self, term: Array, output: Output, store: Store) -> None:
        store(term, output, (self._outer_index(output), self.tile.rows), self.column)

    def _add_to_strip(self, d_scores: Array, frame: Frame, output: Output, store: Store) -> None:
        tile, strip, outer = self.tile, self.spec.strip, self._outer_index(output)
        assert strip is not None
        copy = tile.info.row_tile if output.spec.shape[1] > 1 else 0
        start = strip.start(self.spec.first_row(tile.info), self.column, frame.band.shift)
        store(d_scores, output, (outer, copy, span(tile.row_offset, tile.height)), start)

    def _add_to_ends(
        self, d_scores: Array, frame: Frame, ends: RelativeTiles[Array | None] | None
    ) -> RelativeTiles[Array | None] | None:
        if ends is None or self.masked:
            return ends
        row_sums, is_before = d_scores.sum(1), self._lies_before(frame)
        before, after = jnp.where(is_before, row_sums, 0), jnp.where(is_before, 0, row_sums)
        return jax.tree.map(jnp.add, ends, RelativeTiles(strip=None, before=before, after=after))
