"""What all passes share: a loader warpgroup that walks the tile plan and feeds the computing warpgroups.

An item is one row tile. Its resident tensors are loaded once; for each of its heads the loader posts
a job, and then streams one column tile of two tensors for each step.

    pass             resident    streamed
    forward          Q           K, V
    dK and dV        K, V        Q, dO
    dQ on its own    Q, dO       K, V
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn import plan
from pallas_attn.backends.hopper import memory
from pallas_attn.backends.hopper.feed import Feed, Kind
from pallas_attn.backends.hopper.memory import ROWS, Ref, Ring
from pallas_attn.backends.hopper.schedule import Schedule, divide
from pallas_attn.problem import Problem, pad_axes
from pallas_attn.relative import Strip
from pallas_attn.visibility import Band

MAX_STAGES = 4
JOB_DEPTH = 2


class Header(NamedTuple):
    """The start of a job's message. The scalar operands follow."""

    count: Any  # Of steps; negative once there is no more work.
    partial: Any  # So many steps come first and are masked.
    row: Any
    head: Any
    tile: Any


class Depths(NamedTuple):
    resident: int
    first: int
    second: int
    biases: int


class Shared(NamedTuple):
    """The pipeline's shared memory."""

    notes: Ref  # The mailbox for claims, then the column tile in each slot of `first`, then the jobs' messages.
    jobs: Ring
    resident: Ring
    first: Ring  # The first streamed tensor, with the vectors of its step.
    second: Ring
    biases: Ring | None
    landed: Ref  # For copies that the loader cleans before it passes them on.


class Tensor(NamedTuple):
    array: Any  # [*B, tokens, heads, size]
    swizzle: int
    clean: bool = False  # Whether to zero what lies past the key lengths: it may be NaN, and 0 * NaN is NaN.


class Global(NamedTuple):
    """The pipeline's inputs in global memory."""

    resident: tuple[Ref, ...]
    streamed: tuple[Ref, ...]
    operands: list[Ref]
    records: Ref
    order: Ref | None


@dataclasses.dataclass(frozen=True)
class Pipeline:
    problem: Problem
    grid: plan.Grid
    feed: Feed
    strip: Strip | None
    resident: tuple[Tensor, ...]
    streamed: tuple[Tensor, Tensor]
    depths: Depths
    schedule: Schedule
    heads_per_item: int = 1
    peeled: bool = False  # The first step runs the masked code whatever its tile.
    key_splits: int = 1  # So many items share each row tile.
    folded_tokens: int = 0  # If heads are folded into the rows: the rows of each head.

    def first_row(self, tile: Array) -> Array:
        return divide(tile, self.key_splits)[0] * self.grid.rows

    @property
    def has_partial_tiles(self) -> bool:
        band = Band.of(self.problem.operands, self.problem.settings, False, self.grid.ends)
        limits = band.before, band.after, band.row_limit, band.column_limit
        return any(limit is not None for limit in limits) or any(s.partial_only for s in self.feed.sources)

    @property
    def warpgroups(self) -> int:
        return self.grid.rows // ROWS

    @property
    def message_size(self) -> int:
        return len(Header._fields) + len(self.feed.of(Kind.SCALAR))

    def message(self, job: Array) -> Array:
        return 1 + MAX_STAGES + (job & (JOB_DEPTH - 1)) * self.message_size

    def shared(self) -> Shared:
        feed, depths = self.feed, self.depths

        def tiles(tensor: Tensor, depth: int, tokens: int) -> Any:
            return memory.tiles((depth, tokens, tensor.array.shape[-1]), tensor.array.dtype, tensor.swizzle)

        def ring(depth: int, writes: int, *kinds: Kind, **slots: Any) -> Ring:
            slots |= {kind.name: feed.buffers(kind, depth) for kind in kinds}
            return Ring.allocate(slots, depth, writes=writes + len(feed.of(*kinds)), readers=self.warpgroups)

        first, second = (tiles(x, depth, self.grid.columns) for x, depth in zip(self.streamed, depths[1:3], strict=True))
        resident = tuple(tiles(x, depths.resident, self.grid.rows) for x in self.resident)
        return Shared(
            notes=plgpu.SMEM((1 + MAX_STAGES + JOB_DEPTH * self.message_size,), jnp.int32),
            jobs=ring(JOB_DEPTH, 1, Kind.ROWS),
            resident=ring(depths.resident, len(resident), tensors=resident),
            first=ring(depths.first, 1, Kind.COLUMNS, Kind.BITS, tensor=first),
            second=ring(depths.second, 1, tensor=second),
            biases=ring(depths.biases, 0, Kind.TILE, Kind.STRIP) if feed.of(Kind.TILE, Kind.STRIP) else None,
            landed=plgpu.Barrier() if self.cleans else None,
        )

    @property
    def cleans(self) -> bool:
        return self.problem.operands.key_lengths is not None and any(x.clean for x in (*self.resident, *self.streamed))

    @property
    def registers(self) -> tuple[int, int]:
        """For the loader and for each computing warpgroup, out of 512 (504 if there are three in all)."""
        if self.warpgroups == 2 and not self.cleans:
            return 24, 240
        return {1: (56, 248), 2: (40, 232), 3: (32, 160)}[self.warpgroups]

    def inputs(self, kinds: plan.Kinds) -> Global:
        records = plan.records(kinds)
        records = records.reshape(-1, *records.shape[-2:])
        operands = self.problem.operands
        order = None
        uneven = operands.query_segments is not None or self.feed.of(Kind.BITS)
        if uneven and self.schedule.tiles >= 8 and self.schedule.units > self.schedule.blocks and "nosort" not in self.problem.settings.tuning.forward.x:
            order = jnp.argsort(-records[..., plan.COUNT], dtype=jnp.int32)
        resident, streamed = (tuple(flat(x.array) for x in tensors) for tensors in (self.resident, self.streamed))
        return Global(resident, streamed, self.feed.arrays(), records, order)


def flat(x: Array) -> Array:
    """A tensor as TMA needs it: one batch axis, and tokens in whole groups of 8."""
    return pad_axes(x.reshape(math.prod(x.shape[:-3]), *x.shape[-3:]), {1: 8})


def flat_like(x: Any, dtype: Any = None) -> jax.ShapeDtypeStruct:
    shape = jax.eval_shape(flat, jax.ShapeDtypeStruct(x.shape, x.dtype)).shape
    return jax.ShapeDtypeStruct(shape, dtype or x.dtype)


def first_that_fits[T](candidates: Any, size: Callable[[T], int]) -> T | None:
    return next((candidate for candidate in candidates if size(candidate) <= memory.CAPACITY), None)
