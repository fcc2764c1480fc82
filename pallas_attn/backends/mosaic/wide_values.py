"""Values too wide for a warpgroup's registers, as in decoding with absorbed MLA: each half becomes a head."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from pallas_attn.core.arrays import crop, pad_axes, per_token
from pallas_attn.core.passes import Attended
from pallas_attn.core.problem import Problem


def halved(problem: Problem) -> Problem:
    """Each group of query heads comes twice, once for each half. Neither keys nor values are copied."""
    key_heads = problem.key.shape[-2]

    def twice(x: Array, _: object = None) -> Array:
        if x.shape[-3] < problem.heads:
            return x
        groups = x.reshape(*x.shape[:-3], key_heads, 1, problem.group, *x.shape[-2:])
        return jnp.repeat(groups, 2, -4).reshape(*x.shape[:-3], -1, *x.shape[-2:])

    value = pad_axes(problem.value, {-1: 32})
    return dataclasses.replace(
        problem,
        query=per_token(twice(per_token(problem.query))),
        value=value.reshape(*value.shape[:-2], 2 * key_heads, -1),
        operands=problem.operands.map(twice),
    )


def in_halves(run: Callable[[Problem], Attended[Array]], problem: Problem) -> Attended[Array]:
    out, stats, _ = run(halved(problem))
    outer, group = out.shape[:-2], problem.group
    out = out.reshape(*outer, -1, 2, group, out.shape[-1]).swapaxes(-2, -3).reshape(*outer, problem.heads, -1)

    def of_one_half(x: Array) -> Array:
        return x.reshape(*problem.batch, -1, 2, group * problem.queries)[..., 0, :].reshape(problem.stats_shape)

    return Attended(crop(out, problem.out_shape), jax.tree.map(of_one_half, stats))
