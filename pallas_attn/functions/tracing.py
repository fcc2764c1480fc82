"""Traces a function of no arguments, and gives what it returns as terms."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxprs_in_params
from jax.typing import ArrayLike

from pallas_attn.core import jaxprs
from pallas_attn.core.arrays import Shape
from pallas_attn.core.formula import FUNCTIONS, SHIFTS, Operation
from pallas_attn.functions import moves
from pallas_attn.functions.terms import Constant, Deferred, Leaf, Term, Terms

_DTYPES = {"bool", "bfloat16", "float16", "float32", "float64"}
_DTYPES |= {f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
_UNCHANGED = ("copy", "name", "pvary", "reshard", "sharding_constraint")
_STATIC = ("new_dtype", "y", "rounding_method")  # The parameters that are an operation's last arguments.
_REDUCTIONS = {"reduce_and": "and", "reduce_or": "or", "reduce_max": "max", "reduce_min": "min", "reduce_sum": "add"}
MOST_UNROLLED = 4  # A reduction over so few elements, as over the coordinates of a point, is written out.
# A longer chain of operations is stored, well before Python's stack ends. One of small arrays is cut early, for free.
MOST_DEPTH = 128
_NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.NonConcreteBooleanIndexError)


@dataclasses.dataclass(frozen=True, eq=False)
class Traced:
    """One of a function's arrays."""

    shape: Shape
    term: Term
    compute: Callable[[], ArrayLike]  # Gives it whole, by the function's own equations.
    terms: Terms
    depth: int = 0  # The longest chain of equations that `compute` has put off.

    @property
    def like(self) -> np.ndarray:
        """An array of its shape and dtype that takes no memory."""
        return np.broadcast_to(np.zeros((), self.term.dtype), self.shape)


def call(name: str, function: Callable[[], object], *, fuse: bool) -> object:
    """What the function returns. With `fuse`, a `Traced` stands for each array."""
    try:
        with contextlib.suppress(ValueError):  # Some built-in functions have no signature.
            inspect.signature(function).bind()
    except TypeError as error:
        raise TypeError(
            f"A function given as {name} must take no arguments and return the whole array, as "
            f"`lambda: n <= n[:, None]` does with `n = jnp.arange(tokens)`; this one is {error}."
        ) from None
    if not fuse:
        return function()
    try:  # JAX remembers a function's trace, but not that a variable it captured has since been assigned to.
        closed, shapes = jax.make_jaxpr(lambda: function(), return_shape=True)()
    except _NEEDS_VALUES:
        return function()
    return jax.tree.unflatten(jax.tree.structure(shapes), _Interpreter(Terms()).run(closed, []))


def computed(tree: object) -> object:
    """With an array for each `Traced`."""
    return jax.tree.map(lambda x: x.compute() if isinstance(x, Traced) else x, tree)


