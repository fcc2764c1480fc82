"""Small helpers for shapes, padding and trees of arrays."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

type Shape = tuple[int, ...]
type Index = Array | int
type Scalar = Array | float


class Shaped(Protocol):
    """An array, or anything that stands for one."""

    @property
    def shape(self) -> Shape: ...


def accumulator_for(dtype: DTypeLike) -> jnp.dtype:
    return jnp.dtype(jnp.float64 if dtype == jnp.float64 else jnp.float32)


def is_dense(operand: Shaped) -> bool:
    """Whether it varies with both the query and the key."""
    return min(operand.shape[-2:]) > 1


def sum_to(x: Array, shape: Sequence[int]) -> Array:
    """Undoes broadcasting from `shape`, which has the rank of `x`."""
    return x.sum([axis for axis, size in enumerate(shape) if size == 1], keepdims=True)


def per_query(x: Array) -> Array:
    """`[*B, T, H]` as an operand."""
    return x.swapaxes(-1, -2)[..., None]


def per_token(x: Array) -> Array:
    """An operand `[*B, H, T, 1]` as `[*B, T, H, 1]`, to multiply an output by."""
    return x.swapaxes(-2, -3)


def round_to(x: Array, dtype: DTypeLike) -> Array:
    """`x` with the mantissa of a narrower dtype. XLA may drop a cast there and back, but it keeps this."""
    return lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, jnp.finfo(dtype).nmant)


def power_of_two(x: Array) -> Array:
    """The greatest that is not above a float32 magnitude. It is at least 2**-100, so that its inverse is finite."""
    exponent = lax.bitcast_convert_type(x, jnp.int32) & 0x7F800000
    return jnp.maximum(lax.bitcast_convert_type(exponent, jnp.float32), 2.0**-100)


def round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple


def pad_axes(x: Array, multiples: dict[int, int]) -> Array:
    """Appends zeros until each of the given axes is a multiple of its number."""
    widths = [(0, 0, 0)] * x.ndim
    for axis, multiple in multiples.items():
        widths[axis] = (0, -x.shape[axis] % multiple, 0)
    return lax.pad(x, jnp.zeros((), x.dtype), widths) if any(map(any, widths)) else x


def crop(x: Array, shape: Sequence[int]) -> Array:
    return lax.slice(x, (0,) * x.ndim, shape)


def zeros_after(inputs: object, shape: Sequence[int], dtype: DTypeLike) -> Array:
    """Zeros to add into, made only once the arrays in `inputs` exist.

    XLA may otherwise clear every layer's buffer in one launch at the start of a step, and hold them all.
    """
    zero = jnp.zeros((), dtype)
    is_large = math.prod(shape) >= 2**18  # A small buffer is not worth the launch that the barrier costs.
    return jnp.broadcast_to(lax.optimization_barrier((zero, inputs))[0] if is_large else zero, shape)


def map_present(f: Callable[..., object], tree: object, *others: object) -> Any:  # noqa: ANN401
    """`jax.tree.map` over the leaves that `tree` has. The others may have more, where `tree` has `None`."""
    return jax.tree.map(lambda x, *rest: None if x is None else f(x, *rest), tree, *others, is_leaf=_is_none)


def fill_in[T](tree: T, other: T) -> T:
    """`tree`, with `other`'s leaves where it has `None`."""
    return jax.tree.map(lambda x, y: y if x is None else x, tree, other, is_leaf=_is_none)


def _is_none(x: object) -> bool:
    return x is None
