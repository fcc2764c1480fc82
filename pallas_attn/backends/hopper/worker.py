"""A computing warpgroup's side of the pipeline, and the launch that joins it to the loader."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn import plan, scores
from pallas_attn.backends.hopper.feed import Kind, Source, column_indices, spread_rows
from pallas_attn.backends.hopper.loader import Loader
from pallas_attn.backends.hopper.memory import PER_ROW, ROWS, Ref, span
from pallas_attn.backends.hopper.pipeline import Header, Pipeline, Shared
from pallas_attn.problem import Index, Operands
from pallas_attn.visibility import Band, Frame


class Job(NamedTuple):
    header: Header
    held: dict[Source, Array]  # The scalars and the vectors along the rows.


@dataclasses.dataclass(frozen=True)
class Worker:
    pipeline: Pipeline
    shared: Shared
    index: Array

    def serve[C](self, body: Callable[[Array, C], C], carry: C) -> None:
        """Calls `body(item number, carry)` until the loader has no more. It must `take` each of the item's jobs."""
        shared = self.shared
        for ring in (shared.jobs, shared.resident, shared.first, shared.second, shared.biases):
            if ring is not None:
                ring.open()

        def peek(item: Array) -> Array:
            n = item * self.pipeline.heads_per_item
            shared.jobs.wait(n)
            return shared.notes[self.pipeline.message(n)]

        def run_item(state: tuple[Array, Array, C]) -> tuple[Array, Array, C]:
            _, item, carry = state
            carry = body(item, carry)
            return peek(item + 1), item + 1, carry

        lax.while_loop(lambda state: state[0] >= 0, run_item, (peek(jnp.int32(0)), jnp.int32(0), carry))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def header(self, n: Array) -> Header:
        return Header(*(self.shared.notes[self.pipeline.message(n) + i] for i in range(len(Header._fields))))

    def take(self, n: Array) -> Job:
        """Reads a job that has arrived into registers."""
        feed, shared = self.pipeline.feed, self.shared
        scalars = self.pipeline.message(n) + len(Header._fields)
        held = {source: feed.decode(source, shared.notes[scalars + i]) for i, source in enumerate(feed.of(Kind.SCALAR))}
        for source in feed.of(Kind.ROWS):
            held[source] = feed.decode(source, feed.read(source, feed.buffer(source, shared.jobs.at(n)), self.index))
        job = Job(self.header(n), held)
        shared.jobs.release(n)
        return job

    def residents(self, item: Array) -> tuple[Ref, ...]:
        """This warpgroup's rows of the resident tensors."""
        return tuple(x.at[span(self.index * ROWS, ROWS)] for x in self.shared.resident.at(item)["tensors"])

    def anchored(self, step: Array) -> "Worker":
        """Makes addresses seem to depend on the step. Hoisted out of a loop, they would take registers and spill."""
        return dataclasses.replace(self, index=lax.optimization_barrier((self.index, step))[0])

    def first_row(self, header: Header) -> Array:
        return self.pipeline.first_row(header.tile) + self.index * ROWS

    def rows_of(self, header: Header) -> Any:
        return span(self.first_row(header), ROWS)

    def spread(self, vector: Array) -> Array:
        return spread_rows(vector, self.pipeline.grid.columns)

    def scalars(self, job: Job) -> Operands:
        """The operands that are one number for the whole job; `None` for the others."""
        return jax.tree.map(lambda s: job.held[s] if s.kind is Kind.SCALAR else None, self.pipeline.feed.tree.operands)

    def units(self, job: Job) -> scores.Units:
        return scores.Units.of(self.pipeline.problem, self.scalars(job))


