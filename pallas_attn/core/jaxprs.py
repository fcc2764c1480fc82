"""Walks a traced function, for code that gives its equations another meaning."""

from collections.abc import Callable, Sequence
from typing import cast

from jax import Array
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var
from jax.typing import ArrayLike


def type_of(variable: Var | Literal) -> ShapedArray:
    return cast("ShapedArray", variable.aval)


def interpret[V](
    closed: ClosedJaxpr, args: Sequence[V], lift: Callable[[ArrayLike], V], run: Callable[[JaxprEqn, list[V]], list[V]]
) -> list[V]:
    """Calls `run` for each equation, those inside a `jit` included. `lift` takes literals and captured arrays."""
    jaxpr = closed.jaxpr
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*map(lift, closed.consts), *args), strict=True))

    def read(variables: Sequence[Var | Literal]) -> list[V]:
        return [lift(type_of(v).dtype.type(v.val)) if isinstance(v, Literal) else values[v] for v in variables]

    for eqn in jaxpr.eqns:
        given = read(eqn.invars)
        results = interpret(eqn.params["jaxpr"], given, lift, run) if eqn.primitive.name == "jit" else run(eqn, given)
        values.update(zip(eqn.outvars, results, strict=True))
    return read(jaxpr.outvars)


def bind(eqn: JaxprEqn, args: Sequence[ArrayLike]) -> list[Array]:
    """What an equation usually means."""
    with eqn.ctx.manager:
        results = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]
