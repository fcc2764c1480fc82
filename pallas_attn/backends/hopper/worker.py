"""A computing warpgroup's side of the pipeline, and the kernel that joins it to the loader."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.backends.hopper.loader import Loader
from pallas_attn.backends.hopper.pipeline import Pipeline, Shared
from pallas_attn.backends.kernels.feed import Kind, Source
from pallas_attn.backends.kernels.step import Job, Scored, Step
from pallas_attn.backends.kernels.tiles import ROWS, Ref, span
from pallas_attn.backends.kernels.work import Global, Header, Kernel, Output


@dataclasses.dataclass(frozen=True)
class Worker:
    pipeline: Pipeline
    shared: Shared
    index: Array

    def serve(self, body: Callable[[Array, Array], Array]) -> None:
        """Calls `body(item, steps so far)` until there is no more. It returns the new count of steps.

        The item's first job has arrived by then, and `body` must `take` each of its jobs.
        """
        shared = self.shared
        for ring in (shared.jobs, shared.resident, shared.first, shared.second, shared.biases):
            if ring is not None:
                ring.open()

        def peek(item: Array) -> Array:
            n = item * self.pipeline.work.heads_per_item
            shared.jobs.wait(n)
            return shared.notes[self.pipeline.message(n)]

        def run_item(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            _, item, steps = state
            steps = body(item, steps)
            return peek(item + 1), item + 1, steps

        lax.while_loop(lambda state: state[0] >= 0, run_item, (peek(jnp.int32(0)), jnp.int32(0), jnp.int32(0)))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def take(self, n: Array) -> Job:
        """Reads a job that has arrived into registers."""
        p, feed, shared, fields = self.pipeline, self.pipeline.work.feed, self.shared, len(Header._fields)
        words = [shared.notes[p.message(n) + i] for i in range(fields + len(feed.of(Kind.SCALAR)))]
        held = {
            source: feed.decode(source, word) for source, word in zip(feed.of(Kind.SCALAR), words[fields:], strict=True)
        }
        for source in feed.of(Kind.ROWS):
            held[source] = feed.read(source, p.buffer(source, shared.jobs.at(n)), self.index * ROWS, ROWS)
        shared.jobs.release(n)
        return Job(p.work, Header(*words[:fields]), held, self.index * ROWS, ROWS)

    def residents(self, item: Array) -> tuple[Ref, ...]:
        """This warpgroup's rows of the resident tensors."""
        return tuple(x.at[span(self.index * ROWS, ROWS)] for x in self.shared.resident.at(item)["tensors"])

    def anchored(self, step: Array) -> "Worker":
        """Makes addresses seem to depend on the step. Hoisted out of a loop, they would take registers and spill."""
        index = lax.optimization_barrier((self.index, step))[0]
        return dataclasses.replace(self, index=index & 3)  # The mask gives the compiler back its range.

    def step(self, job: Job, n: Array, partial: bool) -> Step:
        """A step whose first tensor has arrived."""
        shared = self.shared

        def buffer(source: Source) -> Ref:
            ring = shared.biases if shared.biases and source.kind in (Kind.TILE, Kind.STRIP) else shared.first
            return self.pipeline.buffer(source, ring.at(n))

        job = dataclasses.replace(job, within=self.index * ROWS)
        return Step(job, shared.notes[1 + shared.first.slot(n)], partial, buffer)

    def score(self, step: Step, n: Array, products: Array) -> Scored:
        if self.shared.biases is None:
            return step.score(products)
        self.shared.biases.wait(n)
        scored = step.score(products)
        self.shared.biases.release(n)
        return scored


def kernel_for(pipeline: Pipeline, compute: Callable[[Worker, Any, Any], None], scratch: Any) -> Kernel:
    """Runs `compute(worker, outputs, scratch)` beside the loader."""
    schedule = pipeline.work.schedule

    def body(inputs: Global, outputs: Any, scratch: Any) -> None:
        index, (loader_registers, worker_registers) = lax.axis_index("warpgroup"), pipeline.registers

        def load() -> None:
            if pipeline.warpgroups > 1:
                plgpu.set_max_registers(loader_registers, action="decrease")
            Loader(pipeline, inputs, scratch[0]).run(outputs[1])

        def work() -> None:
            if pipeline.warpgroups > 1:
                plgpu.set_max_registers(worker_registers, action="increase")
            compute(Worker(pipeline, scratch[0], index), outputs[0], scratch[1])

        lax.cond(index < pipeline.warpgroups, work, load)  # Pallas lowers the second branch twice.

    return Kernel(
        body,
        (pipeline.shared(), scratch),
        blocks=min(schedule.units, schedule.cores),
        warpgroups=pipeline.warpgroups + 1,
        auto_barriers=False,
        extra_outputs=Output((1,), jnp.int32, zeroed=True) if schedule.units > schedule.cores else None,
    )
