"""How operands reach a kernel. The shape of each decides how it travels."""

import dataclasses
import enum
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn import plan
from pallas_attn.backends.kernels import tiles
from pallas_attn.backends.kernels.tiles import MATRIX, PER_COLUMN, PER_ROW, ROWS, Ref, divide, span
from pallas_attn.problem import Index, Operands, Shape, Upstream, pad_axes
from pallas_attn.relative import Relative


class Inputs(NamedTuple):
    """All that a kernel reads besides the query, key, value and output gradient."""

    operands: Operands
    relative: Relative | None = None
    upstream: Upstream | None = None


class Kind(enum.Enum):
    SCALAR = enum.auto()  # Sent with the job.
    ROWS = enum.auto()  # A vector, sent with the job and kept in registers.
    COLUMNS = enum.auto()  # A vector, sent with each step.
    BITS = enum.auto()  # A dense mask, 32 columns to a word, sent with each step.
    TILE = enum.auto()  # A dense bias, in its own orientation.
    STRIP = enum.auto()  # A relative bias.


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    kind: Kind
    outer: Shape  # [*b, h]
    dtype: Any
    partial_only: bool  # Whole tiles do without it.


def slab(outer: Shape, batch: Shape, row: Array, head: Index) -> Index:
    """Where a row and head lie in an array whose axes `outer`, broadcast to `[*batch, heads]`, are flattened."""
    index: Index = head if outer[-1] > 1 else 0
    if outer[:-1] == batch:
        return index + row * outer[-1]
    for axis, size in enumerate(outer[:-1]):
        if size > 1:
            position = divide(divide(row, math.prod(batch[axis + 1 :]))[0], size)[1]
            index += position * math.prod(outer[axis + 1 :])
    return index


class Feed:
    """Scalars and vectors travel as 32-bit words, so that one small buffer can hold them all.

    With `clips`, operands go through shared memory by copies that stop at an array's edge. Without,
    they are read straight from global memory, padded to whole tiles.
    """

    def __init__(self, inputs: Inputs, grid: plan.Grid, clips: bool) -> None:
        self.grid, self.inputs, self.clips = grid, inputs, clips
        self.multiples = (8, 8) if clips else (grid.rows, grid.columns)  # Of the tokens along the rows and columns.
        self.tree = jax.tree.map_with_path(self._source, inputs)
        self.sources: list[Source] = jax.tree.leaves(self.tree)

    def _source(self, path: Any, x: Array) -> Source:
        name = getattr(path[-1], "name", "")
        rows, columns = x.shape[-2:][:: -1 if self.grid.transposed else 1]
        if name == "strip":
            kind = Kind.STRIP
        elif rows > 1 and columns > 1:
            kind = Kind.BITS if x.dtype == bool else Kind.TILE
        else:
            kind = Kind.ROWS if rows > 1 else Kind.COLUMNS if columns > 1 else Kind.SCALAR
        return Source(kind, x.shape[:-2], x.dtype, name in ("strip", "mask", "query_segments", "key_segments"))

    def of(self, *kinds: Kind) -> list[Source]:
        return [source for source in self.sources if source.kind in kinds]

    def arrays(self) -> list[Array]:
        """For each source, what the kernel is given: `[slabs, ...]`, padded as copies require."""
        return [self._array(source, x) for source, x in zip(self.sources, jax.tree.leaves(self.inputs), strict=True)]

    def _array(self, source: Source, x: Array) -> Array:
        x, (rows, columns) = x.reshape(-1, *x.shape[-2:]), self.multiples
        if source.kind in (Kind.TILE, Kind.STRIP):
            if source.kind is Kind.TILE and self.grid.transposed:
                rows, columns = columns, rows
            return pad_axes(x, {1: rows, 2: 128 // x.dtype.itemsize if self.clips else columns})
        if source.kind is Kind.BITS:
            words = plan.pack_bits(self.grid.orient(x)).swapaxes(1, 2)
            return pad_axes(words, {1: max(columns // 32, 1), 2: rows})
        if jnp.issubdtype(x.dtype, jnp.floating):
            x = lax.bitcast_convert_type(x.astype(jnp.float32), jnp.int32)
        x = x.astype(jnp.int32).reshape(len(x), -1)
        return (
            x[:, 0] if source.kind is Kind.SCALAR else pad_axes(x, {1: rows if source.kind is Kind.ROWS else columns})
        )

    def window(self, source: Source, row: Index, column: Index) -> tuple[Any, ...]:
        """The part of a slab that the tile at (row, column) needs."""
        rows, columns = span(row, self.grid.rows), span(column, self.grid.columns, math.gcd(ROWS, self.grid.columns))
        match source.kind:
            case Kind.ROWS:
                return (rows,)
            case Kind.COLUMNS:
                return (columns,)
            case Kind.BITS:
                return span(column >> 5, self.grid.columns // 32), rows
            case Kind.TILE if self.grid.transposed:
                return columns, rows
        return rows, columns

    def decode(self, source: Source, words: Array) -> Array:
        if jnp.issubdtype(source.dtype, jnp.floating):
            return lax.bitcast_convert_type(words, jnp.float32)
        return words != 0 if source.dtype == bool else words

    def read(self, source: Source, window: Ref, within: Index, height: int) -> Array:
        """A warpgroup's rows of a window: a vector for `ROWS`, and otherwise a tile."""
        mine, columns = span(within, height), self.grid.columns
        match source.kind:
            case Kind.ROWS:
                return self.decode(source, plgpu.load(window.at[mine], layout=PER_ROW, optimized=False))
            case Kind.COLUMNS:
                vector = plgpu.load(window, layout=PER_COLUMN, optimized=False)
                return self.decode(
                    source, plgpu.layout_cast(lax.broadcast_in_dim(vector, (height, columns), (1,)), MATRIX)
                )
            case Kind.BITS:
                words = [plgpu.load(window.at[i, mine], layout=PER_ROW, optimized=False) for i in range(columns // 32)]
                lane, steps = tiles.column_indices(height, columns)
                bits = jnp.concatenate([tiles.spread_rows(word, 32) for word in words], 1) << lane
                return bits & (jnp.int32(1) << (31 - (steps & 31))) != 0
            case Kind.TILE if self.grid.transposed:
                turned = window.at[:, mine].transpose((1, 0))
                if source.dtype.itemsize == 2 and self.clips:  # ldmatrix transposes for free.
                    return plgpu.load(turned, layout=MATRIX)
                tile = plgpu.load(turned, layout=plgpu.Layout.WGMMA_TRANSPOSED, optimized=self.clips)
                return plgpu.layout_cast(tile, MATRIX)
        return plgpu.load(window.at[mine], layout=MATRIX, optimized=self.clips)
