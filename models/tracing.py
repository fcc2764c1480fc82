"""Checks of values, which may be unknown while `jax.jit` traces."""

from collections.abc import Callable

import jax
from jax import Array, lax
from jax.typing import ArrayLike


def known(*arrays: ArrayLike) -> bool:
    return not any(isinstance(x, jax.core.Tracer) for x in arrays)


def check_even_under_jit(check: Callable[[Array], None], value: Array, *, is_wrong: Array) -> None:
    """Runs `check(value)`, which raises if `is_wrong`. The branch keeps a sound step from calling back into Python."""
    if known(value):
        check(value)
    else:
        lax.cond(is_wrong, lambda: jax.debug.callback(check, value), lambda: None)