@dataclasses.dataclass(frozen=True)
class _Interpreter:
    terms: Terms
    differentiates: bool = True

    def run(self, closed: ClosedJaxpr, args: list[Traced]) -> list[Traced]:
        return jaxprs.interpret(closed, args, self._lift, self._once)

    def _lift(self, x: ArrayLike) -> Traced:
        if isinstance(x, np.generic):
            return self.terms.once(term := Constant.of(x), lambda: Traced((), term, lambda: x, self.terms))
        array = jnp.asarray(x)
        return Traced(array.shape, Leaf(array), lambda: array, self.terms)

    def _once(self, eqn: JaxprEqn, args: list[Traced]) -> list[Traced]:
        key = object() if eqn.effects else (eqn.primitive, *eqn.params.items(), *args)
        return self.terms.once(key, lambda: self._equation(eqn, args))

    def _equation(self, eqn: JaxprEqn, args: list[Traced]) -> list[Traced]:
        compute = functools.cache(lambda: jaxprs.bind(eqn, [arg.compute() for arg in args]))
        if len(eqn.outvars) == 1 and _has_plain_types(eqn) and (term := self._term(eqn, args)):
            shape, depth = jaxprs.type_of(eqn.outvars[0]).shape, 1 + max((arg.depth for arg in args), default=0)
            result = Traced(shape, term, lambda: compute()[0], self.terms, depth)
            if depth <= (MOST_DEPTH // 8 if isinstance(term, Leaf) and _is_whole(result) else MOST_DEPTH):
                return [result]
        return [self._lift(x) for x in compute()]

    def _term(self, eqn: JaxprEqn, args: list[Traced]) -> Term | None:
        """`None` if the equation must simply run."""
        name, result, terms = eqn.primitive.name, jaxprs.type_of(eqn.outvars[0]), self.terms
        if name == "iota":
            axis = eqn.params["dimension"]
            size = result.shape[axis]
            line = terms.once((name, result.dtype, size), lambda: Leaf(lax.iota(result.dtype, size)))
            return terms.reshaped(line, tuple(size if i == axis else 1 for i in range(result.ndim)))
        if name in _UNCHANGED:
            return None if _is_whole(args[0]) and args[0].shape else args[0].term
        if name == "broadcast_in_dim" or (name in moves.NAMES and not _is_whole(args[0])):
            starts = [jnp.asarray(arg.compute()) for arg in args[1:]]
            return terms.moved(args[0].term, moves.on_leaves(terms, eqn, args[0].shape, result.shape, starts))
        if name in _REDUCTIONS and isinstance(args[0].term, Deferred):
            return self._unrolled(Operation(_REDUCTIONS[name], result.dtype), args[0], eqn.params["axes"])
        if name == "custom_jvp_call" and not (all(map(_is_whole, args)) and result.shape in (x.shape for x in args)):
            return self._with_slopes(eqn, args)
        return self._elementwise(eqn, [arg.term for arg in args]) if _is_elementwise(eqn) else None

    def _elementwise(self, eqn: JaxprEqn, args: list[Term]) -> Term:
        """Takes each operation in the form that has the tightest bounds and is exact in a kernel."""
        name, dtype, apply = eqn.primitive.name, jaxprs.type_of(eqn.outvars[0]).dtype, self.terms.apply
        last = args[-1].value if isinstance(args[-1], Constant) else math.nan
        if name == "convert_element_type" and dtype == args[0].dtype:
            return args[0]
        if name == "convert_element_type" and dtype == jnp.bool:
            return apply(Operation("ne", dtype), args[0], Constant(0, args[0].dtype))
        if name == "square" or (name == "mul" and args[0] == args[1] and args[0].shape):
            return apply(Operation("integer_pow", dtype, (2,)), args[0])
        if name == "pow" and last in range(-8, 9):
            return apply(Operation("integer_pow", dtype, (int(last),)), args[0])
        if name == "pow" and last == 0.5:
            return apply(Operation("sqrt", dtype), args[0])
        return apply(Operation(name, dtype, tuple(eqn.params[key] for key in _STATIC if key in eqn.params)), *args)

    def _unrolled(self, operation: Operation, x: Traced, axes: Shape) -> Term | None:
        if math.prod(x.shape[axis] for axis in axes) > MOST_UNROLLED:
            return None

        def take(index: Shape, leaf: Leaf) -> Leaf:
            for axis, i in zip(axes, index, strict=True):
                leaf = leaf if leaf.shape[axis] == 1 else self.terms.call(lax.index_in_dim, leaf, i, axis)
            return self.terms.reshaped(leaf, tuple(n for axis, n in enumerate(leaf.shape) if axis not in axes))

        indices = itertools.product(*(range(x.shape[axis]) for axis in axes))
        parts = (self.terms.moved(x.term, functools.partial(take, index)) for index in indices)
        return functools.reduce(functools.partial(self.terms.apply, operation), parts)

    def _with_slopes(self, eqn: JaxprEqn, args: list[Traced]) -> Term | None:
        """For an elementwise function with a derivative of its own, as `relu` and `softplus` have."""
        inner, body = dataclasses.replace(self, differentiates=False), eqn.params["call_jaxpr"]
        if eqn.params["num_consts"] or not all(map(_keeps_places, body.jaxpr.eqns)):
            return None
        (value,) = inner.run(body, args)
        floats = [i for i, arg in enumerate(args) if jnp.issubdtype(arg.term.dtype, jnp.floating)]
        if not (self.differentiates and floats and jnp.issubdtype(value.term.dtype, jnp.floating)):
            return value.term

        def slope(i: int, *xs: Array) -> Array:
            return jax.jvp(
                lambda x: jaxprs.bind(eqn, (*xs[:i], x, *xs[i + 1 :]))[0], (xs[i],), (jnp.ones_like(xs[i]),)
            )[1]

        slopes = jax.make_jaxpr(lambda *xs: [slope(i, *xs) for i in floats])(*(v.aval for v in eqn.invars))
        if not all(map(_keeps_places, slopes.jaxpr.eqns)):
            return None
        pairs = (x.term for pair in zip((args[i] for i in floats), inner.run(slopes, args), strict=True) for x in pair)
        return self.terms.apply(Operation("with_slopes", value.term.dtype), value.term, *pairs)


def _is_whole(x: Traced) -> bool:
    return not isinstance(x.term, Deferred) and x.term.shape == x.shape


def _has_plain_types(eqn: JaxprEqn) -> bool:
    types = (v.aval for v in (*eqn.invars, *eqn.outvars))
    return all(isinstance(t, jax.core.ShapedArray) and t.size and str(t.dtype) in _DTYPES for t in types)


def _is_elementwise(eqn: JaxprEqn) -> bool:
    """Whether it is, in a way that every back end can compute."""
    name = eqn.primitive.name
    if name not in (*FUNCTIONS, "square") or eqn.params.get("accuracy") or eqn.params.get("out_dtype"):
        return False
    first = jaxprs.type_of(eqn.invars[0]).dtype
    if name == "select_n":
        return first == jnp.bool and len(eqn.invars) == 3
    return jnp.issubdtype(first, jnp.integer) if name == "rem" else name not in SHIFTS or first.itemsize >= 4


def _keeps_places(eqn: JaxprEqn) -> bool:
    """Whether each element of its result depends on only that element of each argument."""
    if eqn.primitive.name in ("jit", "custom_jvp_call"):
        return all(_keeps_places(inner) for jaxpr in jaxprs_in_params(eqn.params) for inner in jaxpr.eqns)
    if eqn.primitive.name == "broadcast_in_dim":
        return jaxprs.type_of(eqn.invars[0]).ndim in (0, jaxprs.type_of(eqn.outvars[0]).ndim)
    return eqn.primitive.name in _UNCHANGED or _is_elementwise(eqn)
