"""Keeps a user's strict JAX settings from refusing this package's own code."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def usual_rules() -> Iterator[None]:
    """Decorates each place where tracing enters the package, which includes JAX's calls back into it.

    The leak checker is off because Pallas's `run_scoped` sets it off.
    """
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"), jax.check_tracer_leaks(False):
        yield
