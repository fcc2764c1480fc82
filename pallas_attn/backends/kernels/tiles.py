"""Tiles in registers and in shared memory."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.problem import Index, round_up

type Ref = Any

ROWS = 64  # The height of a warpgroup's matmul.
MATRIX = plgpu.Layout.WGMMA  # Also the layout of mma's accumulator.
PER_ROW = MATRIX.reduce(1)
PER_COLUMN = MATRIX.reduce(0)


def swizzle_for(width: int, dtype: Any) -> int:
    return math.gcd(width * jnp.dtype(dtype).itemsize, 128)


def in_shared_memory(shape: tuple[int, ...], dtype: Any, swizzle: int | None = None) -> Any:
    """Matrices in the layout that copies write and matmuls read."""
    swizzle = swizzle or swizzle_for(shape[-1], dtype)
    tiling = plgpu.TilingTransform((8, swizzle // jnp.dtype(dtype).itemsize))  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(swizzle)))  # type: ignore[abstract]


def size_of(scratch: Any) -> int:
    """Bytes of shared memory. Pallas aligns each buffer to 1 KiB, and the barriers take less than half of one."""
    buffers = (x for x in jax.tree.leaves(scratch) if not isinstance(x, plgpu.Barrier))
    return 512 + sum(round_up(math.prod(x.shape) * jnp.dtype(x.dtype).itemsize, 1024) for x in buffers)


def span(start: Any, size: int, multiple: int | None = None) -> Any:
    return pl.ds(pl.multiple_of(start, multiple or size), size)


def zeros(*shape: int) -> Array:
    """A tile, or one number for each of its rows."""
    return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), MATRIX if len(shape) == 2 else PER_ROW)


def spread_rows(vector: Array, columns: int) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, (len(vector), columns), (0,)), MATRIX)


def scale_rows(tile: Array, factors: Array) -> Array:
    return tile * spread_rows(factors, tile.shape[1])


def column_indices(rows: int, columns: int) -> tuple[Array, Array]:
    """The columns of a tile as a sum: the part that depends on the lane, and the part that is a constant."""
    index = plgpu.broadcasted_iota(jnp.int32, (rows, columns), 1, layout=MATRIX)
    return index & 6, index & ~6


def divide(n: Any, d: Index) -> tuple[Array, Array]:
    """`divmod` for numbers that are not negative."""
    quotient = lax.div(n, jnp.int32(d))
    return quotient, n - quotient * d


def zero_from(tile: Ref, first_row: Array, swizzle: int) -> None:
    """Zeroes the last rows of a tile in shared memory, in pieces that take few registers."""
    height, width = min(tile.shape[0], ROWS), swizzle // 2
    layout = plgpu.Layout.MMA_ACC(tile.dtype, m_warps=height // 16)

    @pl.loop(divide(first_row, height)[0], jnp.int32(tile.shape[0] // height))
    def _(block: Array) -> None:
        @pl.loop(jnp.int32(0), jnp.int32(tile.shape[1] // width))
        def _(part: Array) -> None:
            piece = tile.at[span(block * height, height), span(part * width, width)]
            row = plgpu.broadcasted_iota(jnp.int32, piece.shape, 0, layout=layout)
            piece[...] = jnp.where(row < first_row - block * height, plgpu.load(piece, layout=layout), 0)
