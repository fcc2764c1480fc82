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
    """A matrix in shared memory."""

    ref: Ref
    transposed: bool = False

    @property
    def T(self) -> "Factor":
        return Factor(self.ref, not self.transposed)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.ref.shape[:: -1 if self.transposed else 1]

    def load(self, axis: int, part: slice, layout: Any) -> Array:
        ref = self.ref.at[part] if axis == self.transposed else self.ref.at[:, part]
        return plgpu.load(ref.transpose((1, 0)) if self.transposed else ref, layout=layout)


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
    for part in (slice(start, start + depth) for start in range(0, b.shape[0], depth)):
        if isinstance(a, Factor):
            left = a.load(1, part, plgpu.Layout.MMA_LHS(dtype, m_warps=warps))
        else:
            left = as_left_factor(a[:, part].astype(dtype))
        total = plgpu.mma(total, left, b.load(0, part, plgpu.Layout.MMA_RHS(dtype, m_warps=warps)))
    return total
