"""Makes a back end of an architecture."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from pallas_attn.backends.kernels import backward, forward
from pallas_attn.backends.kernels.work import Architecture
from pallas_attn.problem import Gradients, Normaliser, Problem, Upstream, Wanted, crop, pad_axes
from pallas_attn.target import Target


@dataclasses.dataclass(frozen=True)
class KernelBackend:
    architecture: Architecture

    def unsupported(self, problem: Problem, target: Target) -> str | None:
        if problem.query.dtype not in (jnp.bfloat16, jnp.float16):
            return f"the kernels take bfloat16 or float16, and the inputs are {problem.query.dtype}"
        if (size := max(problem.key.shape[-1], problem.value.shape[-1])) > 256:
            return f"the kernels take head sizes up to 256, and this one is {size}"
        return self.architecture.unsupported(problem, target)

    def forward(self, problem: Problem, target: Target) -> tuple[Array, Normaliser]:
        out, normaliser = forward.run(self.architecture, _widened(problem), target)
        return crop(out, problem.out_shape), normaliser

    def backward(self, problem: Problem, upstream: Upstream, d_out: Array, wanted: Wanted, target: Target) -> Gradients:
        gradients = backward.run(self.architecture, _widened(problem), upstream, _widen(d_out), wanted, target)
        return gradients._replace(
            query=crop(gradients.query, problem.query.shape),
            key=crop(gradients.key, problem.key.shape),
            value=crop(gradients.value, problem.value.shape),
        )


def _widen(x: Array) -> Array:
    return pad_axes(x, {-1: 16})  # The depth of one matmul instruction.


def _widened(problem: Problem) -> Problem:
    return dataclasses.replace(
        problem, query=_widen(problem.query), key=_widen(problem.key), value=_widen(problem.value)
    )
