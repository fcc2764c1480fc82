"""Makes a back end of an architecture."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_attn.backends.mosaic import backward, caches, float16, forward, wide_values
from pallas_attn.backends.mosaic.architecture import Architecture, NoTilesFit
from pallas_attn.backends.mosaic.backward_specs import Backward
from pallas_attn.backends.mosaic.padding import widen, widened
from pallas_attn.core.passes import Attended, Cotangents, Gradients, SoftmaxStats, Wanted
from pallas_attn.core.problem import Problem
from pallas_attn.core.target import Target
from pallas_attn.core.tuning import Tuning

MOST_SIZE = 256  # Of a head.
MOST_KEY_SIZE, MOST_VALUE_SIZE = 576, 512  # Without gradients.


@dataclasses.dataclass(frozen=True)
class MosaicBackend:
    architecture: Architecture

    def unsupported(self, problem: Problem, target: Target) -> str | None:
        if problem.query.dtype not in (jnp.bfloat16, jnp.float16, jnp.float32):
            return f"the kernels take bfloat16, float16 and float32, and the inputs are {problem.query.dtype}"
        if problem.settings.precision is lax.Precision.HIGHEST:
            return "the kernels give float32 the accuracy of TF32, and the precision asked for is 'highest'"
        key_size, value_size = problem.key.shape[-1], problem.value.shape[-1]
        limits = (MOST_SIZE, MOST_SIZE) if problem.settings.training else (MOST_KEY_SIZE, MOST_VALUE_SIZE)
        if key_size > limits[0] or value_size > limits[1]:
            return (
                f"the kernels take head sizes up to {MOST_SIZE}, or without gradients keys up to {MOST_KEY_SIZE} and "
                f"values up to {MOST_VALUE_SIZE}, and these are {key_size} and {value_size}"
            )
        if reason := self.architecture.unsupported(problem, target):
            return reason
        if not (problem.is_empty or self._fits(problem, target)):
            return f"its tiles, with those of any biases, do not fit on chip at head sizes {key_size} and {value_size}"
        return None

    def forward(self, problem: Problem, target: Target) -> Attended[Array]:
        run = functools.partial(forward.run, self.architecture, target=target)
        problem = caches.in_place(problem)
        return wide_values.in_halves(run, problem) if problem.value.shape[-1] > MOST_SIZE else run(problem)

    def backward(
        self, problem: Problem, cotangents: Cotangents[Array], wanted: Wanted, target: Target
    ) -> Gradients[Array]:
        return backward.run(self._backward(problem, cotangents, wanted, target))

    def _backward(self, problem: Problem, cotangents: Cotangents[Array], wanted: Wanted, target: Target) -> Backward:
        inputs = float16.for_backward(problem, cotangents)
        return Backward(
            architecture=self.architecture,
            given=problem,
            inputs=inputs._replace(problem=widened(inputs.problem), d_out=widen(inputs.d_out)),
            wanted=wanted.shapes(problem),
            is_final=wanted.is_final,
            target=target,
        )

    def _fits(self, problem: Problem, target: Target) -> bool:
        """Whether its passes find tiles, with every gradient wanted and the tuning left to them."""

        def choose(problem: Problem) -> None:
            readable = caches.in_place(problem)
            is_wide = problem.value.shape[-1] > MOST_SIZE
            forward.choose(self.architecture, wide_values.halved(readable) if is_wide else readable, target)
            if problem.settings.training:
                statistic, out = (
                    jnp.zeros(problem.stats_shape, jnp.float32),
                    jnp.zeros(problem.out_shape, problem.query.dtype),
                )
                cotangents = Cotangents(Attended(out, SoftmaxStats(statistic, statistic)), d_out=out, d_lse=None)
                wanted = Wanted.all_of(problem.operands.where(lambda x, _: jnp.issubdtype(x.dtype, jnp.floating)))
                backward.choose(self._backward(problem, cotangents, wanted, target))

        try:
            jax.eval_shape(choose, problem.with_settings(tuning=Tuning()))
        except NoTilesFit:
            return False
        return True
