"""Sizes that do not suit the matmuls. On chip they are always rounded up; in global memory only where they must be."""

import dataclasses

from jax import Array

from pallas_attn.backends.mosaic.layouts import TileLayout
from pallas_attn.backends.mosaic.outputs import DEPTH
from pallas_attn.core.arrays import pad_axes, round_up
from pallas_attn.core.problem import Problem


def widen(x: Array) -> Array:
    return pad_axes(x, {-1: DEPTH})


def widened(problem: Problem) -> Problem:
    return dataclasses.replace(problem, query=widen(problem.query), key=widen(problem.key), value=widen(problem.value))


def paddings(problem: Problem, given: Problem, layout: TileLayout) -> list[bool]:
    """The values of `LaunchSpec.unpadded` to try. `problem` has the head sizes of `given`, rounded up."""
    sizes = given.key.shape[-1], given.value.shape[-1]
    is_plain = problem.key_storage.table is problem.value_storage.table is None
    is_possible = (
        layout.takes_odd_sizes and is_plain and problem.key.dtype == problem.value.dtype == problem.query.dtype
    )
    # The few queries of decoding are not worth it.
    saves = (
        problem.keys % 8
        or any(n % DEPTH == 8 for n in sizes)
        or (problem.queries % 8 and 8 * problem.queries > problem.keys)
    )
    return [True, False] if is_possible and saves else [False]


def unpad(x: Array, like: Array) -> Array:
    """A tensor at the head size that it was given with, if copies can stop there. XLA then drops the padding."""
    return x[..., : round_up(like.shape[-1], 8)]
