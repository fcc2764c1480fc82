"""Buffers in tensor memory, and the two layouts in which warpgroups read them."""

import dataclasses
from collections.abc import Iterable
from typing import cast

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_attn.backends.mosaic import compat
from pallas_attn.backends.mosaic.layouts import TileLayout
from pallas_attn.backends.mosaic.refs import Ref

ROWS, COLUMNS = 128, 512  # Of 32 bits each.


def accumulator(columns: int, rows: int = ROWS) -> Ref:
    return cast(Ref, plgpu.TMEM((rows, columns), jnp.float32))


def overwritten(columns: int, dtype: DTypeLike) -> Iterable[Ref]:
    """An accumulator, and the same memory as a 16-bit left factor, in which column `c` has become `2 * c`."""
    return compat.aliased(accumulator(columns), cast(Ref, plgpu.TMEM((ROWS, 2 * columns), dtype, packed=True)))


def handoffs(count: int = 1, *, arrivals: int = 1) -> Ref:
    """Barriers at which tensor memory changes hands, or on which matmuls arrive when they finish."""
    return cast(Ref, plgpu.Barrier(num_arrivals=arrivals, num_barriers=count, orders_tensor_core=True))


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowLayout(TileLayout):
    """A thread has a whole row, so the forward pass finds its maximum and its sum without shuffles."""

    matrix: plgpu.Layout = plgpu.Layout.TCGEN05_TMEM_NATIVE
    rows: int = ROWS
    lane_bits: int = 0

    def for_shared_memory(self, dtype: DTypeLike) -> plgpu.Layout:
        """The same registers in groups of 16 bytes. In smaller ones, the threads' accesses would conflict."""
        return cast(plgpu.Layout, self.matrix(16 // jnp.dtype(dtype).itemsize))

    def load_tile(self, tile: Ref) -> Array:
        return plgpu.layout_cast(plgpu.load(tile, layout=self.for_shared_memory(tile.dtype)), self.matrix)


@dataclasses.dataclass(frozen=True, kw_only=True)
class QuadLayout(TileLayout):
    """Four threads share four rows. The backward pass, whose statistics lie along columns, loads a quarter as many."""

    matrix: plgpu.Layout = plgpu.Layout.TCGEN05
    rows: int = ROWS
    lane_bits: int = 0b110

    def load_transposed(self, tile: Ref) -> Array:
        turned = tile.transpose((1, 0))
        if tile.dtype.itemsize == 2:  # ldmatrix transposes for free.
            return plgpu.load(turned, layout=self.matrix)
        return plgpu.layout_cast(plgpu.load(turned, layout=plgpu.Layout.TCGEN05_TRANSPOSED), self.matrix)
