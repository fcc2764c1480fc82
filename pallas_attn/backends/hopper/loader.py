"""The loader warpgroup's side of the pipeline."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn import plan
from pallas_attn.backends.hopper import memory
from pallas_attn.backends.hopper.feed import Kind, Source, slab
from pallas_attn.backends.hopper.memory import Ref, span
from pallas_attn.backends.hopper.pipeline import Global, Header, Pipeline, Shared, Tensor
from pallas_attn.backends.hopper.schedule import Item, divide
from pallas_attn.problem import Index, Shape


class Counts(NamedTuple):
    items: Any
    steps: Any


@dataclasses.dataclass(frozen=True)
class Loader:
    pipeline: Pipeline
    plan_outer: Shape  # The plan's [*b, h].
    inputs: Global
    shared: Shared

    def run(self, counter: Ref) -> None:
        done = self.pipeline.schedule.run(counter, self.shared.notes, self._item, Counts(jnp.int32(0), jnp.int32(0)))
        self._post(done.items * self.pipeline.heads_per_item, Header(jnp.int32(-1), *[jnp.int32(0)] * 4))

    def _item(self, item: Item, counts: Counts) -> Counts:
        p = self.pipeline
        first_head = item.head * p.heads_per_item
        if self.inputs.order is not None:
            tile = self.inputs.order[slab(self.plan_outer, p.problem.batch, item.row, first_head), item.rank]
        else:  # Under causality the last queries and the first keys have the most to do.
            tile = item.rank if p.grid.transposed else p.schedule.tiles - 1 - item.rank

        def job(n: Index, steps: Array) -> Array:
            head = first_head + n
            record = self.inputs.records.at[slab(self.plan_outer, p.problem.batch, item.row, head), tile]
            walk = plan.Walk.of(lambda i: record[i], record.shape[0])
            header = Header(walk.count, walk.partial, item.row, head, tile)
            self._post(counts.items * p.heads_per_item + n, header)
            lax.cond(n == 0, lambda: self._residents(counts.items, header), lambda: None)

            def step(i: Array, cursor: Any) -> Any:
                column_tile, cursor = walk.advance(i, cursor)
                self._step(steps + i, header, column_tile, i < jnp.maximum(walk.partial, int(p.peeled)))
                return cursor

            lax.fori_loop(jnp.int32(0), walk.count, step, walk.start())
            return steps + walk.count

        return Counts(counts.items + 1, lax.fori_loop(jnp.int32(0), jnp.int32(p.heads_per_item), job, counts.steps))

    def _post(self, n: Array, header: Header) -> None:
        slots, filled = self.shared.jobs.acquire(n)
        words = [*header, *(self._scalar(source, header) for source in self.pipeline.feed.of(Kind.SCALAR))]
        for i, word in enumerate(words):
            self.shared.notes[self.pipeline.message(n) + i] = word
        # Copies must not outlive the block, so the closing message has none.
        self._operands((Kind.ROWS,), slots, filled, header, 0, header.count >= 0, only_if=header.count >= 0)
        plgpu.barrier_arrive(filled)

    def _residents(self, n: Array, header: Header) -> None:
        slots, filled = self.shared.resident.acquire(n)
        for tensor, source, target in zip(self.pipeline.resident, self.inputs.resident, slots["tensors"], strict=True):
            self._tensor(tensor, source, target, filled, header, self.pipeline.first_row(header.tile))

    def _step(self, n: Array, header: Header, column_tile: Array, is_partial: Array) -> None:
        p, shared, column = self.pipeline, self.shared, column_tile * self.pipeline.grid.columns
        slots, filled = shared.first.acquire(n)
        shared.notes[1 + shared.first.slot(n)] = column
        self._operands((Kind.COLUMNS, Kind.BITS), slots, filled, header, column, is_partial)
        self._tensor(p.streamed[0], self.inputs.streamed[0], slots["tensor"], filled, header, column)

        def biases() -> None:
            if shared.biases is not None:
                self._operands((Kind.TILE, Kind.STRIP), *shared.biases.acquire(n), header, column, is_partial)

        # In the order in which they are needed: the forward pass uses its values a step late.
        if p.peeled:
            biases()
        slots, filled = shared.second.acquire(n)
        self._tensor(p.streamed[1], self.inputs.streamed[1], slots["tensor"], filled, header, column)
        if not p.peeled:
            biases()

    def _array(self, source: Source) -> Ref:
        return self.inputs.operands[self.pipeline.feed.sources.index(source)]

    def _slab(self, source: Source, header: Header) -> Index:
        return slab(source.outer, self.pipeline.problem.batch, header.row, header.head)

    def _scalar(self, source: Source, header: Header) -> Array:
        return self._array(source)[self._slab(source, header)]

    def _operands(
        self, kinds: tuple[Kind, ...], slots: Any, filled: Ref, header: Header, column: Index, is_partial: Array,
        only_if: Array | None = None,
    ) -> None:
        p, sources = self.pipeline, self.pipeline.feed.of(*kinds)
        row = p.first_row(header.tile)

        def in_strip() -> Array:
            assert p.strip
            offset = p.feed.tree.operands.offset
            shift = 0 if offset is None else self._scalar(offset, header) * (-1 if p.grid.transposed else 1)
            return p.strip.start(row, column, shift)

        if sources:
            plgpu.commit_smem()  # Orders the warpgroups' reads of these buffers before TMA's writes.
        for source in sources:
            window = self._array(source).at[self._slab(source, header), *p.feed.window(source, row, column, in_strip)]
            needed = is_partial if source.partial_only else only_if
            plgpu.copy_gmem_to_smem(window, p.feed.buffer(source, slots), filled, predicate=needed)

    def _tensor(self, tensor: Tensor, source: Ref, target: Ref, filled: Ref, header: Header, start: Array) -> None:
        problem, tokens = self.pipeline.problem, target.shape[0]
        head = divide(header.head, problem.heads // source.shape[2])[0]
        window = source.at[header.row, span(start, tokens), head]
        if not (tensor.clean and self.pipeline.cleans):
            return plgpu.copy_gmem_to_smem(window, target, filled)
        length = self._scalar(self.pipeline.feed.tree.operands.key_lengths, header)

        def copy_and_clean() -> None:
            plgpu.copy_gmem_to_smem(window, target, self.shared.landed)
            plgpu.barrier_wait(self.shared.landed)
            memory.zero_from(target, length - start, tensor.swizzle)
            plgpu.commit_smem()
            plgpu.barrier_arrive(filled)

        straddles = (start < length) & (length < jnp.minimum(start + tokens, problem.keys))
        return lax.cond(straddles, copy_and_clean, lambda: plgpu.copy_gmem_to_smem(window, target, filled))
