"""How a tile of scores lies in a warpgroup's registers. Each architecture supplies its own."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.backends.mosaic import compat
from pallas_attn.backends.mosaic.refs import Ref


@dataclasses.dataclass(frozen=True, kw_only=True)
class TileLayout:
    matrix: plgpu.Layout
    rows: int  # The height of one warpgroup's matmul.
    lane_bits: int  # The bits of a column's index that differ between the threads that share a row.
    # Whether operands come through shared memory, by copies that stop at an array's edge. If not, they are read
    # straight from global memory, and every array is padded to whole tiles.
    staged: bool
    # The columns of float32 results that a warpgroup can keep for a bundle of batch indices, going forward. It can
    # keep twice as many going backward.
    bundle_width: int = 0
    takes_odd_sizes: bool = False  # Whether its kernels can do without padding the tensors.

    def zeros(self, *shape: int) -> Array:
        """A tile, or one number for each of its rows."""
        layout = self.matrix if len(shape) == 2 else self.matrix.reduce(1)
        return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), layout)

    def to_float32(self, tile: Array) -> Array:
        return compat.to_float32(tile, self.matrix)

    def spread_rows(self, vector: Array, columns: int) -> Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(vector, (len(vector), columns), (0,)), self.matrix)

    def scale_rows(self, tile: Array, factors: Array) -> Array:
        return tile * self.spread_rows(factors, tile.shape[1])

    def row_indices(self, rows: int) -> Array:
        return plgpu.broadcasted_iota(jnp.int32, (rows,), 0, layout=self.matrix.reduce(1))

    def column_indices(self, rows: int, columns: int) -> tuple[Array, Array]:
        """The columns of a tile as a sum: the part that depends on the lane, and the part that is a constant."""
        index = plgpu.broadcasted_iota(jnp.int32, (rows, columns), 1, layout=self.matrix)
        return index & self.lane_bits, index & ~self.lane_bits

    def load_rows(self, vector: Ref) -> Array:
        """One number for each row."""
        return plgpu.load(vector, layout=self.matrix.reduce(1), optimized=False)

    def load_columns(self, vector: Ref, rows: int) -> Array:
        """One number for each column, as a tile."""
        loaded = plgpu.load(vector, layout=self.matrix.reduce(0), optimized=False)
        return plgpu.layout_cast(lax.broadcast_in_dim(loaded, (rows, *vector.shape), (1,)), self.matrix)

    def load_tile(self, tile: Ref) -> Array:
        return plgpu.load(tile, layout=self.matrix, optimized=self.staged)

    def load_transposed(self, tile: Ref) -> Array:
        return plgpu.load(tile.transpose((1, 0)), layout=self.matrix, optimized=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MmaLayout(TileLayout):
    """That of the accumulators of both wgmma and mma."""

    matrix: plgpu.Layout = plgpu.Layout.WGMMA
    rows: int = 64
    lane_bits: int = 0b110

    def load_transposed(self, tile: Ref) -> Array:
        turned = tile.transpose((1, 0))
        if tile.dtype.itemsize == 2 and self.staged:  # ldmatrix transposes for free.
            return plgpu.load(turned, layout=self.matrix)
        loaded = plgpu.load(turned, layout=plgpu.Layout.WGMMA_TRANSPOSED, optimized=self.staged)
        return plgpu.layout_cast(loaded, self.matrix)
