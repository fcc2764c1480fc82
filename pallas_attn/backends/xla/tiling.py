"""Cuts a problem into tiles of bounded size, and walks those that are not hidden."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_attn.algorithm import block_sparsity
from pallas_attn.algorithm.block_sparsity import TileGrid
from pallas_attn.backends.xla.place import Place, Span
from pallas_attn.core.arrays import Shape
from pallas_attn.core.problem import Problem
from pallas_attn.core.target import Target
from pallas_attn.core.tuning import Tiles


class Limits(NamedTuple):
    side: int  # Of a square tile of scores.
    most_keys: int  # In a tile with few queries.
    elements: int  # The most scores, queries, keys and values that one step works on.
    enough: int  # A step with so many takes no more rows of the batch.


# A CPU wants a step in its cache, and copies whole tokens much faster than a few heads of each.
CPU = Limits(side=512, most_keys=256, elements=2**21, enough=2**19)
# An accelerator wants a step to take much longer than its launches.
ACCELERATOR = Limits(side=1024, most_keys=8192, elements=2**25, enough=2**25)
FEWEST_KEYS = 128


def _even_size(length: int, most: int) -> int:
    return -(-length // -(-length // max(most, 1)))


def _chunk_size(length: int, most: int) -> int:
    """What the last chunk overlaps is computed twice, which counts when there are few."""
    size = _even_size(length, most)
    while -length % size * 16 > length:
        size = _even_size(length, size - 1)
    return size


def _grid(problem: Problem, tiles: Tiles, limits: Limits) -> TileGrid:
    is_sparse = problem.settings.left is not None or problem.operands.where(lambda _, declared: declared.hides).leaves()
    columns = side = limits.side // 2 if is_sparse else limits.side  # Smaller tiles follow a mask more closely.
    rows = _even_size(problem.queries, tiles.rows or min(side, limits.elements // (problem.group * side)))
    if rows * problem.group < FEWEST_KEYS:  # Decoding: all rows of the batch go at once, as far as any is filled.
        for_each_key = math.prod(problem.batch) * problem.key.shape[-2] * (rows * problem.group + _widths(problem))
        columns = min(max(limits.elements // for_each_key, FEWEST_KEYS), limits.most_keys)
    columns = _even_size(problem.keys, tiles.columns or columns)
    return TileGrid(queries=problem.queries, keys=problem.keys, rows=rows, columns=columns)


def _widths(problem: Problem) -> int:
    return problem.key.shape[-1] + problem.value.shape[-1]


def _chunk(problem: Problem, grid: TileGrid, limits: Limits, one_by_one: Shape) -> Shape:
    """Batch axes go one row at a time where `one_by_one` is above 1."""
    rows = grid.rows * problem.group
    for_each_head = rows * grid.columns + (rows + grid.columns) * _widths(problem)
    chunk = [_chunk_size(problem.key.shape[-2], limits.elements // for_each_head)]
    for length, apart in zip(problem.batch[::-1], one_by_one[::-1], strict=True):
        chunk.insert(0, 1 if apart > 1 else _chunk_size(length, limits.enough // (for_each_head * math.prod(chunk))))
    return tuple(chunk)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tiling:
    problem: Problem
    grid: TileGrid
    chunk: Shape  # How much of each batch axis, and how many key heads, one step takes.
    nonempty: Array | None  # [*b, h, row tiles, column tiles], unless no tile is to be skipped.
    rows_walk_apart: bool  # Each row of a chunk visits its own tiles. If not, all visit those that any needs.

    @staticmethod
    def of(problem: Problem, target: Target, *, is_backward: bool) -> "Tiling":
        operands, tuning = problem.operands, problem.settings.tuning
        limits = CPU if target.platform == "cpu" else ACCELERATOR
        grid = _grid(problem, tuning.backward if is_backward else tuning.forward, limits)
        # A lone tile of keys needs no plan, except in a ring, whose steps have offsets and may be wholly hidden.
        has_plan = grid.shape[1] > 1 or operands.offset is not None
        nonempty = block_sparsity.classify(problem, grid).nonempty if has_plan else None

        one_by_one = [(1,) * len(problem.batch)]
        if nonempty is not None and grid.shape[1] > 1 and target.platform == "cpu":  # There a step costs no launch.
            one_by_one.append(nonempty.shape[:-3])
        if is_backward and operands.table is not None and operands.offset is not None:
            one_by_one.append(operands.offset.shape[:-3])  # Each row adds to its own part of the table's gradient.
        chunk = _chunk(problem, grid, limits, jnp.broadcast_shapes(*one_by_one))
        return Tiling(problem=problem, grid=grid, chunk=chunk, nonempty=nonempty, rows_walk_apart=not is_backward)

    def each_row_of_tiles[C](self, body: Callable[[Place, C], C], carry: C) -> C:
        """Goes backwards, so that where places overlap, the owner writes last."""
        problem = self.problem
        lengths, sizes = (*problem.batch, problem.key.shape[-2], problem.queries), (*self.chunk, self.grid.rows)
        counts = (-(-np.array(lengths) // sizes)).astype(np.int32)
        steps = int(counts.prod())
        strides = steps // counts.cumprod(dtype=np.int32)

        def step(n: Array, carry: C) -> C:
            # Not `unravel_index`: a CPU's fused loops would repeat its checks for each element.
            indices = map(lax.rem, (lax.div(steps - 1 - n, stride) for stride in strides), counts)
            *batch, key_heads, queries = map(Span.numbered, indices, sizes, lengths)
            keys = Span(0, self.grid.columns)
            place = Place(batch=tuple(batch), key_heads=key_heads, group=problem.group, queries=queries, keys=keys)
            return body(place, carry)

        return step(jnp.int32(0), carry) if steps == 1 else lax.fori_loop(jnp.int32(0), jnp.int32(steps), step, carry)

    def each_tile[C](self, place: Place, body: Callable[[Place, C], C], carry: C) -> C:
        if self.nonempty is None:
            return body(place, carry)
        columns, row_tile = self.grid.columns, -(-place.queries.start // self.grid.rows)
        to_visit = place.take(self.nonempty, place.heads, Span(row_tile, 1), None).any((-3, -2))
        if not self.rows_walk_apart:
            to_visit = to_visit.any(range(to_visit.ndim - 1), keepdims=True)

        def step(_: Array, state: tuple[Array, C]) -> tuple[Array, C]:
            to_visit, carry = state
            tile = lax.argmax(to_visit, to_visit.ndim - 1, jnp.int32)[..., None]
            keys = Span.numbered(tile.reshape(()) if tile.size == 1 else tile, columns, self.grid.keys)
            if tile.size > 1:  # A row that has finished waits on a tile of which it owns nothing.
                overlap = 0 if keys.overlap is None else keys.overlap
                keys = keys._replace(overlap=jnp.where(to_visit.any(-1, keepdims=True), overlap, columns))
            carry = body(dataclasses.replace(place, keys=keys), carry)
            return to_visit & (jnp.arange(to_visit.shape[-1]) != tile), carry

        return lax.fori_loop(jnp.int32(0), to_visit.sum(-1, dtype=jnp.int32).max(), step, (to_visit, carry))[1]
