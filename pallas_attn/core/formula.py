"""The part of a mask or bias function that is computed on each tile: elementwise operations on a few operands."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike


@jax.custom_jvp
def _with_slopes(value: Array, *pairs: Array) -> Array:
    """A value with a derivative of its own. Each of its arguments is followed by the slope along it."""
    return value


@_with_slopes.defjvp
def _along_slopes(args: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    return args[0], functools.reduce(operator.add, map(operator.mul, tangents[1::2], args[2::2]))


COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
SHIFTS = ("shift_left", "shift_right_arithmetic", "shift_right_logical")
FLAT = ("sign", "floor", "ceil", "round", "stop_gradient")  # No gradient passes these.
_ARITHMETIC = ("add", "sub", "mul", "div", "rem", "neg", "abs", "max", "min", "integer_pow", "is_finite")
TRANSCENDENTAL = {"pow", "sqrt", "rsqrt", "exp", "exp2", "expm1", "log", "log1p", "log2"}
TRANSCENDENTAL |= {"tanh", "logistic", "sin", "cos", "erf"}

# By the names of JAX's primitives.
FUNCTIONS: dict[str, Callable[..., Array]] = {
    **{name: getattr(lax, name) for name in (*COMPARISONS, *SHIFTS, *FLAT, *_ARITHMETIC, *TRANSCENDENTAL - {"log2"})},
    **{name: getattr(lax, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    "add_any": lax.add,
    "log2": jnp.log2,
    "convert_element_type": lax.convert_element_type,
    "select_n": lambda which, no, yes: jnp.where(which, yes, no),
    "clamp": lambda *args: lax.clamp(*jnp.broadcast_arrays(*args)),
    "with_slopes": lambda *args: _with_slopes(*jnp.broadcast_arrays(*args)),
}


class Operation(NamedTuple):
    name: str  # "input", "constant", or one of `FUNCTIONS`.
    dtype: jnp.dtype  # Of its result.
    static: tuple = ()  # The input's index, the constant's value, or the function's last arguments.

    def __call__(self, *args: ArrayLike) -> Array:
        if self.name == "constant":
            return jnp.asarray(self.static[0], self.dtype)
        return FUNCTIONS[self.name](*args, *self.static)


class Line(NamedTuple):
    operation: Operation
    args: tuple[int, ...] = ()  # Earlier lines.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Formula[T]:
    """Its value is that of its last line. Two calls with equal lines share their compiled code."""

    inputs: tuple[T, ...]
    lines: tuple[Line, ...] = dataclasses.field(metadata={"static": True})

    def fold[V](self, inputs: Sequence[V], apply: Callable[..., V]) -> V:
        """Runs `apply(operation, *args)` for each line that is not an input."""
        values: list[V] = []
        for operation, args in self.lines:
            is_input = operation.name == "input"
            values.append(inputs[operation.static[0]] if is_input else apply(operation, *(values[i] for i in args)))
        return values[-1]

    def read(self, inputs: Sequence[Array]) -> list[Array]:
        """The inputs in the dtypes of their lines, which may be wider than they are stored in."""
        dtypes = (operation.dtype for operation, _ in self.lines if operation.name == "input")
        return [x.astype(dtype) for x, dtype in zip(inputs, dtypes, strict=True)]

    def evaluate(self, inputs: Sequence[Array]) -> Array:
        return self.fold(self.read(inputs), Operation.__call__)

    def inputs_behind(self, lines: Sequence[int], follow: Callable[[Line], Sequence[int]]) -> set[int]:
        """The inputs that these lines reach, by way of the arguments that `follow` gives for each line."""
        reached = set(lines)
        for index, line in reversed(list(enumerate(self.lines))):
            reached.update(follow(line) if index in reached else ())
        return {self.lines[i].operation.static[0] for i in reached if self.lines[i].operation.name == "input"}
