"""The loader warpgroup: it claims items, walks their tile plans and keeps the rings filled.

One block stays on each multiprocessor and claims its items from a counter, so the loads of the next
item overlap the end of the last, and uneven items balance themselves.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, memref

from pallas_attn.backends.hopper.pipeline import Pipeline, Shared
from pallas_attn.backends.kernels.feed import Kind
from pallas_attn.backends.kernels.schedule import Item
from pallas_attn.backends.kernels.tiles import Ref, span, zero_from
from pallas_attn.backends.kernels.work import Global, Header
from pallas_attn.problem import Index


@plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.RefType()))
def claim(_: Any, counter: Any, mailbox: Any) -> None:
    """`mailbox[0] = counter[0]++`, atomically. Pallas's own atomics return nothing."""
    first = [mgpu.c(0, ir.IndexType.get())]
    mgpu.warpgroup_barrier()
    with mgpu.single_thread(scope=mgpu.ThreadSubset.WARPGROUP):
        one = mgpu.c(1, ir.IntegerType.get_signless(32))
        memref.store(memref.atomic_rmw(arith.AtomicRMWKind.addi, one, counter, first), mailbox, first)
    mgpu.warpgroup_barrier()


class Counts(NamedTuple):
    items: Any
    steps: Any


@dataclasses.dataclass(frozen=True)
class Loader:
    pipeline: Pipeline
    inputs: Global
    shared: Shared

    def run(self, counter: Ref | None) -> None:
        """Without a counter, each block has one unit of work."""
        work = self.pipeline.work

        def run_unit(state: tuple[Array, Counts]) -> tuple[Array, Counts]:
            counts = work.schedule.each_item(state[0], self._item, state[1])
            if counter is None:
                return jnp.int32(work.schedule.units), counts
            claim(counter, self.shared.notes)
            return self.shared.notes[0] + work.schedule.cores, counts

        start = lax.axis_index("block"), Counts(jnp.int32(0), jnp.int32(0))
        _, counts = lax.while_loop(lambda state: state[0] < work.schedule.units, run_unit, start)
        self._post(counts.items * work.heads_per_item, Header(jnp.int32(-1), *[jnp.int32(0)] * 4))

    def _item(self, item: Item, counts: Counts) -> Counts:
        heads = self.pipeline.work.heads_per_item

        def job(n: Array, steps: Array) -> Array:
            header, walk = self.inputs.job(item, n)
            self._post(counts.items * heads + n, header)
            pl.when(n == 0)(lambda: self._residents(counts.items, header))
            # The forward kernel runs its masked code on the first tile, whatever that is.
            masked = jnp.maximum(walk.partial, int(self.pipeline.is_forward))

            def step(i: Array, cursor: Any) -> Any:
                tile, cursor = walk.advance(i, cursor)
                self._step(steps + i, header, tile * self.pipeline.work.grid.columns, i < masked)
                return cursor

            lax.fori_loop(jnp.int32(0), walk.count, step, walk.start())
            return steps + walk.count

        return Counts(counts.items + 1, lax.fori_loop(jnp.int32(0), jnp.int32(heads), job, counts.steps))

    def _post(self, n: Array, header: Header) -> None:
        """A negative count says that there is no more work. Copies must not outlive the block, so it brings none."""
        scalars = [self.inputs.scalar(source, header) for source in self.pipeline.work.feed.of(Kind.SCALAR)]
        slots, filled = self.shared.jobs.acquire(n)
        for i, word in enumerate((*header, *scalars)):
            self.shared.notes[self.pipeline.message(n) + i] = word
        self._operands((Kind.ROWS,), slots, filled, header, 0, header.count >= 0, header.count >= 0)
        plgpu.barrier_arrive(filled)

    def _residents(self, n: Array, header: Header) -> None:
        work, (slots, filled) = self.pipeline.work, self.shared.resident.acquire(n)
        for which, (source, target) in enumerate(zip(self.inputs.resident, slots["tensors"], strict=True)):
            self._tensor(which, source, target, filled, header, work.first_row(header.tile), work.grid.transposed)

    def _step(self, n: Array, header: Header, column: Array, is_masked: Array) -> None:
        shared, is_forward, of_keys = self.shared, self.pipeline.is_forward, not self.pipeline.work.grid.transposed

        def first() -> None:
            slots, filled = shared.first.acquire(n)
            shared.notes[1 + shared.first.slot(n)] = column
            self._operands((Kind.COLUMNS, Kind.BITS), slots, filled, header, column, is_masked)
            # Going forward, the mask replaces whatever an unused key gives.
            self._tensor(
                0, self.inputs.streamed[0], slots["tensor"], filled, header, column, of_keys and not is_forward
            )

        def second() -> None:
            slots, filled = shared.second.acquire(n)
            self._tensor(1, self.inputs.streamed[1], slots["tensor"], filled, header, column, of_keys)

        def biases() -> None:
            if shared.biases is not None:
                self._operands((Kind.TILE, Kind.STRIP), *shared.biases.acquire(n), header, column, is_masked)

        for load in (first, biases, second) if is_forward else (first, second, biases):  # In the order of use.
            load()

    def _operands(
        self, kinds: tuple[Kind, ...], slots: Any, filled: Ref, header: Header, column: Index, is_masked: Array,
        only_if: Array | None = None,
    ) -> None:  # fmt: skip
        if sources := self.pipeline.work.feed.of(*kinds):
            plgpu.commit_smem()  # Orders the warpgroups' reads of these buffers before TMA's writes.
        for source in sources:
            window, buffer = self.inputs.window(source, header, column), self.pipeline.buffer(source, slots)
            copy = functools.partial(plgpu.copy_gmem_to_smem, window, buffer, filled)
            if (needed := is_masked if source.partial_only else only_if) is None:
                copy()
            else:  # Whether a copy with a false `predicate` arrives on its barrier differs between JAX versions.
                lax.cond(needed, copy, lambda: plgpu.barrier_arrive(filled))

    def _tensor(
        self, which: int, source: Ref, target: Ref, filled: Ref, header: Header, start: Array, clean: bool
    ) -> None:
        work, tokens = self.pipeline.work, target.shape[0]
        window = source.at[header.row, span(start, tokens), work.head_of(source, header.head)]
        if not (clean and self.pipeline.cleans):
            return plgpu.copy_gmem_to_smem(window, target, filled)
        length = self.inputs.scalar(work.feed.tree.operands.key_lengths, header)

        def copy_and_clean() -> None:
            plgpu.copy_gmem_to_smem(window, target, self.shared.landed)
            plgpu.barrier_wait(self.shared.landed)
            zero_from(target, length - start, self.pipeline.swizzles[which])
            plgpu.commit_smem()
            plgpu.barrier_arrive(filled)

        straddles = (start < length) & (length < jnp.minimum(start + tokens, work.problem.keys))
        return lax.cond(straddles, copy_and_clean, lambda: plgpu.copy_gmem_to_smem(window, target, filled))
