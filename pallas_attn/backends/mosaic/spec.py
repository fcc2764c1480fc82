"""One launch, as any architecture sees it.

A work tile is one row tile, whose resident tensors are loaded once. It has a head tile for each of its query heads,
and each step of a head tile streams one column tile of two tensors past them.

    pass             rows       resident    streamed
    forward          queries    Q           K, V
    dK, dV or both   keys       K, V        Q, dO
    dQ on its own    queries    Q, dO       K, V

In the pass for a bias's gradient, a work tile is one tile of scores, and each step brings another head that shares it.
"""

import dataclasses
import enum
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_attn.algorithm.block_sparsity import TileGrid
from pallas_attn.algorithm.masking import Band
from pallas_attn.algorithm.relative_bias import Strip
from pallas_attn.backends.mosaic.aux_inputs import AuxInputs
from pallas_attn.backends.mosaic.layouts import TileLayout
from pallas_attn.backends.mosaic.outputs import BackwardOutputs, OutputSpec
from pallas_attn.backends.mosaic.refs import divide
from pallas_attn.backends.mosaic.schedule import Schedule
from pallas_attn.core.passes import Attended
from pallas_attn.core.problem import Problem
from pallas_attn.core.storage import Storage


class Pass(enum.Flag):
    """What a launch computes."""

    FORWARD = enum.auto()
    DK = enum.auto()
    DV = enum.auto()
    DQ = enum.auto()
    D_BIAS = enum.auto()
    FUSED = DK | DV | DQ

    @property
    def keys_are_rows(self) -> bool:
        return bool(self & (Pass.DK | Pass.DV))

    def accumulator_width(self, problem: Problem) -> int:
        """The columns of the gradients that stay on chip for a whole work tile."""
        keeps_dk_or_dq = bool(self & (Pass.DK | Pass.DQ))
        return problem.key.shape[-1] * keeps_dk_or_dq + problem.value.shape[-1] * (Pass.DV in self)


class Tensors[T](NamedTuple):
    """The two tensors of one side: K and V, or Q and dO."""

    k_or_q: T
    v_or_do: T


class TileInfo(NamedTuple):
    """What identifies a head tile."""

    steps: Array
    masked_steps: Array  # So many of them come first and are masked.
    batch: Array
    head: Array
    row_tile: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class LaunchSpec[Outputs]:
    name: str
    computes: Pass
    problem: Problem
    aux: AuxInputs
    strip: Strip | None
    resident: Tensors[Array] | Tensors[Array | None]  # A pass that does not compute dP has no second.
    streamed: Tensors[Array]
    schedule: Schedule
    outputs: Outputs
    heads_per_tile: int = 1  # The head tiles in each work tile.
    unpadded: bool = False  # The tensors are as the caller gave them, and not padded as the problem's are.
    members: int = 1  # Of a bundle: the batch indices in each work tile.
    key_splits: int = 1  # So many work tiles share each row tile.
    folded_tokens: int = 0  # If heads are folded into the rows: the rows of each head.

    @property
    def grid(self) -> TileGrid:
        return self.aux.grid

    @property
    def layout(self) -> TileLayout:
        return self.aux.layout

    def first_row(self, info: TileInfo) -> Array:
        return divide(info.row_tile, self.key_splits)[0] * self.grid.rows

    def only_column(self, info: TileInfo) -> Array:
        """Where a work tile starts if each column tile has its own."""
        return divide(info.row_tile, self.key_splits)[1] * self.grid.columns

    def head_among(self, heads: int, info: TileInfo) -> Array:
        """The head that a head tile uses, in a tensor with so many."""
        return divide(info.head, self.problem.heads // heads)[0]

    @property
    def has_masked_tiles(self) -> bool:
        return has_masked_tiles(self.problem, self.aux)

    @property
    def scales_values(self) -> bool:
        """Whether the forward pass multiplies the weights by a scale for each value."""
        return self.problem.operands.value_outliers is not None or self.problem.operands.value_scales is not None

    @property
    def counts_late(self) -> bool:
        """Whether weights may join the row's sum as they multiply the values. They are rounded by then."""
        return not (self.problem.settings.dropout_rate or self.scales_values)

    @property
    def dtype(self) -> jnp.dtype:
        """That of the matmuls' factors. A cache may be narrower."""
        return self.problem.query.dtype

    @property
    def storages(self) -> Tensors[Storage]:
        """Those of the streamed tensors. Only a forward pass has caches."""
        return Tensors(self.problem.key_storage, self.problem.value_storage)

    def each_step[C](self, info: TileInfo, first: int, body: Callable[[Array, C, bool], C], carry: C) -> C:
        """Runs `body(i, carry, masked)` from step `first`: one loop for the masked tiles, then one for the full."""
        first_full = jnp.int32(first)
        if self.has_masked_tiles:
            carry = lax.fori_loop(first_full, info.masked_steps, lambda i, c: body(i, c, True), carry)
            first_full = jnp.maximum(info.masked_steps, first_full)
        return lax.fori_loop(first_full, info.steps, lambda i, c: body(i, c, False), carry)


type ForwardSpec = LaunchSpec[Attended[OutputSpec]]
type BackwardSpec = LaunchSpec[BackwardOutputs[OutputSpec]]
type Spec = ForwardSpec | BackwardSpec


def has_masked_tiles(problem: Problem, aux: AuxInputs) -> bool:
    band = Band.of(problem.operands, problem.settings, False, aux.grid.ends)
    limits = band.before, band.after, band.row_limit, band.column_limit
    return any(limit is not None for limit in limits) or any(spec.masked_only for spec in aux.specs)
