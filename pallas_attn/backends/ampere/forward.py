"""The forward kernel. This is the algorithm at its plainest."""

from jax import Array

from pallas_attn.algorithm.softmax import OnlineSoftmax
from pallas_attn.backends.ampere.block import Block, Factors, store
from pallas_attn.backends.ampere.matmul import matmul
from pallas_attn.backends.mosaic.outputs import Output
from pallas_attn.backends.mosaic.step import Step
from pallas_attn.core.passes import Attended


def compute(block: Block, outputs: Attended[Output]) -> None:
    loop, spec = block.start(0), block.spec
    zeros = spec.layout.zeros(spec.grid.rows, spec.problem.value.shape[-1])
    acc, softmax = loop.run(_step, (zeros, loop.tile.start_softmax()))
    loop.tile.store_output(acc, loop.tile.finish_softmax(softmax, outputs), outputs, store)


def _step(step: Step, factors: Factors, state: tuple[Array, OnlineSoftmax]) -> tuple[Array, OnlineSoftmax]:
    query, (key, value), (acc, softmax) = factors.resident.k_or_q, factors.streamed, state
    products = matmul(query, key.T)  # S = Q·Kᵀ
    softmax, weights, rescale = step.absorb(softmax, step.score(products))
    return matmul(weights, value, step.spec.layout.scale_rows(acc, rescale)), softmax  # O += P·V
