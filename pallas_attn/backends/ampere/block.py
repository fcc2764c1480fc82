"""One warpgroup that loads for itself: the next tile is copied while this one is computed."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn import plan
from pallas_attn.backends.ampere.matmul import Factor
from pallas_attn.backends.kernels.feed import Kind
from pallas_attn.backends.kernels.schedule import Item
from pallas_attn.backends.kernels.step import Job, Step
from pallas_attn.backends.kernels.tiles import Ref, in_shared_memory, span, swizzle_for, zero_from
from pallas_attn.backends.kernels.work import Global, Header, Work
from pallas_attn.problem import Index

RESIDENT, STREAMED = range(2)  # The two groups of tensors.


class Shared(NamedTuple):
    resident: tuple[Ref, ...]
    streamed: tuple[Ref, ...]
    exchange: Ref | None  # dSᵀ, on its way to being transposed for dQ.
    barriers: tuple[Ref, Ref] | None  # From Hopper on, Pallas copies by TMA: one for each group of tensors.

    @staticmethod
    def allocate(work: Work, stages: int, exchanges: bool, has_tma: bool) -> "Shared":
        rows, columns, dtype = work.grid.rows, work.grid.columns, work.problem.query.dtype
        return Shared(
            tuple(in_shared_memory((rows, x.shape[-1]), dtype) for x in work.resident),
            tuple(in_shared_memory((stages, columns, x.shape[-1]), dtype) for x in work.streamed),
            in_shared_memory((rows, columns), dtype) if exchanges else None,
            (plgpu.Barrier(num_arrivals=len(work.resident)), plgpu.Barrier(num_arrivals=2)) if has_tma else None,
        )


class Factors(NamedTuple):
    resident: tuple[Factor, ...]
    streamed: tuple[Factor, ...]


@dataclasses.dataclass(frozen=True)
class Block:
    inputs: Global
    shared: Shared
    item: Item

    @property
    def work(self) -> Work:
        return self.inputs.work

    def _copy(self, group: int, targets: Sequence[Ref], header: Header, start: Index) -> None:
        barrier = None if self.shared.barriers is None else self.shared.barriers[group]
        if barrier is not None:
            plgpu.commit_smem()  # Orders earlier reads before TMA's writes.
        sources, tensors = (
            (self.inputs.resident, self.inputs.streamed)[group],
            (self.work.resident, self.work.streamed)[group],
        )
        for source, tensor, target in zip(sources, tensors, targets, strict=True):
            tokens, size = target.shape
            window = source.at[
                header.row, span(start, tokens), span(self.work.head_of(tensor, header.head) * size, size)
            ]
            plgpu.copy_gmem_to_smem(window, target, barrier, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)

    def _wait(self, group: int) -> None:
        if self.shared.barriers is None:
            plgpu.wait_gmem_to_smem(0)
        else:
            plgpu.barrier_wait(self.shared.barriers[group])

    def _slot(self, step: Index) -> list[Ref]:
        return [x.at[step & (x.shape[0] - 1)] for x in self.shared.streamed]

    def _fetch(self, header: Header, walk: plan.Walk, step: Array, position: Any) -> Any:
        """Starts the copies of a step, if there is one. A position is a tile's first column and the walk's cursor."""

        def fetch() -> Any:
            tile, cursor = walk.advance(step, position[1])
            self._copy(STREAMED, self._slot(step), header, tile * self.work.grid.columns)
            return tile * self.work.grid.columns, cursor

        return lax.cond(step < walk.count, fetch, lambda: position)

    def start[C](self, n: Index, body: Callable[[Step, Factors, C], C]) -> tuple[Job, Callable[..., Any], Any]:
        """Starts a job. Returns it, its loop body `(i, (carry, position), partial)`, and the first position."""
        work, feed, (header, walk) = self.work, self.work.feed, self.inputs.job(self.item, n)
        first_row = work.first_row(header.tile)
        pl.when(n == 0)(lambda: self._copy(RESIDENT, self.shared.resident, header, first_row))
        position = self._fetch(header, walk, jnp.int32(0), (jnp.int32(0), walk.start()))
        held = {source: feed.decode(source, self.inputs.scalar(source, header)) for source in feed.of(Kind.SCALAR)}
        for source in feed.of(Kind.ROWS):
            held[source] = feed.read(source, self.inputs.window(source, header, 0), 0, work.grid.rows)
        job = Job(work, header, held, 0, work.grid.rows)
        pl.when(n == 0)(lambda: self._wait(RESIDENT))
        if work.grid.transposed:
            pl.when(n == 0)(lambda: self._clean(job, self.shared.resident, first_row))
        prefetches = self.shared.streamed[0].shape[0] > 1

        def run_step(i: Array, state: tuple[C, Any], partial: bool) -> tuple[C, Any]:
            carry, position = state
            step = Step(job, position[0], partial, lambda source: self.inputs.window(source, header, step.column))
            self._wait(STREAMED)
            if prefetches:
                position = self._fetch(header, walk, i + 1, position)
            if partial and not work.grid.transposed:
                self._clean(job, self._slot(i), step.column)
            factors = (tuple(map(Factor, refs)) for refs in (self.shared.resident, self._slot(i)))
            carry = body(step, Factors(*factors), carry)
            return carry, position if prefetches else self._fetch(header, walk, i + 1, position)

        return job, run_step, position

    def _clean(self, job: Job, tiles: Sequence[Ref], first_key: Array) -> None:
        """Zeroes what lies past the key lengths: it may be NaN, and 0 * NaN is NaN."""
        if (length := job.scalars.key_lengths) is not None:

            @pl.when((first_key < length) & (length < first_key + tiles[0].shape[0]))
            def _() -> None:
                for tile in tiles:
                    zero_from(tile, length - first_key, swizzle_for(tile.shape[1], tile.dtype))


def store(tile: Array, target: Ref, index: tuple[Any, ...], column: Index, add: bool) -> None:
    window = target.at[*index, span(column, tile.shape[1], 16)]
    tile = tile.astype(target.dtype)
    if jax.__version_info__ >= (0, 12):  # A store that fills only part of each memory sector must say so.
        (plgpu.atomic_add if add else plgpu.store)(window, tile, optimized=False)
    elif add:
        plgpu.atomic_add(window, tile)
    else:
        window[...] = tile
