"""The backward kernel. Gradients that cross blocks are added in float32 by atomics."""

import functools
from typing import Any

from jax import Array

from pallas_attn.backends.ampere.block import Block, Factors, store
from pallas_attn.backends.ampere.matmul import Factor, matmul
from pallas_attn.backends.kernels import tiles
from pallas_attn.backends.kernels.step import BackwardOutputs, Job, Step, Sums, each_job

type Totals = tuple[Any, Any]  # For the outputs `rows` and `values`.


def compute(block: Block, outputs: BackwardOutputs) -> None:
    work = block.work

    def run_job(n: Array, totals: Totals) -> tuple[Job, Totals]:
        job, run_step, position = block.start(n, functools.partial(_step, block, outputs))
        (sums, totals), _ = work.each_step(job.header, 0, run_step, ((job.start_sums(), totals), position))
        job.store_sums(outputs.sums, sums)
        return job, totals

    rows, values = (None if x is None else tiles.zeros(work.grid.rows, x.shape[-1]) for x in outputs[:2])
    job, totals = each_job(work, 0, work.grid.rows, run_job, (rows, values))
    job.store_gradients(outputs, totals, store)


def _step(
    block: Block, outputs: BackwardOutputs, step: Step, factors: Factors, state: tuple[Sums, Totals]
) -> tuple[Sums, Totals]:
    (resident, (first, second)), (sums, (d_rows, d_values)) = factors, state
    scored = step.score(matmul(resident[0], first.T))
    weights = step.weights(scored)
    if d_values is not None:
        d_values = matmul(step.drop(weights, scored), second, d_values)
    if d_rows is not None:
        d_products, sums = step.differentiate(scored, weights, matmul(resident[1], second.T), sums, outputs, store)
        d_rows = matmul(d_products, first, d_rows)
        if (exchange := block.shared.exchange) is not None:
            exchange[...] = d_products.astype(exchange.dtype)
            step.job.store_query_gradient(
                matmul(Factor(exchange).T, resident[0]), outputs.columns, step.column, 0, store
            )
    return sums, (d_rows, d_values)
