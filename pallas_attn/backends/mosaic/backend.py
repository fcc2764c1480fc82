"""Makes a back end of an architecture."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_attn.backends.mosaic import float16, forward
from pallas_attn.backends.mosaic.architecture import Architecture, NoTilesFit
from pallas_attn.backends.mosaic.backward import Backward
from pallas_attn.core.arrays import crop, pad_axes
from pallas_attn.core.passes import Attended, Cotangents, Gradients, SoftmaxStats, Wanted
from pallas_attn.core.problem import Problem
from pallas_attn.core.target import Target
from pallas_attn.core.tuning import Tuning


@dataclasses.dataclass(frozen=True)
class MosaicBackend:
    architecture: Architecture

    def unsupported(self, problem: Problem, target: Target) -> str | None:
        if problem.query.dtype not in (jnp.bfloat16, jnp.float16, jnp.float32):
            return f"the kernels take bfloat16, float16 and float32, and the inputs are {problem.query.dtype}"
        if problem.settings.precision is lax.Precision.HIGHEST:
            return "the kernels give float32 the accuracy of TF32, and the precision asked for is 'highest'"
        if (size := max(problem.key.shape[-1], problem.value.shape[-1])) > 256:
            return f"the kernels take head sizes up to 256, and this one is {size}"
        if reason := self.architecture.unsupported(problem, target):
            return reason
        if not (problem.is_empty or self._fits(problem, target)):
            return f"tiles of its biases do not fit in shared memory at head size {size}"
        return None

    def forward(self, problem: Problem, target: Target) -> Attended[Array]:
        attended = forward.run(self.architecture, _widened(problem.without_caches()), target)
        return attended._replace(out=crop(attended.out, problem.out_shape))

    def backward(
        self, problem: Problem, cotangents: Cotangents[Array], wanted: Wanted, target: Target
    ) -> Gradients[Array]:
        gradients = self._backward(problem, cotangents, wanted, target).run()
        return gradients._replace(
            query=crop(gradients.query, problem.query.shape),
            key=crop(gradients.key, problem.key.shape),
            value=crop(gradients.value, problem.value.shape),
        )

    def _backward(self, problem: Problem, cotangents: Cotangents[Array], wanted: Wanted, target: Target) -> Backward:
        inputs = float16.for_backward(problem, cotangents)
        return Backward(
            architecture=self.architecture,
            given=_widened(problem),
            inputs=inputs._replace(problem=_widened(inputs.problem), d_out=_widen(inputs.d_out)),
            wanted=wanted.shapes(problem),
            is_final=True,
            target=target,
        )

    def _fits(self, problem: Problem, target: Target) -> bool:
        """Whether both passes find tiles, with every gradient wanted and the tuning left to them."""

        def choose(problem: Problem) -> None:
            forward.choose(self.architecture, _widened(float16.for_forward(problem)), problem, target)
            statistic, out = (
                jnp.zeros(problem.stats_shape, jnp.float32),
                jnp.zeros(problem.out_shape, problem.query.dtype),
            )
            cotangents = Cotangents(Attended(out, SoftmaxStats(statistic, statistic)), d_out=out, d_lse=None)
            wanted = Wanted.all_of(problem.operands.where(lambda x, _: jnp.issubdtype(x.dtype, jnp.floating)))
            self._backward(problem, cotangents, wanted, target).choose()

        try:
            jax.eval_shape(lambda p: choose(p.without_caches()), problem.with_settings(tuning=Tuning(), training=True))
        except NoTilesFit:
            return False
        return True


def _widen(x: Array) -> Array:
    return pad_axes(x, {-1: 16})  # The depth of one matmul instruction.


def _widened(problem: Problem) -> Problem:
    return dataclasses.replace(
        problem, query=_widen(problem.query), key=_widen(problem.key), value=_widen(problem.value)
    )
