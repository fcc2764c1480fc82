"""The producer warpgroup: it claims work, follows the block mask and keeps the pipelines full.

One block stays on each multiprocessor and claims work ids from a counter, so the loads of the next
work tile overlap the end of the last, and uneven ones balance themselves.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.algorithm.block_sparsity import Cursor
from pallas_attn.backends.mosaic import compat
from pallas_attn.backends.mosaic.aux_inputs import AuxKind
from pallas_attn.backends.mosaic.caches import Source
from pallas_attn.backends.mosaic.inputs import Inputs
from pallas_attn.backends.mosaic.outputs import Output
from pallas_attn.backends.mosaic.refs import Ref, divide
from pallas_attn.backends.mosaic.schedule import WorkTile
from pallas_attn.backends.mosaic.spec import Pass, Spec, TileInfo
from pallas_attn.backends.tma.copier import Copier
from pallas_attn.backends.tma.pipeline import RAW_DEPTH, AuxBuffers, Pipeline, Raw, SharedMemory
from pallas_attn.core.arrays import Index


class Counts(NamedTuple):
    """What has gone through the pipelines so far."""

    work_tiles: Array
    steps: Array


@dataclasses.dataclass(frozen=True)
class Producer:
    pipeline: Pipeline
    inputs: Inputs
    shared: SharedMemory

    @property
    def spec(self) -> Spec:
        return self.pipeline.spec

    def run(self, counter: Output | None) -> None:
        """Without a counter, each block has one work id."""
        schedule, zero = self.spec.schedule, jnp.int32(0)

        def run_work_id(state: tuple[Array, Counts]) -> tuple[Array, Counts]:
            work_id, counts = state
            load = self._bias_work_tile if self.spec.computes is Pass.D_BIAS else self._work_tile
            counts = schedule.each_work_tile(work_id, load, counts)
            if counter is None:
                return jnp.int32(schedule.work_ids), counts
            compat.claim(counter.ref, self.shared.metadata)
            return self.shared.metadata[0] + schedule.cores, counts

        start = lax.axis_index("block"), Counts(work_tiles=zero, steps=zero)
        _, counts = lax.while_loop(lambda state: state[0] < schedule.work_ids, run_work_id, start)
        no_more = TileInfo(steps=jnp.int32(-1), masked_steps=zero, batch=zero, head=zero, row_tile=zero)
        self._announce(self.pipeline.first_head_tile(*counts), no_more)

    def _work_tile(self, work: WorkTile, counts: Counts) -> Counts:
        heads = self.spec.heads_per_tile

        def head_tile(n: Array, steps: Array) -> Array:
            info, column_tiles = self.inputs.head_tile(work, n)
            self._each_member(counts.work_tiles * heads + n, info, self._announce)
            pl.when(n == 0)(lambda: self._each_member(counts.work_tiles, info, self._residents))
            # The forward kernel runs its masked code on the first tile, whatever that is.
            masked_steps = jnp.maximum(info.masked_steps, int(self.spec.computes is Pass.FORWARD))

            copier, columns = self._copier(info), self.spec.grid.columns

            def upcoming(i: Array, cursor: Cursor) -> tuple[Array, Cursor]:
                """The first column of a step, or -1 if there is none."""
                tile, cursor = lax.cond(
                    i < info.steps, lambda: column_tiles.advance(i, cursor), lambda: (jnp.int32(-1), cursor)
                )
                return tile * columns, cursor

            def step(i: Array, cursors: tuple[Cursor, Cursor | None]) -> tuple[Cursor, Cursor | None]:
                (tile, cursor), ahead = column_tiles.advance(i, cursors[0]), cursors[1]
                refill, ahead = (None, None) if ahead is None else upcoming(i + RAW_DEPTH, ahead)
                load = functools.partial(self._step, column=tile * columns, is_masked=i < masked_steps, refill=refill)
                self._each_member(steps + i, info, load)
                return cursor, ahead

            def prefetch(i: Array, cursor: Cursor) -> Cursor:
                column, cursor = upcoming(i, cursor)
                for source, raw in zip(self.inputs.streamed, self.shared.raw, strict=True):
                    if raw is not None:
                        copier.start_raw(source, raw, steps + i, column)
                return cursor

            # An 8-bit cache is copied a few steps before it is converted.
            zero, first = jnp.int32(0), column_tiles.start()
            ahead = lax.fori_loop(zero, jnp.int32(RAW_DEPTH), prefetch, first) if self.pipeline.converts else None
            lax.fori_loop(zero, info.steps, step, (first, ahead))
            return steps + info.steps

        work_tiles = counts.work_tiles + 1
        return Counts(work_tiles, steps=lax.fori_loop(jnp.int32(0), jnp.int32(heads), head_tile, counts.steps))

    def _bias_work_tile(self, work: WorkTile, counts: Counts) -> Counts:
        info, sharers = self.inputs.head_tile(work, 0)
        first = self.pipeline.first_head_tile(*counts)
        self._announce(first, self.inputs.sharer(info, 0))

        def step(i: Array, cursor: Cursor) -> Cursor:
            n, cursor = sharers.advance(i, cursor)
            sharer = self.inputs.sharer(info, n)
            self._announce(first + 1 + i, sharer)
            self._residents(counts.steps + i, sharer)
            self._step(counts.steps + i, sharer, self.spec.only_column(info), i < info.masked_steps)
            return cursor

        lax.fori_loop(jnp.int32(0), info.steps, step, sharers.start())
        return Counts(work_tiles=counts.work_tiles + 1, steps=counts.steps + info.steps)

    def _each_member(self, n: Array, info: TileInfo, load: Callable[[Array, TileInfo], None]) -> None:
        """A bundle's members take a stage each, one after another."""
        if (members := self.spec.members) == 1:
            return load(n, info)
        each = pl.loop(jnp.int32(0), jnp.int32(members))
        return each(lambda member: load(n * members + member, self.inputs.member(info, member)))

    def _announce(self, n: Array, info: TileInfo) -> None:
        """Negative steps say that there is no more work. Copies must not outlive the block, so that brings none."""
        scalars = [self.inputs.scalar(aux, info) for aux in self.spec.aux.of(AuxKind.SCALAR)]
        stage, full = self.shared.head_tiles.acquire(n)
        for i, word in enumerate((*info, *scalars)):
            self.shared.metadata[self.pipeline.info_word(n) + i] = word
        self._aux(stage, full, info, 0, is_masked=info.steps >= 0, only_if=info.steps >= 0)
        plgpu.barrier_arrive(full)

    def _residents(self, n: Array, info: TileInfo) -> None:
        stage, full = self.shared.resident.acquire(n)
        start, clean = self.spec.first_row(info), self.spec.computes.keys_are_rows
        for source, tile, swizzle in zip(self.inputs.resident, stage, self.pipeline.swizzles, strict=True):
            if source is not None:
                self._copier(info).copy(source, tile, full, start, swizzle=swizzle, clean=clean)

    def _copier(self, info: TileInfo) -> Copier:
        return Copier(self.inputs, info, self.shared.landed)

    def _step(self, n: Array, info: TileInfo, column: Array, is_masked: Array, refill: Array | None = None) -> None:
        """`refill` is the column whose 8-bit tiles take the place of this step's."""
        shared, sources, swizzles = self.shared, self.inputs.streamed, self.pipeline.swizzles
        computes, copier = self.spec.computes, self._copier(info)

        def fill(source: Source, raw: Raw | None, tile: Ref, full: Ref, swizzle: int, clean: bool) -> None:
            if raw is None or refill is None:
                copier.copy(source, tile, full, column, swizzle=swizzle, clean=clean)
            else:
                copier.convert(raw, n, tile, full, column, swizzle=swizzle, clean=clean)
                copier.start_raw(source, raw, n + RAW_DEPTH, refill)

        def k_or_q() -> None:
            stage, full = shared.k_or_q.acquire(n)
            shared.metadata[self.pipeline.column_word(shared.k_or_q.stage(n))] = column
            self._aux(stage.vectors, full, info, column, is_masked=is_masked)
            clean = computes in (Pass.DQ, Pass.D_BIAS)  # Going forward, the mask replaces whatever an unused key gives.
            fill(sources.k_or_q, shared.raw.k_or_q, stage.tensor, full, swizzles.k_or_q, clean)

        def v_or_do() -> None:
            stage, full = shared.v_or_do.acquire(n)
            fill(sources.v_or_do, shared.raw.v_or_do, stage, full, swizzles.v_or_do, not computes.keys_are_rows)

        def biases() -> None:
            if (stages := shared.biases) is not None:
                step, member = divide(n, self.spec.members) if self.spec.members > 1 else (n, 0)
                pl.when(member == 0)(lambda: self._aux(*stages.acquire(step), info, column, is_masked=is_masked))

        in_order_of_use = (k_or_q, biases, v_or_do) if computes is Pass.FORWARD else (k_or_q, v_or_do, biases)
        for load in in_order_of_use:
            load()

    def _aux(
        self,
        stage: AuxBuffers,
        full: Ref,
        info: TileInfo,
        column: Index,
        *,
        is_masked: Array,
        only_if: Array | None = None,
    ) -> None:
        if specs := [aux for aux in self.spec.aux.specs if aux.kind.name in stage]:
            plgpu.commit_smem()  # Orders the consumers' reads of these buffers before TMA's writes.
        for aux in specs:
            window, buffer = self.inputs.window(aux, info, column), self.pipeline.buffer(aux, stage)
            copy = functools.partial(plgpu.copy_gmem_to_smem, window, buffer, full)
            if (needed := is_masked if aux.masked_only else only_if) is None:
                copy()
            else:  # Whether a copy with a false `predicate` arrives on its barrier differs between JAX versions.
                lax.cond(needed, copy, lambda: plgpu.barrier_arrive(full))
