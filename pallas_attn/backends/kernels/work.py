"""One launch, as any architecture sees it.

An item is one row tile, whose resident tensors are loaded once. It has a job for each of its heads,
and each step of a job streams one column tile of two tensors past them.

    pass             resident    streamed
    forward          Q           K, V
    dK and dV        K, V        Q, dO
    dQ on its own    Q, dO       K, V
"""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn import plan
from pallas_attn.backends.kernels.feed import Feed, Kind, Source, slab
from pallas_attn.backends.kernels.schedule import Item, Schedule
from pallas_attn.backends.kernels.tiles import Ref, divide
from pallas_attn.problem import Index, Problem, Shape, Wanted, pad_axes, round_up, zeros_after
from pallas_attn.relative import Strip
from pallas_attn.target import Target
from pallas_attn.visibility import Band


class Header(NamedTuple):
    """What identifies a job."""

    count: Any  # type: ignore[assignment]  # Of steps.
    partial: Any  # So many steps come first and are masked.
    row: Any
    head: Any
    tile: Any


@dataclasses.dataclass(frozen=True)
class Output:
    shape: Shape
    dtype: Any
    zeroed: bool = False  # The kernel adds into it, or leaves parts unwritten.
    outer: Shape = ()  # For the gradient of an operand: the axes `[*b, h]` that its first axis stands for.


