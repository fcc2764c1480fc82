"""Eight more bits of a 16-bit output, kept for the backward pass.

`delta = sum(out * d_out)` is subtracted from every dP of its row, so an error in it reaches dQ multiplied by the mean
of the keys. From the rounded output alone, that ruins dQ wherever keys and values have a mean, as real ones do.

A remainder is how far a float32's bits are from those of its rounding, as a signed byte. Two share a 16-bit word,
one from each half of the head, so that they can leave a kernel by the same way as the output.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_attn.core.arrays import crop, pad_axes, round_to
from pallas_attn.core.passes import Attended, remainder_width
from pallas_attn.core.problem import Problem


def _dropped_bits(dtype: DTypeLike) -> int:
    return jnp.finfo(jnp.float32).nmant - jnp.finfo(dtype).nmant - 8


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def encode(exact: Array, rounded: Array, dtype: DTypeLike) -> Array:
    """The words for two float32 arrays whose last axis is twice `remainder_width`. It also runs inside kernels."""
    dropped, half = _dropped_bits(dtype), exact.shape[-1] // 2
    # Offset by 128, so that the bytes are not negative.
    steps = _bits(exact) - _bits(rounded) + (257 << (dropped - 1))
    steps = jnp.minimum(steps if dtype == jnp.bfloat16 else jnp.maximum(steps, 0), (256 << dropped) - 1)
    low, high = (lax.shift_right_logical(x, jnp.int32(dropped)) for x in (steps[..., :half], steps[..., half:]))
    return (low + high * 256).astype(jnp.int16)


def split(exact: Attended[Array], problem: Problem) -> Attended[Array]:
    """Rounds an output in the accumulator's dtype, and keeps its remainder if the problem wants one."""
    dtype = problem.query.dtype
    if not problem.keeps_remainder:
        return exact._replace(out=exact.out.astype(dtype))
    wide = pad_axes(exact.out, {-1: 2 * remainder_width(exact.out.shape[-1])})
    return exact._replace(out=exact.out.astype(dtype), remainder=encode(wide, round_to(wide, dtype), dtype))


def join(attended: Attended[Array], accumulator: DTypeLike) -> Attended[Array]:
    """The inverse of `split`, as nearly as the remainder allows."""
    out, words = attended.out, attended.remainder
    if words is None:
        return attended._replace(out=out.astype(accumulator))
    steps = (words.astype(jnp.int32)[..., None, :] >> jnp.array([[0], [8]], jnp.int32) & 255) - 128
    steps = crop(steps.reshape(*out.shape[:-1], -1), out.shape) << _dropped_bits(out.dtype)
    rounded = round_to(out.astype(jnp.float32), out.dtype)
    # Zero has no smaller neighbour among the bits.
    exact = jnp.where(rounded == 0, 0, lax.bitcast_convert_type(_bits(rounded) + steps, jnp.float32))
    return Attended(exact, attended.stats)
