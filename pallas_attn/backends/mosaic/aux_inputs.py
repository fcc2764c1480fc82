"""How operands and statistics reach a kernel. The shape of each decides how it travels."""

import dataclasses
import enum
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_attn.algorithm.block_sparsity import TileGrid, pack_bits
from pallas_attn.algorithm.relative_bias import RelativeTiles
from pallas_attn.backends.mosaic.layouts import TileLayout
from pallas_attn.backends.mosaic.refs import Ref, Window, divide, span
from pallas_attn.core.arrays import Index, Shape, pad_axes
from pallas_attn.core.operands import Operands
from pallas_attn.core.passes import BackwardStats


class Gains[T](NamedTuple):
    """Where a backward pass works on scaled tensors: the factor that makes each result the true one, for each head."""

    dq: T
    dk: T
    dv: T
    d_scores: T


class AuxTree[T](NamedTuple):
    """All that a kernel reads besides Q, K, V and dO."""

    operands: Operands[T]
    relative: RelativeTiles[T] | None = None
    stats: BackwardStats[T] | None = None
    gains: Gains[T] | None = None


class AuxKind(enum.Enum):
    SCALAR = enum.auto()  # Sent once for each head tile.
    ROWS = enum.auto()  # A vector, sent once for each head tile and kept in registers.
    COLUMNS = enum.auto()  # A vector, sent with each step.
    BITS = enum.auto()  # A dense mask, 32 columns to a word, sent with each step.
    TILE = enum.auto()  # A dense bias, in its own orientation.
    STRIP = enum.auto()  # A relative bias.


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class AuxSpec:
    kind: AuxKind
    outer: Shape  # [*b, h]
    dtype: jnp.dtype
    masked_only: bool  # Full tiles do without it.

    def decode(self, words: Array) -> Array:
        if jnp.issubdtype(self.dtype, jnp.floating):
            return lax.bitcast_convert_type(words, jnp.float32)
        return words != 0 if self.dtype == bool else words


def outer_index(outer: Shape, batch_shape: Shape, batch: Array, head: Index) -> Index:
    """Where a batch index and a head lie once the axes `outer`, which broadcast to `[*B, H]`, are flattened."""
    index: Index = head if outer[-1] > 1 else 0
    if outer[:-1] == batch_shape:
        return index + batch * outer[-1]
    for axis, size in enumerate(outer[:-1]):
        if size > 1:
            position = divide(divide(batch, math.prod(batch_shape[axis + 1 :]))[0], size)[1]
            index += position * math.prod(outer[axis + 1 :])
    return index


class AuxInputs:
    """Scalars and vectors travel as 32-bit words, so that one small buffer can hold them all."""

    def __init__(self, given: AuxTree[Array], grid: TileGrid, layout: TileLayout) -> None:
        self.given, self.grid, self.layout = given, grid, layout
        # Arrays are padded to so many tokens.
        self.row_multiple, self.column_multiple = (8, 8) if layout.staged else (grid.rows, grid.columns)
        relative = jax.tree.map(self._spec, given.relative)
        if relative:
            relative = relative._replace(
                strip=dataclasses.replace(relative.strip, kind=AuxKind.STRIP, masked_only=True)
            )
        self.tree: AuxTree[AuxSpec] = AuxTree(
            operands=given.operands.map(lambda x, declaration: self._spec(x, declaration.masked_only)),
            relative=relative,
            stats=jax.tree.map(self._spec, given.stats),
            gains=jax.tree.map(self._spec, given.gains),
        )
        self.specs: list[AuxSpec] = jax.tree.leaves(self.tree)

    def _spec(self, x: Array, masked_only: bool = False) -> AuxSpec:
        rows, columns = x.shape[-2:][:: -1 if self.grid.transposed else 1]
        if rows > 1 and columns > 1:
            kind = AuxKind.BITS if x.dtype == bool else AuxKind.TILE
        else:
            kind = AuxKind.ROWS if rows > 1 else AuxKind.COLUMNS if columns > 1 else AuxKind.SCALAR
        return AuxSpec(kind=kind, outer=x.shape[:-2], dtype=x.dtype, masked_only=masked_only)

    def of(self, *kinds: AuxKind) -> list[AuxSpec]:
        return [spec for spec in self.specs if spec.kind in kinds]

    def arrays(self) -> list[Array]:
        """What the kernel is given for each: its outer axes flattened, and padded as copies require."""
        return [self._array(spec, x) for spec, x in zip(self.specs, jax.tree.leaves(self.given), strict=True)]

    def _array(self, spec: AuxSpec, x: Array) -> Array:
        x, rows, columns = x.reshape(-1, *x.shape[-2:]), self.row_multiple, self.column_multiple
        if spec.kind in (AuxKind.TILE, AuxKind.STRIP):
            if spec.kind is AuxKind.TILE and self.grid.transposed:
                rows, columns = columns, rows
            return pad_axes(x, {1: rows, 2: 128 // x.dtype.itemsize if self.layout.staged else columns})
        if spec.kind is AuxKind.BITS:
            words = pack_bits(self.grid.orient(x)).swapaxes(1, 2)
            return pad_axes(words, {1: max(columns // 32, 1), 2: rows})
        if jnp.issubdtype(x.dtype, jnp.floating):
            x = lax.bitcast_convert_type(x.astype(jnp.float32), jnp.int32)
        x = x.astype(jnp.int32).reshape(len(x), -1)
        if spec.kind is AuxKind.SCALAR:
            return x[:, 0]
        return pad_axes(x, {1: rows if spec.kind is AuxKind.ROWS else columns})

    def window(self, spec: AuxSpec, row: Index, column: Index) -> Window:
        """The part of one head's array that the tile at (row, column) needs."""
        rows = span(row, self.grid.rows)
        columns = span(column, self.grid.columns, math.gcd(self.layout.rows, self.grid.columns))
        match spec.kind:
            case AuxKind.ROWS:
                return (rows,)
            case AuxKind.COLUMNS:
                return (columns,)
            case AuxKind.BITS:
                return span(column >> 5, self.grid.columns // 32), rows
            case AuxKind.TILE if self.grid.transposed:
                return columns, rows
        return rows, columns

    def read(self, spec: AuxSpec, window: Ref, first_row: Index, height: int) -> Array:
        """A warpgroup's rows of a window: a vector for `ROWS`, and otherwise a tile."""
        mine, columns, layout = span(first_row, height), self.grid.columns, self.layout
        match spec.kind:
            case AuxKind.ROWS:
                return spec.decode(layout.load_rows(window.at[mine]))
            case AuxKind.COLUMNS:
                return spec.decode(layout.load_columns(window, height))
            case AuxKind.BITS:
                words = [layout.load_rows(window.at[i, mine]) for i in range(columns // 32)]
                lane, steps = layout.column_indices(height, columns)
                bits = jnp.concatenate([layout.spread_rows(word, 32) for word in words], 1) << lane
                return bits & (jnp.int32(1) << (31 - (steps & 31))) != 0
            case AuxKind.TILE if self.grid.transposed:
                return layout.to_float32(layout.load_transposed(window.at[:, mine]))
        tile = layout.load_tile(window.at[mine])
        return tile if spec.dtype == jnp.int32 else layout.to_float32(tile)  # Folding makes tiles of any vector.
