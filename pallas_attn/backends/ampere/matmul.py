"""Matmuls by mma, with factors from registers or shared memory."""

import dataclasses
import math

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.backends.mosaic.compat import as_left_factor
from pallas_attn.backends.mosaic.refs import Ref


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

    def load(self, axis: int, part: slice, layout: plgpu.Layout) -> Array:
        ref = self.ref.at[part] if axis == self.transposed else self.ref.at[:, part]
        return plgpu.load(ref.transpose((1, 0)) if self.transposed else ref, layout=layout)


def matmul(a: Array | Factor, b: Factor, acc: Array | None = None) -> Array:
    """`acc + a·b`. The warps share the rows, or the columns too where there are fewer than 64 rows."""
    dtype, warps = b.ref.dtype, min(a.shape[0] // 16, 4)
    if acc is None:
        acc = plgpu.layout_cast(
            jnp.zeros((a.shape[0], b.shape[1]), jnp.float32), plgpu.Layout.MMA_ACC(dtype, m_warps=warps)
        )
    # In slices, or the compiler would load every fragment first and run out of registers.
    depth = math.gcd(b.shape[0], 64) if b.transposed else 16 if isinstance(a, Array) else 32
    for part in (slice(start, start + depth) for start in range(0, b.shape[0], depth)):
        if isinstance(a, Factor):
            left = a.load(1, part, plgpu.Layout.MMA_LHS(dtype, m_warps=warps))
        else:
            left = as_left_factor(a[:, part].astype(dtype))
        acc = plgpu.mma(acc, left, b.load(0, part, plgpu.Layout.MMA_RHS(dtype, m_warps=warps)))
    return acc
