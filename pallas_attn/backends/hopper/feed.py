"""How operands reach a kernel. The shape of each decides how it travels."""

import dataclasses
import enum
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn import plan
from pallas_attn.backends.hopper import memory
from pallas_attn.backends.hopper.memory import MATRIX, PER_COLUMN, PER_ROW, ROWS, Ref, span
from pallas_attn.backends.hopper.schedule import divide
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


def spread_rows(vector: Array, columns: int) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, (ROWS, columns), (0,)), MATRIX)


def column_indices(columns: int) -> tuple[Array, Array]:
    """The columns of a tile as a sum: the part that depends on the lane, and the part that is a constant."""
    index = plgpu.broadcasted_iota(jnp.int32, (ROWS, columns), 1, layout=MATRIX)
    return index & 6, index & ~6


class Feed:
    """Scalars and vectors travel as 32-bit words, so that each ring needs one small buffer for all of them."""

    def __init__(self, inputs: Inputs, grid: plan.Grid) -> None:
        self.grid, self.inputs = grid, inputs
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
        """For each source, what the kernel is given: `[slabs, ...]`, aligned as TMA requires."""
        return [self._array(source, x) for source, x in zip(self.sources, jax.tree.leaves(self.inputs), strict=True)]

    def _array(self, source: Source, x: Array) -> Array:
        x = x.reshape(-1, *x.shape[-2:])
        if source.kind in (Kind.TILE, Kind.STRIP):
            return pad_axes(x, {1: 8, 2: 128 // x.dtype.itemsize})
        if source.kind is Kind.BITS:
            return pad_axes(plan.pack_bits(self.grid.orient(x)).swapaxes(1, 2), {2: 4})
        if jnp.issubdtype(x.dtype, jnp.floating):
            x = lax.bitcast_convert_type(x.astype(jnp.float32), jnp.int32)
        x = x.astype(jnp.int32).reshape(len(x), -1)
        return x[:, 0] if source.kind is Kind.SCALAR else pad_axes(x, {1: 4})

    def buffers(self, kind: Kind, depth: int) -> Any:
        rows, columns = self.grid.rows, self.grid.columns
        if kind in (Kind.TILE, Kind.STRIP):
            shape = (columns, rows) if kind is Kind.TILE and self.grid.transposed else (rows, columns)
            return tuple(memory.tiles((depth, *shape), source.dtype) for source in self.of(kind))
        shape = {Kind.ROWS: (rows,), Kind.COLUMNS: (columns,), Kind.BITS: (columns // 32, rows)}[kind]
        return plgpu.SMEM((depth, len(self.of(kind)), *shape), jnp.int32) if self.of(kind) else None

    def buffer(self, source: Source, slots: dict[str, Any]) -> Ref:
        buffers, position = slots[source.kind.name], self.of(source.kind).index(source)
        return buffers[position] if isinstance(buffers, tuple) else buffers.at[position]

    def window(self, source: Source, row: Index, column: Index, in_strip: Callable[[], Array]) -> tuple[Any, ...]:
        """The part of a slab that the tile at (row, column) needs."""
        rows, columns = span(row, self.grid.rows), span(column, self.grid.columns)
        match source.kind:
            case Kind.ROWS:
                return (rows,)
            case Kind.COLUMNS:
                return (columns,)
            case Kind.BITS:
                return span(column >> 5, self.grid.columns // 32), rows
            case Kind.STRIP:
                return span(0, self.grid.rows), span(in_strip(), self.grid.columns, ROWS)
        return (columns, rows) if self.grid.transposed else (rows, columns)

    def decode(self, source: Source, words: Array) -> Array:
        if jnp.issubdtype(source.dtype, jnp.floating):
            return lax.bitcast_convert_type(words, jnp.float32)
        return words != 0 if source.dtype == bool else words

    def read(self, source: Source, buffer: Ref, warpgroup: Array) -> Array:
        """A warpgroup's part of a buffer: a vector for `ROWS`, and otherwise a tile."""
        mine, columns = span(warpgroup * ROWS, ROWS), self.grid.columns
        match source.kind:
            case Kind.ROWS:
                return plgpu.load(buffer.at[mine], layout=PER_ROW, optimized=False)
            case Kind.COLUMNS:
                vector = plgpu.load(buffer, layout=PER_COLUMN, optimized=False)
                return self.decode(source, plgpu.layout_cast(lax.broadcast_in_dim(vector, (ROWS, columns), (1,)), MATRIX))
            case Kind.BITS:
                words = [plgpu.load(buffer.at[i, mine], layout=PER_ROW, optimized=False) for i in range(columns // 32)]
                lane, steps = column_indices(columns)
                bits = jnp.concatenate([spread_rows(word, 32) for word in words], 1) << lane
                return bits & (jnp.int32(1) << (31 - (steps & 31))) != 0
            case Kind.TILE if self.grid.transposed:
                turned = buffer.at[:, mine].transpose((1, 0))
                if source.dtype.itemsize == 2:
                    return plgpu.load(turned, layout=MATRIX)
                return plgpu.layout_cast(plgpu.load(turned, layout=plgpu.Layout.WGMMA_TRANSPOSED), MATRIX)
        return plgpu.load(buffer.at[mine], layout=MATRIX)
