"""Splits what a function returns into operands, computed as ordinary JAX, and a formula that joins them on a tile."""

import functools

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_attn.algorithm.scores import LOWEST
from pallas_attn.core.arrays import round_to
from pallas_attn.core.formula import FLAT, SHIFTS, Formula, Line, Operation
from pallas_attn.functions.terms import Constant, Deferred, Term, Terms, fuses, is_dense


def _is_float(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def without_mask(terms: Terms, bias: Term) -> tuple[Term, Term | None]:
    """Takes `where(visible, bias, -inf)` apart, so that full tiles do without the choice."""
    if isinstance(bias, Deferred) and bias.operation.name == "select_n" and fuses(bias.args[0]):
        which, no, yes = bias.args
        if isinstance(no, Constant) and no.value <= LOWEST:
            return yes, which
        if isinstance(yes, Constant) and yes.value <= LOWEST:
            return no, terms.apply(Operation("not", which.dtype), which)
    return bias, None


def operand(term: Term, rank: int) -> Array:
    return jnp.asarray(term.array).reshape(((1,) * rank + term.shape)[-rank:])


def formula(root: Term, rank: int, accumulator: DTypeLike) -> Formula[Array]:
    """For a term that `fuses`, with inputs of `rank` axes."""
    inputs: list[Array] = []
    lines: list[Line] = []

    def emit(name: str, dtype: DTypeLike, *args: int, static: tuple = ()) -> int:
        lines.append(Line(Operation(name, jnp.dtype(dtype), static), args))
        return len(lines) - 1

    def load(x: Array, dtype: DTypeLike) -> int:
        """An operand that stands for values of `dtype`. Kernels widen all floats as they read them."""
        inputs.append(x)
        read_as = jnp.promote_types(x.dtype, jnp.float32) if _is_float(x.dtype) else x.dtype
        line = emit("input", read_as, static=(len(inputs) - 1,))
        return line if read_as == dtype else emit("convert_element_type", dtype, line, static=(jnp.dtype(dtype),))

    def load_words(x: Array) -> int:
        """Kernels take a vector as 32-bit words, so wider numbers travel as sums."""
        dtype = x.dtype
        if dtype in (jnp.bool, accumulator):
            return load(x, dtype)
        if dtype.itemsize <= 4:
            return load(x.astype(jnp.float32 if _is_float(dtype) else jnp.int32), dtype)
        if _is_float(dtype):
            parts = [load(part, dtype) for part in _as_three_floats(x)]
        else:  # The low word is signed, so the high one is zero for every number that fits.
            low = x.astype(jnp.int32)
            high = load(((x - low.astype(dtype)) >> 32).astype(jnp.int32), dtype)
            parts = [load(low, dtype), emit("mul", dtype, high, emit("constant", dtype, static=(2**32,)))]
        return functools.reduce(functools.partial(emit, "add", dtype), parts)

    @functools.cache
    def visit(term: Term, is_divisor: bool = False) -> int:
        # All but the usual numbers become operands, so that a new one does not compile again.
        if isinstance(term, Constant) and (is_divisor or abs(term.value) in (0, 1, jnp.inf)):
            return emit("constant", term.dtype, static=(term.value,))
        if not fuses(term):
            x = operand(term, rank)
            return load(x, x.dtype) if is_dense(term) else load_words(x)
        name, dtype, static = term.operation
        divides = name in ("div", "rem", *SHIFTS) and not _is_float(dtype)
        args = [visit(x, True) if divides and isinstance(x, Constant) else visit(x) for x in term.args]
        return emit(name, dtype, *args, static=static)

    visit(root)
    # A gradient that is known to be zero would still cost a sum over all scores.
    moving = Formula((), tuple(lines)).inputs_behind([len(lines) - 1] * _is_float(root.dtype), _passes_gradient)
    return Formula(tuple(x if i in moving else lax.stop_gradient(x) for i, x in enumerate(inputs)), tuple(lines))


def _passes_gradient(line: Line) -> tuple[int, ...]:
    if line.operation.name in FLAT or not _is_float(line.operation.dtype):
        return ()
    return line.args[1::2] if line.operation.name == "with_slopes" else line.args


def _as_three_floats(x: Array) -> list[Array]:
    """Float32s that add up to a float64 exactly, within their range. The first takes all of the gradient."""
    high = x.astype(jnp.float32)
    x = lax.stop_gradient(jnp.where(jnp.isfinite(high), x, 0))
    rest = x - round_to(x, jnp.float32)
    return [high, rest.astype(jnp.float32), (rest - round_to(rest, jnp.float32)).astype(jnp.float32)]
