"""A relative bias as a dense bias with few distinct tiles.

A tile's bias depends only on its distance from the diagonal, so every tile is a window into one strip,
as high as a tile and a little wider than the table. Past the table's reach it is one number a side.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_attn.core.arrays import Index, Shape, round_up, sum_to
from pallas_attn.core.problem import Problem


class RelativeTiles[T](NamedTuple):
    """The operands that stand for a table."""

    strip: T  # [*b, H, rows, width], in the orientation of the tiles.
    before: T  # [*b, H, 1, 1]: the bias of columns far before the row.
    after: T


def as_dense_bias(problem: Problem) -> Problem:
    """The same problem with its table looked up for every score. For a few queries that is smaller than strips."""
    table, offset = problem.operands.table, problem.operands.offset
    assert table is not None
    assert offset is not None
    reach = table.shape[-1] // 2
    distance = jnp.arange(problem.keys) - jnp.arange(problem.queries)[:, None] - offset
    bias = jnp.take_along_axis(table, jnp.clip(distance, -reach, reach) + reach, -1, mode="promise_in_bounds")
    return problem.with_operands(table=None, biases=(*problem.operands.biases, bias))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Strip:
    reach: int
    rows: int
    columns: int
    granule: int  # Divides the start of every tile, and so the start of every window.
    transposed: bool

    @staticmethod
    def of(problem: Problem, *, rows: int, columns: int, granule: int, transposed: bool) -> "Strip | None":
        if problem.operands.table is None:
            return None
        reach = problem.operands.table.shape[-1] // 2
        return Strip(reach=reach, rows=rows, columns=columns, granule=granule, transposed=transposed)

    @property
    def last_start(self) -> int:
        return round_up(2 * self.reach + self.columns + self.rows + self.granule - 3, self.granule)

    @property
    def width(self) -> int:
        return self.last_start + self.columns

    def _slack(self, shift: Index) -> Index:
        """How far the strip starts before the last window that is wholly out of reach."""
        return (shift - self.reach - self.columns + 1) & (self.granule - 1)

    def start(self, row: Index, column: Index, shift: Index) -> Array:
        """Where the window of the tile at (row, column) starts."""
        start = column - row - shift + self.reach + self.columns - 1 + self._slack(shift)
        return jnp.minimum(jnp.maximum(start, 0), self.last_start)

    def is_near(self, row: Array, column: Array, shift: Index) -> Array:
        corner = column - row - shift
        return (corner + self.columns - 1 > -self.reach) & (corner - self.rows + 1 < self.reach)

    def build(self, table: Array | None, offset: Array | None) -> RelativeTiles[Array]:
        """Only pads, slices and reshapes, so that its transpose adds in a fixed order."""
        assert table is not None
        line = table[..., 0, ::-1] if self.transposed else table[..., 0, :]
        length = self.width + self.rows
        lead = self.rows + self.columns + self.granule - 3
        edges = [(0, 0)] * (line.ndim - 1) + [(lead, length + self.granule - lead - line.shape[-1])]
        padded = jnp.pad(line, edges, mode="edge")
        shift = 0 if offset is None else (-offset if self.transposed else offset)[..., 0, 0]
        cut = jnp.vectorize(lambda x, start: lax.dynamic_slice_in_dim(x, start, length), signature="(n),()->(m)")
        diagonals = cut(padded, self.granule - 1 - self._slack(shift))
        # Read with a row length one shorter, each copy of the line lands one place further right.
        outer = diagonals.shape[:-1]
        copies = jnp.broadcast_to(diagonals[..., None, :], (*outer, self.rows, length)).reshape(*outer, -1)
        skewed = copies[..., : self.rows * (length - 1)].reshape(*outer, self.rows, length - 1)
        return RelativeTiles(strip=skewed[..., self.rows - 1 :], before=line[..., :1, None], after=line[..., -1:, None])

    def fold(self, gradient: RelativeTiles[Array], shape: Shape, offset: Array | None) -> Array:
        """The gradient of a table of this shape, from that of `build`'s result."""
        built, pull = jax.vjp(lambda table: self.build(table, offset), jnp.zeros(shape, gradient.strip.dtype))
        return pull(jax.tree.map(lambda g, like: sum_to(g, like.shape), gradient, built))[0]

    def gradient_shape(self, table_shape: Shape, offset: Array | None) -> Shape:
        outer = jnp.broadcast_shapes(table_shape[:-2], () if offset is None else offset.shape[:-2])
        return (*outer, self.rows, self.width)
