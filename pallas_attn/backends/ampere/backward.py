"""The backward kernel. Gradients that cross blocks are added in float32 by atomics."""

import functools

import jax
from jax import Array

from pallas_attn.backends.ampere.block import Block, Factors, store
from pallas_attn.backends.ampere.matmul import Factor, matmul
from pallas_attn.backends.mosaic.head_tile import HeadTile, RowGradients, each_head_tile
from pallas_attn.backends.mosaic.outputs import BackwardOutputs, Output, Sums
from pallas_attn.backends.mosaic.step import Step

type State = tuple[Sums[Array], RowGradients[Array]]


def compute(block: Block, outputs: BackwardOutputs[Output]) -> None:
    spec = block.spec

    def run_head(n: Array, gradients: RowGradients[Array]) -> tuple[HeadTile, RowGradients[Array]]:
        loop = block.start(n)
        sums = loop.tile.start_sums(outputs.sums)
        sums, gradients = loop.run(functools.partial(_step, block, outputs), (sums, gradients))
        loop.tile.store_sums(sums, outputs.sums)
        return loop.tile, gradients

    zeros = jax.tree.map(
        lambda output: spec.layout.zeros(spec.grid.rows, output.spec.shape[-1]), RowGradients.among(outputs, spec)
    )
    tile, gradients = each_head_tile(spec, 0, spec.grid.rows, run_head, zeros)
    tile.store_row_gradients(gradients, outputs, store)


def _step(block: Block, outputs: BackwardOutputs[Output], step: Step, factors: Factors, state: State) -> State:
    """The names are those of keys as rows. For dQ on its own, K and V trade places with Q and dO."""
    (key, value), (query, d_out), (sums, (dk, dv)) = factors.resident, factors.streamed, state
    scored = step.score(matmul(key, query.T))  # Sᵀ = K·Qᵀ
    weights = step.weights(scored)
    if dv is not None:
        dv = matmul(step.drop(weights, scored), d_out, dv)  # dV += Pᵀ·dO
    if dk is not None:
        d_weights = matmul(value, d_out.T)  # dPᵀ = V·dOᵀ
        d_products, sums = step.differentiate(scored, weights, d_weights, sums, outputs, store)
        dk = matmul(d_products, query, dk)  # dK += dSᵀ·Q
        if (exchange := block.shared.exchange) is not None and outputs.dq is not None:
            exchange[...] = d_products.astype(exchange.dtype)
            step.tile.store_dq(matmul(Factor(exchange).T, key), outputs.dq, step.column, 0, store)  # dQ += dS·K
    return sums, RowGradients(dk, dv)
