"""The shared memory through which a loader warpgroup feeds the computing warpgroups."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.backends.hopper.memory import Ring
from pallas_attn.backends.kernels.feed import Kind, Source
from pallas_attn.backends.kernels.tiles import ROWS, Ref, in_shared_memory, swizzle_for
from pallas_attn.backends.kernels.work import Header, Work
from pallas_attn.problem import round_up

JOB_DEPTH = 2


class Depths(NamedTuple):
    resident: int
    first: int
    second: int
    biases: int


class Shared(NamedTuple):
    notes: Ref  # The mailbox for claims, then the first column of each slot of `first`, then the jobs' messages.
    jobs: Ring
    resident: Ring
    first: Ring  # The first streamed tensor, with the vectors of its step.
    second: Ring
    biases: Ring | None
    landed: Ref  # For copies that the loader cleans before it passes them on.


@dataclasses.dataclass(frozen=True)
class Pipeline:
    work: Work
    depths: Depths
    key_swizzle: int  # Of Q and K: wgmma wants one swizzle for both of its factors.

    @property
    def warpgroups(self) -> int:
        """Those that compute."""
        return self.work.grid.rows // ROWS

    @property
    def is_forward(self) -> bool:
        return not self.work.grid.transposed and len(self.work.resident) == 1

    @property
    def swizzles(self) -> tuple[int, int]:
        """Of the first and the second tensor, both among the resident and among the streamed ones."""
        value = self.work.problem.value
        return self.key_swizzle, swizzle_for(value.shape[-1], value.dtype)

    @property
    def cleans(self) -> bool:
        """What lies past the key lengths must be zeroed: it may be NaN, and 0 * NaN is NaN."""
        return self.work.problem.operands.key_lengths is not None

    @property
    def registers(self) -> tuple[int, int]:
        """For the loader and for each computing warpgroup."""
        if self.warpgroups == 3:
            return 32, 160
        return (40, 232) if self.cleans else (24, 240)

    def message(self, job: Any) -> Any:
        """Where a job's header starts among the notes. Its scalar operands follow."""
        return round_up(1 + self.depths.first, 4) + (job & (JOB_DEPTH - 1)) * self._message_size

    @property
    def _message_size(self) -> int:
        """The compiler reads four words at a time, and must not stray into the message that is being written."""
        return round_up(len(Header._fields) + len(self.work.feed.of(Kind.SCALAR)), 4)

    def shared(self) -> Shared:
        work, feed, depths = self.work, self.work.feed, self.depths

        def tiles(tensors: tuple[Array, ...], depths: tuple[int, ...], tokens: int) -> tuple[Any, ...]:
            each = zip(tensors, depths, self.swizzles, strict=False)
            return tuple(in_shared_memory((depth, tokens, x.shape[-1]), x.dtype, swizzle) for x, depth, swizzle in each)

        def ring(depth: int, writes: int, *kinds: Kind, **slots: Any) -> Ring:
            slots |= {kind.name: self._buffers(kind, depth) for kind in kinds}
            return Ring.allocate(slots, depth, writes=writes + len(feed.of(*kinds)), readers=self.warpgroups)

        first, second = tiles(work.streamed, depths[1:3], work.grid.columns)
        resident = tiles(work.resident, (depths.resident,) * 2, work.grid.rows)
        return Shared(
            notes=plgpu.SMEM((self.message(JOB_DEPTH - 1) + self._message_size,), jnp.int32),
            jobs=ring(JOB_DEPTH, 1, Kind.ROWS),
            resident=ring(depths.resident, len(resident), tensors=resident),
            first=ring(depths.first, 1, Kind.COLUMNS, Kind.BITS, tensor=first),
            second=ring(depths.second, 1, tensor=second),
            biases=ring(depths.biases, 0, Kind.TILE, Kind.STRIP) if feed.of(Kind.TILE, Kind.STRIP) else None,
            landed=plgpu.Barrier() if self.cleans else None,
        )

    def _buffers(self, kind: Kind, depth: int) -> Any:
        feed, rows, columns = self.work.feed, self.work.grid.rows, self.work.grid.columns
        if kind in (Kind.TILE, Kind.STRIP):
            tile = (columns, rows) if kind is Kind.TILE and feed.grid.transposed else (rows, columns)
            return tuple(in_shared_memory((depth, *tile), source.dtype) for source in feed.of(kind))
        shape = {Kind.ROWS: (rows,), Kind.COLUMNS: (columns,), Kind.BITS: (columns // 32, rows)}[kind]
        return plgpu.SMEM((depth, len(feed.of(kind)), *shape), jnp.int32) if feed.of(kind) else None

    def buffer(self, source: Source, slots: dict[str, Any]) -> Ref:
        buffers, position = slots[source.kind.name], self.work.feed.of(source.kind).index(source)
        return buffers[position] if isinstance(buffers, tuple) else buffers.at[position]
