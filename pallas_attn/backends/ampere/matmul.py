"""Matmuls by mma, with factors from registers or shared memory."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.backends.kernels.tiles import MATRIX, Ref


@dataclasses.dataclass(frozen=True)
class Factor:
    """A tile of tokens in shared memory."""

    ref: Ref
    in_use: Array | None = None  # Later tokens are read as zeros: they may be NaN, and 0 * NaN is NaN.
    transposed: bool = False

    @property
    def T(self) -> "Factor":
        return dataclasses.replace(self, transposed=not self.transposed)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.ref.shape[:: -1 if self.transposed else 1]

    def part(self, axis: int, start: int, size: int) -> "Factor":
        if axis != self.transposed:
            return dataclasses.replace(self, ref=self.ref.at[:, start : start + size])
        in_use = None if self.in_use is None else self.in_use - start
        return Factor(self.ref.at[start : start + size], in_use, self.transposed)

    def load(self, layout: Any) -> Array:
        x = plgpu.load(self.ref.transpose((1, 0)) if self.transposed else self.ref, layout=layout)
        if self.in_use is None:
            return x
        return jnp.where(
            plgpu.broadcasted_iota(jnp.int32, x.shape, int(self.transposed), layout=layout) < self.in_use, x, 0
        )


def as_left_factor(tile: Array) -> Array:
    """An accumulator's registers are already in the order that mma reads, but Pallas has no cast that says so."""
    layout = plgpu.Layout.MMA_LHS(tile.dtype)

    @plgpu.inline_mgpu(arg_types=(MATRIX,), return_type=plgpu.ShapeDtypeStruct(tile.shape, tile.dtype, layout=layout))
    def relabel(_: Any, x: Any) -> Any:
        target = layout.to_mgpu()
        return mgpu.FragmentedArray(
            _registers=x.registers.reshape(target.registers_shape(x.shape)), _layout=target, _is_signed=None
        )

    return relabel(tile)


def matmul(a: Array | Factor, b: Factor, total: Array | None = None) -> Array:
    """`total + a·b`. The warps share the rows, or the columns too where there are fewer than 64 rows."""
    dtype, warps = b.ref.dtype, min(a.shape[0] // 16, 4)
    if total is None:
        total = plgpu.layout_cast(
            jnp.zeros((a.shape[0], b.shape[1]), jnp.float32), plgpu.Layout.MMA_ACC(dtype, m_warps=warps)
        )
    # In slices, or the compiler would load every fragment first and run out of registers.
    depth = math.gcd(b.shape[0], 64) if b.transposed else 16 if isinstance(a, Array) else 32
    for start in range(0, b.shape[0], depth):
        if isinstance(a, Factor):
            left = a.part(1, start, depth).load(plgpu.Layout.MMA_LHS(dtype, m_warps=warps))
        else:
            left = as_left_factor(a[:, start : start + depth].astype(dtype))
        total = plgpu.mma(total, left, b.part(0, start, depth).load(plgpu.Layout.MMA_RHS(dtype, m_warps=warps)))
    return total