@dataclasses.dataclass(frozen=True)
class Step:
    """One tile of scores, as one warpgroup sees it."""

    worker: Worker
    job: Job
    n: Array
    partial: bool

    @property
    def column(self) -> Array:
        return self.worker.shared.notes[1 + self.worker.shared.first.slot(self.n)]

    def read(self, sources: Any) -> Any:
        """A tile or a scalar for each of a tree of sources."""
        return jax.tree.map(self._read, sources)

    def _read(self, source: Source) -> Array | None:
        worker, feed = self.worker, self.worker.pipeline.feed
        if source.partial_only and not self.partial:
            return None
        if source in self.job.held:
            return self.job.held[source] if source.kind is Kind.SCALAR else worker.spread(self.job.held[source])
        ring = worker.shared.biases if source.kind in (Kind.TILE, Kind.STRIP) else worker.shared.first
        assert ring is not None
        return feed.read(source, feed.buffer(source, ring.at(self.n)), worker.index)

    @property
    def band(self) -> Band:
        p = self.worker.pipeline
        return Band.of(self.worker.scalars(self.job), p.problem.settings, p.grid.transposed, p.grid.ends)

    def frame(self) -> Frame:
        worker, p = self.worker, self.worker.pipeline
        rows = worker.first_row(self.job.header) + plgpu.broadcasted_iota(jnp.int32, (ROWS,), 0, layout=PER_ROW)
        if p.folded_tokens:
            rows = lax.rem(rows, jnp.int32(p.folded_tokens))
        lane, steps = column_indices(p.grid.columns)
        return Frame(self.band, rows, lane + self.column, steps, worker.spread)

    def lies_before(self) -> Array:
        """For a tile that is out of the relative bias's reach: on which side."""
        return self.column - self.worker.pipeline.first_row(self.job.header.tile) < self.band.shift

    def score(self, products: Array) -> tuple[scores.Scores, Operands, Frame]:
        p, biases = self.worker.pipeline, self.worker.shared.biases
        if biases is not None:
            biases.wait(self.n)
        tile, frame, relative = self.read(p.feed.tree.operands), self.frame(), self.read(p.feed.tree.relative)
        if relative is not None:
            relative = relative.strip if self.partial else jnp.where(self.lies_before(), relative.before, relative.after)
        x = scores.score(products, tile, relative, frame, self.worker.units(self.job), p.problem.settings, masked=self.partial)
        if biases is not None:
            biases.release(self.n)
        return x, tile, frame


def each_step[C](pipeline: Pipeline, header: Header, first: int, body: Callable[[Array, C, bool], C], carry: C) -> C:
    """Runs `body(i, carry, partial)` from step `first`: masked code for the partial tiles, then plain code."""
    whole: Index = first
    if pipeline.has_partial_tiles:
        carry = lax.fori_loop(jnp.int32(first), header.partial, lambda i, c: body(i, c, True), carry)
        whole = jnp.maximum(header.partial, first)
    return lax.fori_loop(jnp.int32(whole), header.count, lambda i, c: body(i, c, False), carry)


def launch(
    name: str, pipeline: Pipeline, kinds: plan.Kinds, compute: Callable[[Worker, Any, Any], None], outputs: Any, scratch: Any
) -> Any:
    """Runs `compute(worker, outputs, scratch)` beside the loader.

    Outputs are given as shapes, or as arrays for the kernel to update.
    """
    leaves, tree = jax.tree.flatten(outputs)
    updated = {i: jax.new_ref(x) for i, x in enumerate(leaves) if not isinstance(x, jax.ShapeDtypeStruct)}
    fresh = {i: x for i, x in enumerate(leaves) if i not in updated}
    schedule = pipeline.schedule
    counter = jax.new_ref(jnp.zeros(1, jnp.int32)) if schedule.units > schedule.blocks else None

    def body(inputs: Any, fresh: dict[int, Ref], shared: Shared, scratch: Any) -> None:
        index, refs = lax.axis_index("warpgroup"), fresh | updated
        loader_registers, worker_registers = pipeline.registers

        def load() -> None:
            if pipeline.warpgroups > 1:
                plgpu.set_max_registers(loader_registers, action="decrease")
            Loader(pipeline, kinds.touched.shape[:-2], inputs, shared).run(counter)

        def work() -> None:
            if pipeline.warpgroups > 1:
                plgpu.set_max_registers(worker_registers, action="increase")
            compute(Worker(pipeline, shared, index), tree.unflatten(refs[i] for i in range(len(leaves))), scratch)

        lax.cond(index < pipeline.warpgroups, work, load)  # Pallas lowers the second branch twice.

    (results,) = plgpu.kernel(
        body,
        out_type=(fresh,),
        scratch_types=(pipeline.shared(), scratch),
        grid=(schedule.blocks,),
        grid_names=("block",),
        num_threads=pipeline.warpgroups + 1,
        thread_name="warpgroup",
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(
            approx_math=True, reduction_scratch_bytes=0, unsafe_no_auto_barriers=True, lowering_semantics=plgpu.LoweringSemantics.Lane
        ),
    )(pipeline.inputs(kinds))
    return tree.unflatten(results[i] if i in fresh else jax.freeze(updated[i]) for i in range(len(leaves)))
