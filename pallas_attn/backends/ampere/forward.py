"""The forward kernel."""

from jax import Array

from pallas_attn.backends.ampere.block import Block, Factors, store
from pallas_attn.backends.ampere.matmul import matmul
from pallas_attn.backends.kernels.step import Step
from pallas_attn.backends.kernels.tiles import Ref, scale_rows
from pallas_attn.problem import Normaliser
from pallas_attn.softmax import Running


def compute(block: Block, outputs: tuple[Ref, Normaliser]) -> None:
    job, run_step, position = block.start(0, _step)
    (total, running), _ = block.work.each_step(job.header, 0, run_step, (job.start_softmax(), position))
    job.finish_softmax(total, running, outputs, store)


def _step(step: Step, factors: Factors, state: tuple[Array, Running]) -> tuple[Array, Running]:
    (query,), (key, value), (total, running) = *factors, state
    products = matmul(query, key.T)
    running, weights, decay = step.absorb(running, step.score(products))
    return matmul(weights, value, scale_rows(total, decay)), running