@dataclasses.dataclass(frozen=True)
class Work:
    name: str
    problem: Problem
    grid: plan.Grid
    feed: Feed
    strip: Strip | None
    resident: tuple[Array, ...]
    streamed: tuple[Array, Array]
    schedule: Schedule
    outputs: Any  # A tree of `Output`s.
    heads_per_item: int = 1
    key_splits: int = 1  # So many items share each row tile.
    folded_tokens: int = 0  # If heads are folded into the rows: the rows of each head.

    def first_row(self, tile: Array) -> Array:
        return divide(tile, self.key_splits)[0] * self.grid.rows

    def head_of(self, tensor: Any, head: Array) -> Array:
        """The head of a tensor that a query head uses."""
        return divide(head, self.problem.heads // tensor.shape[-2])[0]

    @property
    def has_partial_tiles(self) -> bool:
        return has_partial_tiles(self.problem, self.feed)

    def each_step[C](self, header: Header, first: int, body: Callable[[Array, C, bool], C], carry: C) -> C:
        """Runs `body(i, carry, partial)` from step `first`: masked code for the partial tiles, then plain code."""
        whole = jnp.int32(first)
        if self.has_partial_tiles:
            carry = lax.fori_loop(whole, header.partial, lambda i, c: body(i, c, True), carry)
            whole = jnp.maximum(header.partial, whole)
        return lax.fori_loop(whole, header.count, lambda i, c: body(i, c, False), carry)


def has_partial_tiles(problem: Problem, feed: Feed) -> bool:
    band = Band.of(problem.operands, problem.settings, False, feed.grid.ends)
    limits = band.before, band.after, band.row_limit, band.column_limit
    return any(limit is not None for limit in limits) or any(source.partial_only for source in feed.sources)


@dataclasses.dataclass(frozen=True)
class Global:
    """A kernel's inputs in global memory."""

    work: Work
    plan_outer: Shape
    resident: tuple[Ref, ...]
    streamed: tuple[Ref, ...]
    operands: list[Ref]
    records: Ref
    order: Ref | None

    def job(self, item: Item, n: Index) -> tuple[Header, plan.Walk]:
        work, first_head = self.work, item.head * self.work.heads_per_item
        if self.order is not None:
            tile = self.order[slab(self.plan_outer, work.problem.batch, item.row, first_head), item.rank]
        else:  # Under causality the last queries and the first keys have the most to do.
            tile = item.rank if work.grid.transposed else work.schedule.tiles - 1 - item.rank
        record = self.records.at[slab(self.plan_outer, work.problem.batch, item.row, first_head + n), tile]
        walk = plan.Walk.of(lambda i: record[i], record.shape[0])
        return Header(walk.count, walk.partial, item.row, first_head + n, tile), walk

    def _slab(self, source: Source, header: Header) -> tuple[Ref, Index]:
        array = self.operands[self.work.feed.sources.index(source)]
        return array, slab(source.outer, self.work.problem.batch, header.row, header.head)

    def scalar(self, source: Source, header: Header) -> Array:
        array, index = self._slab(source, header)
        return array[index]

    def window(self, source: Source, header: Header, column: Index) -> Ref:
        """The part of an operand that a tile needs."""
        work, (array, index), row = self.work, self._slab(source, header), self.work.first_row(header.tile)
        if work.strip and source.kind is Kind.STRIP:
            offset = work.feed.tree.operands.offset
            shift = 0 if offset is None else self.scalar(offset, header) * (-1 if work.grid.transposed else 1)
            return array.at[index, *work.feed.window(source, 0, work.strip.start(row, column, shift))]
        return array.at[index, *work.feed.window(source, row, column)]


@dataclasses.dataclass(frozen=True)
class Kernel:
    """An architecture's code for some work."""

    body: Callable[[Global, Any, Any], None]  # Takes the inputs, the outputs and the scratch.
    scratch: Any
    blocks: int
    warpgroups: int = 1
    auto_barriers: bool = True
    extra_outputs: Any = None  # For the kernel's own use; `body` gets `(outputs, extra_outputs)`.


class Architecture(Protocol):
    CLIPS: bool  # Whether copies stop at an array's edge. If not, arrays are padded to whole tiles.

    def unsupported(self, problem: Problem, target: Target) -> str | None: ...

    def forward_tiles(self, problem: Problem) -> list[tuple[int, int]]:
        """Rows and columns, from the fastest to the smallest."""

    def backward_tiles(self, problem: Problem, wanted: Wanted, tensors: tuple[str, ...]) -> list[tuple[int, int]]: ...

    def forward_kernel(self, work: Work, target: Target) -> Kernel | None:
        """`None` if the tiles do not fit."""

    def backward_kernel(self, work: Work, target: Target) -> Kernel | None: ...


def first_that_fits(works: Iterable[Work], build: Callable[[Work], Kernel | None]) -> tuple[Work, Kernel] | None:
    return next(((work, kernel) for work in works if (kernel := build(work))), None)


def required[T](found: T | None) -> T:
    if found is None:
        raise ValueError(
            "The tiles that `tuning` asks for are not possible for this call, or do not fit in shared memory."
        )
    return found


def flat_shape(shape: Shape, multiple: int) -> Shape:
    """A tensor as kernels take it: one batch axis, and a multiple of so many tokens."""
    return math.prod(shape[:-3]), round_up(shape[-3], multiple), *shape[-2:]


def launch(work: Work, kernel: Kernel, kinds: plan.Kinds) -> Any:
    leaves, tree = jax.tree.flatten((work.outputs, kernel.extra_outputs))
    arrays = _inputs(work, kinds)
    zeroed = {i: jax.new_ref(zeros_after(arrays[:2], x.shape, x.dtype)) for i, x in enumerate(leaves) if x.zeroed}
    fresh = {i: jax.ShapeDtypeStruct(x.shape, x.dtype) for i, x in enumerate(leaves) if not x.zeroed}

    def body(inputs: Any, fresh: dict[int, Ref], scratch: Any) -> None:
        outputs = jax.tree.unflatten(tree, [(fresh | zeroed)[i] for i in range(len(leaves))])
        kernel.body(Global(work, kinds.touched.shape[:-2], *inputs), outputs, scratch)

    (results,) = plgpu.kernel(
        body,
        out_type=(fresh,),
        scratch_types=(kernel.scratch,),
        grid=(kernel.blocks,),
        grid_names=("block",),
        num_threads=kernel.warpgroups,
        thread_name="warpgroup",
        kernel_name=work.name,
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            reduction_scratch_bytes=0,
            unsafe_no_auto_barriers=not kernel.auto_barriers,
            lowering_semantics=plgpu.LoweringSemantics.Lane,
        ),
    )(arrays)
    results |= {i: jax.freeze(ref) for i, ref in zeroed.items()}
    return jax.tree.unflatten(tree, [results[i] for i in range(len(leaves))])[0]


def _inputs(work: Work, kinds: plan.Kinds) -> tuple[Any, ...]:
    records, schedule, order = plan.records(kinds), work.schedule, None
    records = records.reshape(-1, *records.shape[-2:])
    is_uneven = work.problem.operands.query_segments is not None or work.feed.of(Kind.BITS)
    if is_uneven and schedule.tiles >= 8 and schedule.units > schedule.cores:
        order = jnp.argsort(-records[..., plan.COUNT], dtype=jnp.int32)

    def flat(x: Array, multiple: int) -> Array:
        x = pad_axes(x.reshape(flat_shape(x.shape, 1)), {1: multiple})
        return x if work.feed.clips else x.reshape(*x.shape[:2], -1)  # cp.async tiles only the last two axes.

    resident, streamed = (
        tuple(flat(x, multiple) for x in tensors)
        for tensors, multiple in zip((work.resident, work.streamed), work.feed.multiples, strict=True)
    )
    return resident, streamed, work.feed.arrays(), records, order
