"""A block's warpgroups: beside the producer, one issues all matmuls, and the others work on their results."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.backends.blackwell.tensor_memory import handoffs
from pallas_attn.backends.mosaic.architecture import Buffers, Kernel
from pallas_attn.backends.mosaic.refs import Ref, barriers
from pallas_attn.backends.mosaic.spec import TileInfo
from pallas_attn.backends.tma.consumer import Consumer
from pallas_attn.backends.tma.pipeline import Pipeline, SharedMemory
from pallas_attn.backends.tma.producer import Producer
from pallas_attn.backends.tma.stages import Stages

ISSUER_REGISTERS = 32


@dataclasses.dataclass(frozen=True)
class Worker(Consumer):
    """A warpgroup, or the issuer's warp. Its index counts those that share its role."""

    releases: tuple[str, ...]

    @property
    def released(self) -> Sequence[Stages | None]:
        return [getattr(self.shared, name) for name in ("head_tiles", *self.releases)]

    @property
    def row_offset(self) -> Array:
        return self.index * (self.spec.grid.rows - self.height)  # With one row tile, all have the same rows.

    def take_steps(self, n: Array) -> Array:
        """`take`, for the issuer, which needs nothing else of a head tile."""
        steps = self.shared.metadata[self.pipeline.info_word(n) + TileInfo._fields.index("steps")]
        self.shared.head_tiles.release(n)
        return steps


def release_after_matmuls(stages: Stages, n: Array) -> None:
    plgpu.tcgen05_commit_arrive(stages.empty.at[stages.stage(n)])


class Role[Outputs, Scratch](NamedTuple):
    run: Callable[[Worker, Outputs, Scratch], None]
    releases: tuple[str, ...]  # Fields of `SharedMemory`, besides `head_tiles`.
    warpgroups: int = 1
    registers: int = 0  # For each thread. The scorers leave it out, and get all that remain.


def kernel_for[Outputs, Scratch](
    pipeline: Pipeline,
    scratch: Scratch,
    *,
    scorers: Role[Outputs, Scratch],
    issuer: Role[Outputs, Scratch],
    others: Sequence[Role[Outputs, Scratch]] = (),
) -> Kernel:
    roles, schedule = (scorers, *others, issuer), pipeline.spec.schedule
    warpgroups = 1 + sum(role.warpgroups for role in roles)
    at_launch, producer_registers = 512 // warpgroups // 8 * 8, pipeline.registers.producer
    spare = at_launch * warpgroups - producer_registers - sum(role.registers for role in roles)

    def set_registers(n: int) -> None:
        plgpu.set_max_registers(n, action="increase" if n > at_launch else "decrease")

    def body(buffers: Buffers[Outputs, tuple[SharedMemory, Scratch, Ref]]) -> None:
        index, (shared, scratch, finished) = lax.axis_index("warpgroup"), buffers.scratch

        def play(role: Role[Outputs, Scratch], index: Array) -> None:
            role.run(Worker(pipeline, shared, index, role.releases), buffers.outputs, scratch)

        def issue() -> None:
            play(issuer, index * 0)
            plgpu.tcgen05_commit_arrive(finished)  # No arrival may outlive the block's shared memory.
            plgpu.barrier_wait(finished)

        def start(role: Role[Outputs, Scratch], first: int) -> None:
            set_registers(role.registers or min(spare // role.warpgroups // 8 * 8, 256))
            if role is issuer:
                plgpu.warp_map(lambda warp: pl.when(warp == 1)(issue))  # Warp 0 shares a scheduler with the loads.
            else:
                play(role, index - first)

        def produce() -> None:
            set_registers(producer_registers)
            Producer(pipeline, buffers.inputs, shared).run(buffers.counter)

        firsts = list(itertools.accumulate((role.warpgroups for role in roles[:-1]), initial=1))
        branches = [functools.partial(start, role, first) for role, first in zip(roles, firsts, strict=True)]
        lax.switch(sum((index >= first).astype(index.dtype) for first in firsts), [produce, *branches])

    def with_readers[T](stages: Stages[T], name: str) -> Stages[T]:
        readers = sum(role.warpgroups for role in roles if name in ("head_tiles", *role.releases))
        kind = handoffs if name in issuer.releases else barriers
        return stages._replace(empty=kind(stages.full.num_barriers[0], arrivals=readers))  # type: ignore[attr-defined]

    allocated = pipeline.allocate()._asdict()
    shared = SharedMemory._make(with_readers(x, name) if isinstance(x, Stages) else x for name, x in allocated.items())
    return Kernel(
        body=body,
        scratch=(shared, scratch, handoffs()),
        blocks=min(schedule.work_ids, schedule.cores),
        warpgroups=warpgroups,
        auto_barriers=False,
    )
