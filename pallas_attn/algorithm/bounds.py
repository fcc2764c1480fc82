"""Interval arithmetic: what a formula can give on a tile, from the least and greatest value of each input there.

Bounds may be too wide, which costs time, and are never too narrow. Those of a float that may be NaN are NaN.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_attn.core.formula import FLAT, TRANSCENDENTAL, Operation


class Bounds(NamedTuple):
    """For booleans: whether all are true, and whether any is."""

    low: Array
    high: Array


_RISING = {*FLAT, "add", "max", "min", "clamp", "convert_element_type", "sqrt", "tanh", "logistic", "erf"}
_RISING |= {"exp", "exp2", "expm1", "log", "log2", "log1p"}
_FALLING = {"neg": 0, "not": 0, "le": 0, "lt": 0, "sub": 1, "ge": 1, "gt": 1}  # In this argument, and rising in others.
_WRAPPING = ("add", "sub", "mul", "div", "neg", "integer_pow", "convert_element_type")


def extremes(dtype: DTypeLike) -> Bounds:
    if jnp.issubdtype(dtype, jnp.integer):
        return Bounds(jnp.asarray(jnp.iinfo(dtype).min, dtype), jnp.asarray(jnp.iinfo(dtype).max, dtype))
    return Bounds(*(jnp.asarray(x, dtype) for x in ((False, True) if dtype == jnp.bool else (-jnp.inf, jnp.inf))))


def _where(condition: Array | bool, yes: Bounds, no: Bounds) -> Bounds:
    return Bounds(jnp.where(condition, yes.low, no.low), jnp.where(condition, yes.high, no.high))


def _unless(is_unknown: Array | bool, bounds: Bounds) -> Bounds:
    dtype = bounds.low.dtype
    nan = jnp.asarray(jnp.nan)
    return _where(is_unknown, Bounds(nan, nan) if jnp.issubdtype(dtype, jnp.floating) else extremes(dtype), bounds)


def apply(operation: Operation, *args: Bounds) -> Bounds:
    if operation.name == "with_slopes":
        return args[0]
    if operation.name == "select_n":
        which, no, yes = args
        one, other = _where(which.low, yes, no), _where(which.high, yes, no)
        return Bounds(jnp.minimum(one.low, other.low), jnp.maximum(one.high, other.high))
    bounds = _of_numbers(operation, args)
    if operation.name in TRANSCENDENTAL:  # A kernel's last bits may differ, and it must decide.
        slack = 2.0**-16 + jnp.finfo(operation.dtype).eps
        bounds = Bounds(*(x * (1 + side * slack * jnp.sign(x)) for x, side in zip(bounds, (-1, 1), strict=True)))
        bounds = Bounds(*(x.astype(operation.dtype) for x in bounds))
    for low, high in (*args, bounds):
        if jnp.issubdtype(low.dtype, jnp.floating):  # A product that reaches both infinities may be 0 * inf between.
            bounds = _unless(~(low <= high) | ((low == -jnp.inf) & (high == jnp.inf)), bounds)
    return bounds


def _of_numbers(operation: Operation, args: Sequence[Bounds]) -> Bounds:
    name, is_boolean = operation.name, operation.dtype == jnp.bool
    if name == "constant":
        return Bounds(operation(), operation())
    x, y = args[0], args[-1]
    if name in _RISING or name in _FALLING or (name in ("and", "or") and is_boolean):
        ends = [arg[::-1] if i == _FALLING.get(name) else arg for i, arg in enumerate(args)]
        return _between(operation, list(zip(*ends, strict=True)), in_order=True)
    if name in ("eq", "ne", "xor") and is_boolean:
        always, ever = (x.low == y.high) & (x.high == y.low), (x.low <= y.high) & (y.low <= x.high)
        return Bounds(always, ever) if name == "eq" else Bounds(~ever, ~always)
    if name == "abs":
        low, high = abs(x.low), abs(x.high)
        least = jnp.where((x.low < 0) & (x.high > 0), jnp.zeros_like(low), jnp.minimum(low, high))
        return _unless(low < 0, Bounds(least, jnp.maximum(low, high)))  # The least integer has no opposite.
    if name == "integer_pow" and operation.static[0] > 0:
        x = x if operation.static[0] % 2 else _of_numbers(Operation("abs", operation.dtype), [x])
        return _between(operation, [(x.low,), (x.high,)], in_order=True)
    if name in ("mul", "div"):
        corners = _between(operation, list(itertools.product(x, y)), in_order=False)
        return _unless((y.low <= 0) & (y.high >= 0), corners) if name == "div" else corners
    if name == "rem":
        is_one_period = (y.low == y.high) & (lax.div(x.low, y.low) == lax.div(x.high, y.low))
        within = Bounds(lax.rem(x.low, y.low), lax.rem(x.high, y.low))
        widest = Bounds((1 - y.high) * (x.low < 0), (y.high - 1) * (x.high > 0))
        return _unless(y.low <= 0, _where(is_one_period, within, widest))
    return _unless(True, extremes(operation.dtype))


def _between(operation: Operation, corners: Sequence[tuple[Array, ...]], *, in_order: bool) -> Bounds:
    """For an operation whose extremes lie at these arguments, unless an integer wraps around."""
    values = [operation(*corner) for corner in corners]
    bounds = Bounds(*(values if in_order else (functools.reduce(f, values) for f in (jnp.minimum, jnp.maximum))))
    if operation.name in _WRAPPING and jnp.issubdtype(operation.dtype, jnp.integer):
        for value, corner in zip(values, corners, strict=True):
            floats = [x.astype(jnp.float32) for x in corner]
            estimate = floats[0] if operation.name == "convert_element_type" else operation(*floats)
            bounds = _unless(abs(value.astype(jnp.float32) - estimate) > 2.0 ** (8 * value.dtype.itemsize - 1), bounds)
    return bounds
