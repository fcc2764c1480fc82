"""Pallas Mosaic GPU kernels for the H100 and H200: TMA, wgmma and warp specialisation."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from pallas_attn.backends.hopper import backward_pass, forward_pass
from pallas_attn.problem import Gradients, Normaliser, Problem, Upstream, Wanted, crop, pad_axes
from pallas_attn.target import Target


def unsupported(problem: Problem, target: Target) -> str | None:
    if problem.query.dtype not in (jnp.bfloat16, jnp.float16):
        return f"the kernels take bfloat16 or float16, and the inputs are {problem.query.dtype}"
    if (size := max(problem.key.shape[-1], problem.value.shape[-1])) > 256:
        return f"the kernels take head sizes up to 256, and this one is {size}"
    if target.capability[:1] != (9,):
        return f"the Hopper kernels need an H100 or H200, and the device is {target.name}"
    return None


def _widen(x: Array) -> Array:
    return pad_axes(x, {-1: 16})  # The depth of one wgmma.


def _widened(problem: Problem) -> Problem:
    return dataclasses.replace(problem, query=_widen(problem.query), key=_widen(problem.key), value=_widen(problem.value))


def forward(problem: Problem, target: Target) -> tuple[Array, Normaliser]:
    out, normaliser = forward_pass.run(_widened(problem), target)
    return crop(out, problem.out_shape), normaliser


def backward(problem: Problem, upstream: Upstream, d_out: Array, wanted: Wanted, target: Target) -> Gradients:
    gradients = backward_pass.run(_widened(problem), upstream, _widen(d_out), wanted, target)
    names = "query", "key", "value"
    return gradients._replace(**{name: crop(getattr(gradients, name), getattr(problem, name).shape) for name in names})
