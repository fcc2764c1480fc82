"""Arrays with their broadcasting put off, and with it every elementwise operation that would make them larger.

A term has no axes, or those of the array that it stands for, with size 1 where it does not vary.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import TypeGuard, cast

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_attn.core.arrays import Shape
from pallas_attn.core.formula import Operation

DENSE_DTYPES = (jnp.bool, jnp.bfloat16, jnp.float16, jnp.float32)  # Those that kernels read as whole tiles.
# Enough to keep a divisor constant on its way through `%` and `//`, which makes them several times cheaper.
_FOLDED: dict[str, Callable[..., np.ndarray]] = {
    "convert_element_type": np.asarray,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "sign": np.sign,
    "select_n": lambda which, no, yes: yes if which else no,
}


@dataclasses.dataclass(frozen=True)
class Constant:
    value: float
    dtype: jnp.dtype
    shape: Shape = ()

    @staticmethod
    def of(x: np.ndarray | np.generic) -> "Constant":
        return Constant(x.item(), x.dtype)

    @property
    def array(self) -> np.ndarray:
        return np.asarray(self.value, self.dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class Leaf:
    array: Array
    base: "Leaf | None" = None  # That of which it is a reshape.

    @property
    def shape(self) -> Shape:
        return self.array.shape

    @property
    def dtype(self) -> jnp.dtype:
        return self.array.dtype


@dataclasses.dataclass(frozen=True, eq=False)
class Deferred:
    operation: Operation
    args: tuple["Term", ...]
    shape: Shape

    @property
    def dtype(self) -> jnp.dtype:
        return self.operation.dtype

    @functools.cached_property
    def array(self) -> Array:
        return self.operation(*(arg.array for arg in self.args))

    @functools.cached_property
    def has_readable_args(self) -> bool:
        return all(not is_dense(x) or x.dtype in DENSE_DTYPES or fuses(x) for x in self.args)


type Term = Constant | Leaf | Deferred


def is_dense(term: Term) -> bool:
    """Whether it varies along both the queries and the keys, once it has the axes of the scores."""
    return min((1, 1, *term.shape)[-2:]) > 1


def fuses(term: Term) -> TypeGuard[Deferred]:
    """Whether it is computed on each tile. All other terms are computed outside, and read."""
    return isinstance(term, Deferred) and is_dense(term) and term.has_readable_args


class Terms:
    """Makes each distinct term once, so that a kernel loads `n[:, None]` once however often it is written."""

    def __init__(self) -> None:
        self._made: dict[Hashable, object] = {}

    def once[T](self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._made:
            self._made[key] = make()
        return cast("T", self._made[key])

    def apply(self, operation: Operation, *args: Term) -> Term:
        def make() -> Term:
            if operation.name in _FOLDED and all(isinstance(arg, Constant) for arg in args):
                with np.errstate(over="ignore", invalid="ignore"):
                    folded = _FOLDED[operation.name](*(arg.array for arg in args)).astype(operation.dtype)
                # NumPy wraps a float that is out of an integer's range, where JAX saturates.
                if jnp.issubdtype(operation.dtype, jnp.floating) or not jnp.issubdtype(args[0].dtype, jnp.floating):
                    return Constant.of(folded)
            deferred = Deferred(operation, args, jnp.broadcast_shapes(*(arg.shape for arg in args)))
            grows = all(arg.shape != deferred.shape for arg in args)
            return deferred if grows or any(isinstance(arg, Deferred) for arg in args) else Leaf(deferred.array)

        return self.once((operation, args), make)

    def moved(self, term: Term, move: Callable[[Leaf], Leaf]) -> Term:
        """A term with its elements rearranged, given what that does to one of its leaves."""

        @functools.cache
        def visit(term: Term) -> Term:
            if isinstance(term, Deferred):
                return self.apply(term.operation, *map(visit, term.args))
            return move(term) if isinstance(term, Leaf) and term.shape else term

        return visit(term)

    def call(self, function: Callable[..., Array], leaf: Leaf, *static: Hashable) -> Leaf:
        return self.once((function, leaf, static), lambda: Leaf(function(leaf.array, *static)))

    def reshaped(self, leaf: Leaf, shape: Shape) -> Leaf:
        base = leaf.base or leaf
        return base if base.shape == shape else self.once((base, shape), lambda: Leaf(leaf.array.reshape(shape), base))
