"""Runs a formula, or its derivative, inside a kernel, with the meaning that it has outside.

Mosaic lacks some operations and most arithmetic on narrow types, and leaves some results undefined. So numbers are
held in 32 bits or more, and are narrowed in value only.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn
from jax.typing import ArrayLike, DTypeLike

from pallas_attn.core import jaxprs
from pallas_attn.core.formula import FUNCTIONS, SHIFTS, TRANSCENDENTAL

SMALL = 2.0**-8  # Below it, a short series is more accurate than an approximation near 1.


def run[T](function: Callable[[], T]) -> T:
    closed, shapes = jax.make_jaxpr(function, return_shape=True)()
    return jax.tree.unflatten(jax.tree.structure(shapes), jaxprs.interpret(closed, [], _lift, _equation))


def _held_as(dtype: DTypeLike) -> jnp.dtype:
    if dtype == jnp.bool or jnp.dtype(dtype).itemsize >= 4:
        return jnp.dtype(dtype)
    return jnp.dtype(jnp.float32 if jnp.issubdtype(dtype, jnp.floating) else jnp.int32)


def _lift(x: ArrayLike) -> Array:
    return jnp.asarray(x.astype(_held_as(x.dtype)) if isinstance(x, np.generic) else x)


def _equation(eqn: JaxprEqn, args: list[Array]) -> list[Array]:
    name, dtype = eqn.primitive.name, jaxprs.type_of(eqn.outvars[0]).dtype
    if name == "custom_jvp_call":
        return jaxprs.interpret(eqn.params["call_jaxpr"], args, _lift, _equation)
    if name in ("broadcast_in_dim", "select_n"):
        return jaxprs.bind(eqn, args)
    held, is_integer = _held_as(dtype), jnp.issubdtype(dtype, jnp.integer)
    if name == "convert_element_type":
        saturates = is_integer and held != dtype and jnp.issubdtype(args[0].dtype, jnp.floating)
        x = jnp.clip(args[0], jnp.iinfo(dtype).min, jnp.iinfo(dtype).max) if saturates else args[0]
    elif name in TRANSCENDENTAL:
        x = (FUNCTIONS | _REPLACED)[name](*(x.astype(jnp.float32) for x in args))
    elif name == "integer_pow" and (power := eqn.params["y"]) <= 1:
        x = jnp.ones_like(args[0]) if power == 0 else args[0] if power == 1 else 1 / args[0] ** -power
    elif name in ("div", "rem", *SHIFTS) and is_integer:
        x = _defined_everywhere(eqn, *args)
    else:
        x = _REPLACED[name](*args) if name in _REPLACED else jaxprs.bind(eqn, args)[0]
    x = x.astype(held)
    if held == dtype:
        return [x]
    if not is_integer:
        return [x.astype(dtype).astype(held)]
    spare = 32 - 8 * dtype.itemsize
    return [(x << spare) >> spare if jnp.issubdtype(dtype, jnp.signedinteger) else x & jnp.iinfo(dtype).max]


def _defined_everywhere(eqn: JaxprEqn, x: Array, y: Array) -> Array:
    """With XLA's results for a division by zero and for a shift by too much. A constant `y` folds the checks away."""
    name, zero, bits = eqn.primitive.name, jnp.zeros_like(x), 8 * x.dtype.itemsize
    is_defined = (y >= 0) & (y < bits) if name in SHIFTS else y != 0
    if name == "shift_right_arithmetic":
        return jaxprs.bind(eqn, [x, jnp.where(is_defined, y, bits - 1)])[0]
    otherwise = {"div": ~zero, "rem": x}.get(name, zero)
    return jnp.where(is_defined, jaxprs.bind(eqn, [x, jnp.where(is_defined, y, 1)])[0], otherwise)


def _floor(x: Array) -> Array:
    nearest = lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
    return jnp.where(nearest > x, nearest - 1, nearest)


def _sqrt(x: Array) -> Array:
    """One Newton step makes the roots of squares exact, which decides the rim of a circle."""
    root = lax.sqrt(x)
    return jnp.where((x >= 2.0**-126) & (x < jnp.inf), root + (x - root * root) * (0.5 * lax.rsqrt(x)), root)


def _expm1(x: Array) -> Array:
    return jnp.where(abs(x) < SMALL, x + x * x / 2, lax.exp(x) - 1)


def _tanh(x: Array) -> Array:
    """The hardware's own has only 11 bits."""
    return (grown := _expm1(2 * jnp.minimum(x, 20))) / (grown + 2)


def _pow(x: Array, y: Array) -> Array:
    sign = jnp.where(_floor(y) != y, np.float32(np.nan), 1 - 2 * (y - 2 * _floor(y / 2)))
    return jnp.where(y == 0, 1, lax.exp(y * lax.log(abs(x))) * jnp.where(x < 0, sign, 1))


_REPLACED: dict[str, Callable[..., Array]] = {
    "add_any": lax.add,
    "stop_gradient": lambda x: x,
    "is_finite": lambda x: abs(x) < jnp.inf,
    "floor": _floor,
    "ceil": lambda x: -_floor(-x),
    "sqrt": _sqrt,
    "expm1": _expm1,
    "log1p": lambda x: jnp.where(abs(x) < SMALL, x - x * x / 2, lax.log(1 + x)),
    "tanh": _tanh,
    "pow": _pow,
}
