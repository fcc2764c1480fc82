"""Buffers in global and shared memory, and windows into them."""

import math
from collections.abc import Sequence
from types import EllipsisType
from typing import Protocol, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import ArrayLike, DTypeLike

from pallas_attn.core.arrays import Index, Shape, round_up

type Cut = Index | slice | pl.Slice | EllipsisType
type Window = tuple[Cut, ...]


class _Windows(Protocol):
    def __getitem__(self, window: Cut | Window) -> "Ref": ...


class Ref(Protocol):
    """A buffer, a barrier or an accumulator inside a kernel. Pallas has no public type for all of these.

    Before a launch, the same trees hold the descriptions from which Pallas allocates them.
    """

    shape: Shape
    dtype: jnp.dtype
    at: _Windows

    def __getitem__(self, window: Cut | Window) -> Array: ...

    def __setitem__(self, window: Cut | Window, value: ArrayLike) -> None: ...

    def transpose(self, permutation: Sequence[int]) -> "Ref": ...


def swizzle_for(width: int, dtype: DTypeLike) -> int:
    return plgpu.find_swizzle(width * 8 * jnp.dtype(dtype).itemsize)


def matrices(shape: Shape, dtype: DTypeLike, swizzle: int | None = None) -> Ref:
    """Shared memory in the layout that copies write and matmuls read."""
    swizzle = swizzle or swizzle_for(shape[-1], dtype)
    tiling = plgpu.TilingTransform((8, swizzle // jnp.dtype(dtype).itemsize))  # type: ignore[abstract]
    transforms = tiling, plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract]
    return cast(Ref, plgpu.SMEM(shape, dtype, transforms=transforms))


def words(*shape: int) -> Ref:
    """Shared memory for scalars and vectors."""
    return cast(Ref, plgpu.SMEM(shape, jnp.int32))


def barriers(count: int = 1, *, arrivals: int = 1) -> Ref:
    return cast(Ref, plgpu.Barrier(num_arrivals=arrivals, num_barriers=count))


def size_of(scratch: object) -> int:
    """Bytes of shared memory. Pallas aligns each buffer to 1 KiB, and the barriers take less than half of one."""

    def size(buffer: Ref) -> int:
        if aliases := getattr(buffer, "refs", None):
            return max(map(size, aliases))
        return round_up(math.prod(buffer.shape) * jnp.dtype(buffer.dtype).itemsize, 1024)

    return 512 + sum(size(x) for x in jax.tree.leaves(scratch) if getattr(x, "memory_space", None) == plgpu.SMEM)


def span(start: Index, size: int, multiple: int | None = None) -> Cut:
    return pl.ds(pl.multiple_of(start, multiple or size), size)


def divide(n: Index, d: Index) -> tuple[Array, Array]:
    """`divmod` for numbers that are not negative."""
    quotient = lax.div(n, jnp.int32(d))
    return quotient, n - quotient * d


def zero_from(tile: Ref, first_row: Array, swizzle: int) -> None:
    """Zeroes the last rows of a tile in shared memory, in pieces that take few registers."""
    height, width = min(tile.shape[0], 64), swizzle // tile.dtype.itemsize
    layout = plgpu.Layout.MMA_ACC(tile.dtype, m_warps=height // 16)

    @pl.loop(divide(first_row, height)[0], jnp.int32(tile.shape[0] // height))
    def _(block: Array) -> None:
        @pl.loop(jnp.int32(0), jnp.int32(tile.shape[1] // width))
        def _(part: Array) -> None:
            piece = tile.at[span(block * height, height), span(part * width, width)]
            row = plgpu.broadcasted_iota(jnp.int32, piece.shape, 0, layout=layout)
            piece[...] = jnp.where(row < first_row - block * height, plgpu.load(piece, layout=layout), 0)
