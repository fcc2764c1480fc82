"""Cuts a problem into tiles that span all heads, and walks those that are not hidden."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_attn.algorithm import block_sparsity, scores
from pallas_attn.algorithm.block_sparsity import Cursor, TileGrid, TileIterator
from pallas_attn.algorithm.masking import Band, Frame
from pallas_attn.algorithm.relative_bias import Strip
from pallas_attn.core.arrays import Index, crop, pad_axes, sum_to
from pallas_attn.core.operands import Operands
from pallas_attn.core.problem import Problem
from pallas_attn.core.target import Target
from pallas_attn.core.tuning import Tiles

CPU_TILE = 256


@dataclasses.dataclass(frozen=True)
class Place:
    """Part of the batch and one tile of it. Arrays are `[*b, heads, a, b]`, with size 1 where they are shared."""

    batch: tuple[Index | None, ...]  # `None` takes a whole axis.
    query: Index
    key: Index
    grid: TileGrid

    def _window(self, x: Array, a: tuple[Index, int] | None, b: tuple[Index, int] | None) -> tuple[list, list]:
        cuts = [*(None if i is None else (i, 1) for i in self.batch), None, a, b]
        cuts = [(0, n) if cut is None or n == 1 else cut for cut, n in zip(cuts, x.shape, strict=True)]
        return [jnp.asarray(cut[0], jnp.int32) for cut in cuts if cut], [cut[1] for cut in cuts if cut]

    def take(self, x: Array, a: tuple[Index, int] | None = None, b: tuple[Index, int] | None = None) -> Array:
        return lax.dynamic_slice(x, *self._window(x, a, b), allow_negative_indices=False)

    def add(
        self, x: Array, part: Array, a: tuple[Index, int] | None = None, b: tuple[Index, int] | None = None
    ) -> Array:
        starts, sizes = self._window(x, a, b)
        total = self.take(x, a, b) + sum_to(part, sizes).astype(x.dtype)
        return lax.dynamic_update_slice(x, total, starts, allow_negative_indices=False)

    @property
    def queries(self) -> tuple[Index, int]:
        return self.query, self.grid.rows

    @property
    def keys(self) -> tuple[Index, int]:
        return self.key, self.grid.columns

    def tile[T](self, operands: T) -> T:
        return jax.tree.map(lambda x: self.take(x, self.queries, self.keys), operands)


def even_size(length: int, most: int) -> int:
    return -(-length // -(-length // most))


class Tiled:
    """A problem with heads before tokens, padded to whole tiles, and its plan."""

    def __init__(self, problem: Problem, tiles: Tiles, target: Target) -> None:
        # A CPU wants its tiles in cache; an accelerator wants few, large steps.
        most = CPU_TILE if target.platform == "cpu" else 1024
        rows = even_size(problem.queries, tiles.rows or most)
        columns = even_size(problem.keys, tiles.columns or max(most, most * most // rows // 8))
        self.problem, self.grid = (
            problem,
            TileGrid(queries=problem.queries, keys=problem.keys, rows=rows, columns=columns),
        )
        self.query = self.arrange(problem.query, rows)
        self.key, self.value = (self.arrange(x, columns) for x in (problem.key, problem.value))
        self.operands = self.pad(problem.operands.tiled)
        self.strip = Strip.of(problem, rows=rows, columns=columns, granule=1, transposed=False)
        self.records = block_sparsity.records(block_sparsity.classify(problem, self.grid).merged(-3))
        # A lone tile needs no plan, except in a ring, whose steps have offsets and may be wholly hidden.
        self.is_one_step = math.prod(self.grid.shape) == 1 and problem.operands.offset is None
        # Rows of the batch go one by one if each has its own tiles to skip, or its own place in the strip.
        apart = [] if self.is_one_step else [self.records.shape[:-3]]
        if self.strip and problem.operands.table is not None:
            self.relative = self.strip.build(problem.operands.table, None).strip
            apart += [] if problem.operands.offset is None else [problem.operands.offset.shape[:-3]]
        self.apart = jnp.broadcast_shapes((1,) * len(problem.batch), *apart)

    def arrange(self, x: Array, size: int) -> Array:
        return pad_axes(x.swapaxes(-2, -3), {-2: size})

    def restore(self, x: Array, like: tuple[int, ...]) -> Array:
        return crop(x.swapaxes(-2, -3), like)

    def pad[T](self, operands: T) -> T:
        sizes = {-2: self.grid.rows, -1: self.grid.columns}
        return jax.tree.map(lambda x: pad_axes(x, {a: n for a, n in sizes.items() if x.shape[a] > 1}), operands)

    def each_row_of_tiles[C](self, body: Callable[[Place, C], C], carry: C) -> C:
        shape = (*self.apart, self.grid.shape[0])

        def step(n: Index, carry: C) -> C:
            *batch, tile = jnp.unravel_index(n, shape)
            chosen = tuple(i if size > 1 else None for i, size in zip(batch, self.apart, strict=True))
            return body(Place(chosen, tile.astype(jnp.int32) * self.grid.rows, 0, self.grid), carry)

        return step(0, carry) if math.prod(shape) == 1 else lax.fori_loop(0, math.prod(shape), step, carry)

    def each_tile[C](self, place: Place, body: Callable[[Place, C], C], carry: C) -> C:
        if self.is_one_step:
            return body(place, carry)
        record = place.take(self.records, (place.query // self.grid.rows, 1)).ravel()
        walk = TileIterator.of(lambda i: record[i], len(record))

        def step(n: Array, state: tuple[Cursor, C]) -> tuple[Cursor, C]:
            tile, cursor = walk.advance(n, state[0])
            return cursor, body(dataclasses.replace(place, key=tile * self.grid.columns), state[1])

        return lax.fori_loop(jnp.int32(0), walk.steps, step, (walk.start(), carry))[1]

    def keys_and_values(self, place: Place, tile: Operands[Array]) -> tuple[Array, Array]:
        key, value = place.take(self.key, place.keys), place.take(self.value, place.keys)
        if tile.key_lengths is None:
            return key, value
        in_use = (place.key + jnp.arange(self.grid.columns))[:, None] < tile.key_lengths
        return jnp.where(in_use, key, 0), jnp.where(in_use, value, 0)

    def frame(self, place: Place, tile: Operands[Array]) -> Frame:
        # Padded queries are hidden too: a formula may be NaN there, and the backward pass sums over them.
        ends = self.problem.queries if self.problem.queries % self.grid.rows else None, self.grid.ends[1]
        band = Band.of(tile, self.problem.settings, False, ends)
        rows = place.query + jnp.arange(self.grid.rows, dtype=jnp.int32)[:, None]
        return Frame(
            band=band,
            rows=rows,
            origin=place.key,
            steps=jnp.arange(self.grid.columns, dtype=jnp.int32),
            spread=lambda x: x,
        )

    def in_strip(self, place: Place, frame: Frame) -> tuple[Index, int]:
        assert self.strip
        return self.strip.start(place.query, place.key, frame.band.shift).reshape(()), self.grid.columns

    def score(self, place: Place, tile: Operands[Array], key: Array) -> scores.Scores:
        frame, units = self.frame(place, tile), scores.Units.of(self.problem, tile)
        relative = place.take(self.relative, None, self.in_strip(place, frame)) if self.strip else None
        products = self.per_head("td,sd->ts", place.take(self.query, place.queries), key)
        return scores.score(products, tile.replace(table=relative), frame, units, self.problem.settings, masked=True)

    def per_head(self, formula: str, a: Array, b: Array) -> Array:
        """Multiplies the queries of each head by its group's keys or values, which are never repeated."""
        product = self._einsum(formula, self._by_group(a), b)
        return product.reshape(*a.shape[:-1], product.shape[-1])

    def per_group(self, a: Array, b: Array) -> Array:
        """Sums `aᵀ·b` over the queries of all heads of a group."""
        return self._einsum("ts,td->sd", self._by_group(a), self._by_group(b))

    def _by_group(self, x: Array) -> Array:
        return x.reshape(*x.shape[:-3], self.key.shape[-3], -1, x.shape[-1])

    def _einsum(self, formula: str, a: Array, b: Array) -> Array:
        formula = "..." + formula.replace(",", ",...").replace(">", ">...")
        if a.dtype != b.dtype:  # P and dS lie below float16's range in a long row.
            a, b = (a, b.astype(a.dtype)) if b.dtype == jnp.float16 else (a.astype(b.dtype), b)
        precision, accumulator = self.problem.settings.precision, self.problem.accumulator
        return jnp.einsum(formula, a, b, precision=precision, preferred_element_type=accumulator)
