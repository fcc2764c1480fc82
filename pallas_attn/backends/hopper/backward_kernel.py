"""The backward kernel.

With keys as rows, the transposed weights and score gradients feed dV and dK straight from registers,
and one pass of five matmuls gives everything:

    Sᵀ = K·Qᵀ    dPᵀ = V·dOᵀ    dV += Pᵀ·dO    dK += dSᵀ·Q    dQ += dS·K

dQ crosses blocks, so it is added in float32 by TMA. A pass can also leave gradients out, and with
queries as rows the same code gives dQ without any such sums.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn import dropout, scores
from pallas_attn.backends.hopper import memory
from pallas_attn.backends.hopper.feed import slab
from pallas_attn.backends.hopper.memory import PER_ROW, ROWS, Ref, Ring, span
from pallas_attn.backends.hopper.pipeline import Header
from pallas_attn.backends.hopper.schedule import divide
from pallas_attn.backends.hopper.worker import Job, Step, Worker, each_step
from pallas_attn.visibility import Frame


class Sums(NamedTuple):
    """Sums of dS over the queries, one for each head and key. A pass has those that are not `None`."""

    plain: Any = None  # For a bias that all queries share.
    by_distance: Any = None  # For the slopes.
    before: Any = None  # For the ends of a relative bias.
    after: Any = None


class Outputs(NamedTuple):
    """A pass computes those that are not `None`."""

    rows: Any = None  # dK, or dQ if the rows are queries.
    values: Any = None
    columns: Any = None  # dQ, when the rows are keys.
    biases: tuple[Any, ...] = ()  # [*b, h, S, T]
    strip: Any = None  # [*b, h, copies, rows, width]
    sums: Sums = Sums()


class Scratch(NamedTuple):
    outbox: Ref | None  # For dK and dV. Without it they leave through the resident tensors' buffers.
    wide_outbox: Ref | None  # For float32.
    exchange: Ring | None  # dSᵀ of both warpgroups, for dQ.


@dataclasses.dataclass(frozen=True)
class Kernel:
    outer: Outputs  # The shapes `[*b, h]` of the bias gradients.

    def compute(self, worker: Worker, outputs: Outputs, scratch: Scratch) -> None:
        if scratch.exchange is not None:
            scratch.exchange.open()

        def run_item(item: Array, steps: Array) -> Array:
            accumulators = [None if x is None else plgpu.ACC((ROWS, x.shape[-1]), jnp.float32) for x in outputs[:2]]
            header = worker.header(item * worker.pipeline.heads_per_item)
            worker.shared.resident.wait(item)
            return pl.run_scoped(
                lambda *refs: _RowTile(worker, self.outer, outputs, scratch, item, *refs).run(header, steps), *accumulators
            )

        worker.serve(run_item, jnp.int32(0))


@dataclasses.dataclass(frozen=True)
class _RowTile:
    worker: Worker
    outer: Outputs
    outputs: Outputs
    scratch: Scratch
    item: Array
    d_rows: Ref | None
    d_values: Ref | None

    def run(self, header: Header, steps: Array) -> Array:
        worker, p = self.worker, self.worker.pipeline

        def run_job(n: Array, carry: tuple[Array, Any]) -> tuple[Array, Any]:
            pl.when(n > 0)(lambda: worker.shared.jobs.wait(self.item * p.heads_per_item + n))
            job = worker.take(self.item * p.heads_per_item + n)
            zeros = plgpu.layout_cast(jnp.zeros(ROWS, jnp.float32), PER_ROW)
            sums = Sums(*(None if ref is None else zeros for ref in self.outputs.sums))
            sums = each_step(p, job.header, 0, lambda i, s, partial: self._step(job, carry[0] + i, s, partial), sums)
            for ref, vector in zip(self.outputs.sums, sums, strict=True):
                if ref is not None:
                    ref[job.header.row, job.header.head, worker.rows_of(job.header)] = vector
            scale = scores.scale_of(worker.scalars(job), p.problem.settings)
            return carry[0] + job.header.count, scale + jnp.float32(0)

        steps, scale = lax.fori_loop(jnp.int32(0), jnp.int32(p.heads_per_item), run_job, (steps, jnp.float32(0)))
        self._store(header, scale)
        return steps

    def _store(self, header: Header, scale: Array) -> None:
        worker, p, scratch = self.worker, self.worker.pipeline, self.scratch
        factors = scale, dropout.gain(p.problem.settings.dropout_rate)
        results = [x for x in zip(self.outputs[:2], (self.d_rows, self.d_values), factors, strict=True) if x[0] is not None]
        is_wide = results[0][0].dtype == jnp.float32
        outbox = scratch.wide_outbox if is_wide else scratch.outbox
        if outbox is not None:
            worker.shared.resident.release(self.item)
        for target, accumulator, factor in results:
            through = [worker.residents(self.item)[0]] if outbox is None else memory.panels_of(outbox, worker.index)
            index = header.row, worker.rows_of(header), divide(header.head, p.problem.heads // target.shape[2])[0]
            # Float32 results are scaled by the caller. dK and dV are then sums over parts of a group.
            value = accumulator[...] if is_wide else accumulator[...] * factor
            memory.send(value, through, target, index, add=is_wide and p.grid.transposed)
        if outbox is None:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            worker.shared.resident.release(self.item)

    def _step(self, job: Job, n: Array, sums: Sums, partial: bool) -> Sums:
        worker, shared = self.worker.anchored(n), self.worker.shared
        step, settings = Step(worker, job, n, partial), worker.pipeline.problem.settings
        first, second = shared.first.at(n)["tensor"], shared.second.at(n)["tensor"]
        residents, upstream = worker.residents(self.item), worker.pipeline.feed.tree.upstream
        shared.first.wait(n)
        shared.second.wait(n)
        column = step.column

        X = settings.tuning.backward.x
        early = "early" in X and self.d_values is not None

        def differentiate(products: Ref, d_weights: Ref | None) -> tuple[Array, Array | None, Sums]:
            plgpu.wgmma(products, residents[0], first.transpose((1, 0)))
            if d_weights is not None:
                plgpu.wgmma(d_weights, residents[1], second.transpose((1, 0)))
            x, tile, frame = step.score(plgpu.wgmma_accumulator_load(products, wait_n=int(d_weights is not None)))
            weights = scores.weights(x, step.read(upstream._replace(delta=None)), worker.units(job))
            if d_weights is not None and not early and "nopin" not in X:
                weights = memory.pin(weights, shared.jobs, n)
            kept = dropout.drop(weights, tile, settings.dropout_rate).astype(first.dtype)
            if early:
                plgpu.wgmma(self.d_values, kept, second)
            if d_weights is None:
                return kept, None, sums
            d_products = plgpu.wgmma_accumulator_load(d_weights, wait_n=int(early))
            if self.d_values is None:
                shared.second.release(n)
            delta = step.read(upstream.delta)
            d_scores = scores.score_gradient(weights, d_products, delta, tile, settings)
            new_sums = self._bias_gradients(step, frame, column, d_scores, sums)
            if self.outputs.biases or self.outputs.strip is not None or any(x is not None for x in sums):
                d_products = scores.through_cap(d_scores, x)
            else:  # The cap's factor joins the weights early, which frees the registers of the tanh.
                d_products = scores.score_gradient(scores.through_cap(weights, x), d_products, delta, tile, settings)
            return kept, d_products.astype(first.dtype), new_sums

        tile = plgpu.ACC((ROWS, first.shape[0]), jnp.float32)
        weights, d_products, sums = pl.run_scoped(differentiate, tile, None if self.d_rows is None else tile)
        if self.d_values is not None and not early:
            plgpu.wgmma(self.d_values, weights, second)
        if self.outputs.columns is not None:
            self._keys_and_queries(step, column, d_products, first)
        else:
            if self.d_rows is not None:
                plgpu.wgmma(self.d_rows, d_products, first)
            plgpu.wgmma_wait(0)
            shared.first.release(n)
            if self.d_values is not None:
                shared.second.release(n)
        return sums

    def _keys_and_queries(self, step: Step, column: Array, d_products: Array, query: Ref) -> None:
        """dK from registers, and this warpgroup's half of dQ from the dSᵀ of both."""
        worker, n, exchange = step.worker, step.n, self.scratch.exchange
        assert exchange is not None
        late = "late" in worker.pipeline.problem.settings.tuning.backward.x
        d_scores, filled = exchange.acquire(n)
        d_scores[span(worker.index * ROWS, ROWS)] = d_products
        plgpu.commit_smem()
        plgpu.barrier_arrive(filled)
        key, (queries, size) = worker.shared.resident.at(self.item)["tensors"][0], query.shape
        if queries == ROWS:
            size, start = size // 2, worker.index * (size // 2)
            key = key.at[:, span(start, size)]
        else:
            d_scores, column, start = d_scores.at[:, span(worker.index * ROWS, ROWS)], column + worker.index * ROWS, 0
        index = step.job.header.row, span(column, ROWS), step.job.header.head

        def multiply(d_query: Ref) -> Array:
            plgpu.wgmma(d_query, d_scores.transpose((1, 0)), key)
            if late:
                plgpu.wgmma_wait(1)
                worker.shared.first.release(n)
                worker.shared.second.release(n)
                return plgpu.wgmma_accumulator_load(d_query, wait_n=0)
            plgpu.wgmma(self.d_rows, d_products, query)
            return plgpu.wgmma_accumulator_load(d_query, wait_n=1)

        if late:
            plgpu.wgmma(self.d_rows, d_products, query)
        exchange.wait(n)
        d_query = pl.run_scoped(multiply, plgpu.ACC((ROWS, size), jnp.float32))
        exchange.release(n)
        if not late:
            worker.shared.second.release(n)
        target = self.outputs.columns
        if target.dtype == jnp.float32:
            memory.send(d_query, memory.panels_of(self.scratch.wide_outbox, worker.index), target, index, start, add=True)
        else:  # There is one tile of keys, so nothing to add up.
            scale = scores.scale_of(worker.scalars(step.job), worker.pipeline.problem.settings)
            memory.send(d_query * scale, memory.panels_of(self.scratch.outbox, worker.index), target, index, start)
        if not late:
            plgpu.wgmma_wait(0)
            worker.shared.first.release(n)

    def _bias_gradients(self, step: Step, frame: Frame, column: Array, d_scores: Array, sums: Sums) -> Sums:
        worker, p, header = step.worker, step.worker.pipeline, step.job.header

        def add(target: Ref, outer: tuple[int, ...], index: tuple[Any, ...], column: Array) -> None:
            if p.problem.settings.reproducible:
                plgpu.wait_smem_to_gmem(0)  # Earlier sums into the same place finish first.
            where = slab(outer, p.problem.batch, header.row, header.head), *index
            memory.send(d_scores, memory.panels_of(self.scratch.wide_outbox, worker.index), target, where, column, add=True)

        for target, outer in zip(self.outputs.biases, self.outer.biases, strict=True):
            add(target, outer, (worker.rows_of(header),), column)
        if self.outputs.strip is not None and step.partial:
            assert p.strip
            copy = header.tile if self.outputs.strip.shape[1] > 1 else 0
            start = p.strip.start(p.first_row(header.tile), column, frame.band.shift)
            add(self.outputs.strip, self.outer.strip, (copy, span(worker.index * ROWS, ROWS)), start)

        if sums.plain is not None:
            sums = sums._replace(plain=sums.plain + d_scores.sum(1))
        if sums.by_distance is not None:
            sums = sums._replace(by_distance=sums.by_distance + (d_scores * frame.distance(jnp.float32)).sum(1))
        if sums.before is not None and not step.partial:
            total, is_before = d_scores.sum(1), step.lies_before()
            sums = sums._replace(
                before=sums.before + jnp.where(is_before, total, 0), after=sums.after + jnp.where(is_before, 0, total)
            )
        return sums
