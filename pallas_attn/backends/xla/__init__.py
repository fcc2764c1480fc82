"""The blockwise algorithm in plain JAX: every head at once, one tile at a time, hidden tiles skipped."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_attn.backends.xla import blockwise
from pallas_attn.backends.xla.tiling import CPU_TILE, even_size
from pallas_attn.core.passes import Attended, Cotangents, Gradients, Wanted
from pallas_attn.core.problem import Problem
from pallas_attn.core.target import Target

SCORES_IN_CACHE = 2**19


def forward(problem: Problem, target: Target) -> Attended[Array]:
    return _in_chunks(functools.partial(blockwise.forward, target=target), target, problem.without_caches())


def backward(problem: Problem, cotangents: Cotangents[Array], wanted: Wanted, target: Target) -> Gradients[Array]:
    run = functools.partial(blockwise.backward, wanted=wanted, target=target)
    if wanted.paths:  # These are summed in place, over all rows.
        return run(problem, cotangents)
    return _in_chunks(run, target, problem, cotangents)


def _in_chunks[R](run: Callable[..., R], target: Target, problem: Problem, *rest: object) -> R:
    """On a CPU, runs a few rows of the batch at a time, so that their scores stay in cache."""
    rows, tile = max(problem.batch, default=1), min(problem.queries, CPU_TILE) * min(problem.keys, CPU_TILE)
    most = max(SCORES_IN_CACHE * rows // (math.prod(problem.batch) * problem.heads * tile), 1)
    if target.platform != "cpu" or rows <= most:
        return run(problem, *rest)
    axis, size = problem.batch.index(rows), even_size(rows, most)

    def step(i: Array, results: R) -> R:
        start = jnp.minimum(i * size, rows - size)  # The last chunk may repeat a few rows.

        def take(x: Array) -> Array:
            return x if x.shape[axis] == 1 else lax.dynamic_slice_in_dim(x, start, size, axis)

        parts = run(*jax.tree.map(take, (problem, *rest)))
        return jax.tree.map(lambda x, part: lax.dynamic_update_slice_in_dim(x, part, start, axis), results, parts)

    return lax.fori_loop(0, -(-rows // size), step, jax.tree.map(jnp.zeros_like, jax.eval_shape(run, problem, *rest)))
