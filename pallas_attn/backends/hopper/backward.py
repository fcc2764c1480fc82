"""The backward kernel. Gradients that cross blocks are added in float32 by TMA."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.backends.hopper import memory
from pallas_attn.backends.hopper.memory import Ring
from pallas_attn.backends.hopper.worker import Worker
from pallas_attn.backends.kernels.step import BackwardOutputs, Job, Step, Sums, each_job
from pallas_attn.backends.kernels.tiles import ROWS, Ref, span
from pallas_attn.problem import Index


class Scratch(NamedTuple):
    outbox: Ref | None  # For results in 16 bits. Without it they leave through the resident tensor's buffer.
    wide_outbox: Ref | None  # For float32.
    exchange: Ring | None  # dSᵀ of both warpgroups, for dQ.


def compute(worker: Worker, outputs: BackwardOutputs, scratch: Scratch) -> None:
    if scratch.exchange is not None:
        scratch.exchange.open()

    def run_item(item: Array, steps: Array) -> Array:
        accumulators = [None if x is None else plgpu.ACC((ROWS, x.shape[-1])) for x in outputs[:2]]
        worker.shared.resident.wait(item)
        return pl.run_scoped(lambda *refs: _RowTile(worker, outputs, scratch, item, *refs).run(steps), *accumulators)

    worker.serve(run_item)


@dataclasses.dataclass(frozen=True)
class _RowTile:
    worker: Worker
    outputs: BackwardOutputs
    scratch: Scratch
    item: Array
    d_rows: Ref  # Accumulators, or `None` where the pass has no such output.
    d_values: Ref

    def run(self, steps: Array) -> Array:
        worker, work = self.worker, self.worker.pipeline.work

        def run_job(n: Array, steps: Array) -> tuple[Job, Array]:
            pl.when(n > 0)(lambda: worker.shared.jobs.wait(self.item * work.heads_per_item + n))
            job = worker.take(self.item * work.heads_per_item + n)

            def step(i: Array, sums: Sums, partial: bool) -> Sums:
                anchored = dataclasses.replace(self, worker=worker.anchored(steps + i))
                return anchored._step(job, steps + i, sums, partial)

            job.store_sums(self.outputs.sums, work.each_step(job.header, 0, step, job.start_sums()))
            return job, steps + job.header.count

        job, steps = each_job(work, worker.index * ROWS, ROWS, run_job, steps)
        if self.scratch.outbox is not None:
            worker.shared.resident.release(self.item)
        job.store_gradients(self.outputs, (self.d_rows, self.d_values), self._store)
        if self.scratch.outbox is None:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            worker.shared.resident.release(self.item)
        return steps

    def _store(self, tile: Array, target: Ref, index: tuple[Any, ...], column: Any, add: bool) -> None:
        if add and self.worker.pipeline.work.problem.settings.reproducible:
            plgpu.wait_smem_to_gmem(0)  # Earlier sums into the same place finish first.
        outbox = self.scratch.wide_outbox if target.dtype == jnp.float32 else self.scratch.outbox
        if outbox is None:
            panels = [self.worker.residents(self.item)[0]]
        else:
            panels = memory.panels_of(outbox, self.worker.index)
        memory.send(panels, tile, target, index, column, add)

    def _step(self, job: Job, n: Array, sums: Sums, partial: bool) -> Sums:
        worker, shared = self.worker, self.worker.shared
        first, second = shared.first.at(n)["tensor"], shared.second.at(n)["tensor"]
        shared.first.wait(n)
        shared.second.wait(n)
        if self.scratch.exchange is not None:
            # Early, because from JAX 0.12.2 a wait between making dS and storing it causes spills.
            self.scratch.exchange.acquire(n)
        step, residents = worker.step(job, n, partial), worker.residents(self.item)

        def differentiate(products: Ref, d_weights: Ref) -> tuple[Array | None, Sums]:
            """The exponentials run under the matmul for dP, and dS under the one for dV."""
            plgpu.wgmma(products, residents[0], first.transpose((1, 0)))
            if d_weights is not None:
                plgpu.wgmma(d_weights, residents[1], second.transpose((1, 0)))
            scored = worker.score(step, n, plgpu.wgmma_accumulator_load(products, wait_n=int(d_weights is not None)))
            weights = step.weights(scored)
            if self.d_values is not None:
                plgpu.wgmma(self.d_values, step.drop(weights, scored).astype(second.dtype), second)
            if d_weights is None:
                return None, sums
            d_weights = plgpu.wgmma_accumulator_load(d_weights, wait_n=int(self.d_values is not None))
            if self.d_values is None:
                shared.second.release(n)
            d_products, new_sums = step.differentiate(scored, weights, d_weights, sums, self.outputs, self._store)
            return d_products.astype(first.dtype), new_sums

        tile = plgpu.ACC((ROWS, first.shape[0]))
        d_products, sums = pl.run_scoped(differentiate, tile, None if self.d_rows is None else tile)
        if self.scratch.exchange is not None:
            self._keys_and_queries(step, n, d_products, self.scratch.exchange)
        elif self.d_rows is not None:
            plgpu.wgmma(self.d_rows, d_products, first)
        plgpu.wgmma_wait(0)
        shared.first.release(n)
        if self.d_values is not None and self.scratch.exchange is None:
            shared.second.release(n)
        return sums

    def _keys_and_queries(self, step: Step, n: Array, d_products: Array, exchange: Ring) -> None:
        """This warpgroup's half of dQ, from the dSᵀ of both. It is stored under the matmul for dK."""
        index, shared, first_query = self.worker.index, self.worker.shared, step.column
        d_scores = exchange.at(n)
        if exchange.slots.shape[0] == 1:  # A constant address's descriptors would be hoisted into registers and spill.
            d_scores = exchange.slots.at[lax.optimization_barrier((exchange.slot(n), n))[0]]
        d_scores[span(index * ROWS, ROWS)] = d_products
        plgpu.commit_smem()
        plgpu.barrier_arrive(exchange.filled.at[exchange.slot(n)])
        query, key = shared.first.at(n)["tensor"], shared.resident.at(self.item)["tensors"][0]
        start: Index = 0
        if query.shape[0] == ROWS:
            start = index * (key.shape[1] // 2)
            key = key.at[:, span(start, key.shape[1] // 2)]
        else:
            d_scores, first_query = d_scores.at[:, span(index * ROWS, ROWS)], first_query + index * ROWS

        def multiply(d_query: Ref) -> Array:
            plgpu.wgmma(d_query, d_scores.transpose((1, 0)), key)
            plgpu.wgmma(self.d_rows, d_products, query)
            return plgpu.wgmma_accumulator_load(d_query, wait_n=1)

        exchange.wait(n)
        d_query = pl.run_scoped(multiply, plgpu.ACC((ROWS, key.shape[1])))
        exchange.release(n)
        shared.second.release(n)
        step.job.store_query_gradient(d_query, self.outputs.columns, first_query, start, self._store)
