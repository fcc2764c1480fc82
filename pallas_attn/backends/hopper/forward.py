"""The forward kernel. A warpgroup multiplies the last tile's weights by their values during the softmax of the next."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.backends.hopper import memory
from pallas_attn.backends.hopper.worker import Worker
from pallas_attn.backends.kernels.step import Job
from pallas_attn.backends.kernels.tiles import ROWS, Ref, scale_rows
from pallas_attn.problem import Normaliser
from pallas_attn.softmax import Running


class Scratch(NamedTuple):
    outbox: Ref
    turns: Ref  # If the warpgroups take turns to issue their matmuls: a barrier for each.


class State(NamedTuple):
    total: Array  # The sum of weighted values, without the last tile's.
    weights: Array  # The last tile's.
    running: Running


def compute(worker: Worker, outputs: tuple[Ref, Normaliser], scratch: Scratch) -> None:
    if scratch.turns is not None:
        pl.when(worker.index == 0)(lambda: plgpu.barrier_arrive(scratch.turns.at[0]))

    def run_item(item: Array, steps: Array) -> Array:
        job = worker.take(item)
        tile = _RowTile(worker, job, item, steps, scratch.turns)
        worker.shared.resident.wait(item)
        total, running = lax.cond(job.header.count > 0, tile.attend, tile.skip)
        job.finish_softmax(
            total, running, outputs, functools.partial(memory.send, memory.panels_of(scratch.outbox, worker.index))
        )
        return steps + job.header.count

    worker.serve(run_item)


@dataclasses.dataclass(frozen=True)
class _RowTile:
    worker: Worker
    job: Job
    item: Array
    first_step: Array
    turns: Ref | None

    def skip(self) -> tuple[Array, Running]:
        self.worker.shared.resident.release(self.item)
        return self.job.start_softmax()

    def attend(self) -> tuple[Array, Running]:
        work, shared, header = self.job.work, self.worker.shared, self.job.header
        total, running = self.job.start_softmax()
        shared.first.wait(self.first_step)
        self._take_turn()
        products = pl.run_scoped(self._first_products, plgpu.ACC((ROWS, work.grid.columns)))
        running, weights, _ = self._softmax(self.first_step, products, running, work.has_partial_tiles)
        state = State(total, weights.astype(work.problem.value.dtype), running)
        self._wait_for_keys(jnp.int32(1))
        state = work.each_step(header, 1, self._step, state)
        shared.resident.release(self.item)
        last = self.first_step + header.count - 1

        def add_last(total: Ref) -> Array:
            total[...] = state.total
            plgpu.wgmma(total, state.weights, shared.second.at(last)["tensor"])
            return total[...]

        shared.second.wait(last)
        total = pl.run_scoped(add_last, plgpu.ACC((ROWS, total.shape[1])))
        shared.second.release(last)
        return total, state.running

    def _step(self, i: Array, state: State, partial: bool) -> State:
        n, values = self.first_step + i, self.worker.shared.second
        values.wait(n - 1)
        self._take_turn()

        def overlapped(products: Ref, total: Ref) -> Any:
            total[...] = state.total
            self._issue(n, products)
            plgpu.wgmma(total, state.weights, values.at(n - 1)["tensor"])
            self._pass_turn()
            results = self._softmax(n, plgpu.wgmma_accumulator_load(products, wait_n=1), state.running, partial)
            results = lax.optimization_barrier(results)
            # Without a branch here, ptxas moves the wait for the values' matmul above the softmax.
            self._wait_for_keys(i + 1)
            return *results, total[...]

        accumulators = (plgpu.ACC((ROWS, x.shape[1])) for x in (state.weights, state.total))
        running, weights, decay, total = pl.run_scoped(overlapped, *accumulators)
        values.release(n - 1)
        return State(scale_rows(total, decay), weights.astype(state.weights.dtype), running)

    def _issue(self, n: Array, products: Ref) -> None:
        (query,) = self.worker.anchored(n).residents(self.item)
        plgpu.wgmma(products, query, self.worker.shared.first.at(n)["tensor"].transpose((1, 0)))

    def _first_products(self, products: Ref) -> Array:
        self._issue(self.first_step, products)
        self._pass_turn()
        return products[...]

    def _softmax(self, n: Array, products: Array, running: Running, partial: bool) -> tuple[Running, Array, Array]:
        step = self.worker.step(self.job, n, partial)
        scored = self.worker.score(step, n, products)
        self.worker.shared.first.release(n)
        return step.absorb(running, scored)

    def _wait_for_keys(self, i: Array) -> None:
        pl.when(i < self.job.header.count)(lambda: self.worker.shared.first.wait(self.first_step + i))

    def _take_turn(self) -> None:
        if self.turns is not None:
            plgpu.barrier_wait(self.turns.at[self.worker.index])

    def _pass_turn(self) -> None:
        if self.turns is not None:
            following = jnp.where(self.worker.index + 1 < self.turns.shape[0], self.worker.index + 1, 0)
            plgpu.barrier_arrive(self.turns.at[following])
