"""The blockwise algorithm in plain JAX: every head at once, one tile at a time, hidden tiles skipped."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_attn import dropout, plan, scores
from pallas_attn.problem import (
    Gradients,
    Index,
    Normaliser,
    Operands,
    Problem,
    Upstream,
    Wanted,
    crop,
    pad_axes,
    query_gradients,
    sum_to,
    zeros_after,
)
from pallas_attn.relative import Relative, Strip
from pallas_attn.softmax import Running
from pallas_attn.target import Target
from pallas_attn.tuning import Tiles
from pallas_attn.visibility import Band, Frame


def unsupported(problem: Problem, target: Target) -> str | None:
    return None


@dataclasses.dataclass(frozen=True)
class _Place:
    """Part of the batch and one tile of it. Arrays are `[*b, heads, a, b]`, with size 1 where they are shared."""

    batch: tuple[Index | None, ...]  # `None` takes a whole axis.
    query: Index
    key: Index
    grid: plan.Grid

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

    def tile(self, operands: Any) -> Any:
        return jax.tree.map(lambda x: self.take(x, self.queries, self.keys), operands)


def _even_size(length: int, most: int) -> int:
    return -(-length // -(-length // most))


class _Tiled:
    """A problem with heads before tokens, padded to whole tiles, and its plan."""

    def __init__(self, problem: Problem, tiles: Tiles, target: Target) -> None:
        # A CPU wants its tiles in cache; an accelerator wants few, large steps.
        most = 256 if target.platform == "cpu" else 1024
        rows = _even_size(problem.queries, tiles.rows or most)
        columns = _even_size(problem.keys, tiles.columns or max(most, most * most // rows // 8))
        self.problem, self.grid = problem, plan.Grid(problem.queries, problem.keys, rows, columns, transposed=False)
        self.query = self.arrange(problem.query, rows)
        self.key, self.value = (self.arrange(x, columns) for x in (problem.key, problem.value))
        self.operands = self.pad(problem.operands)
        self.strip = Strip.of(problem, rows, columns, 1, transposed=False)
        self.records = plan.records(plan.classify(problem, self.grid).merged(-3))
        # A lone tile needs no plan, except in a ring, whose steps have offsets and may be wholly hidden.
        self.is_one_step = math.prod(self.grid.shape) == 1 and problem.operands.offset is None
        # Rows of the batch go one by one if each has its own tiles to skip, or its own place in the strip.
        apart = [] if self.is_one_step else [self.records.shape[:-3]]
        if self.strip and problem.table is not None:
            self.relative = self.strip.build(problem.table, None).strip
            apart += [] if problem.operands.offset is None else [problem.operands.offset.shape[:-3]]
        self.apart = jnp.broadcast_shapes((1,) * len(problem.batch), *apart)

    def arrange(self, x: Array, size: int) -> Array:
        return pad_axes(x.swapaxes(-2, -3), {-2: size})

    def restore(self, x: Array, like: tuple[int, ...]) -> Array:
        return crop(x.swapaxes(-2, -3), like)

    def pad(self, operands: Any) -> Any:
        sizes = {-2: self.grid.rows, -1: self.grid.columns}
        return jax.tree.map(lambda x: pad_axes(x, {a: n for a, n in sizes.items() if x.shape[a] > 1}), operands)

    def each_row_of_tiles[C](self, body: Callable[[_Place, C], C], carry: C) -> C:
        shape = (*self.apart, self.grid.shape[0])

        def step(n: Index, carry: C) -> C:
            *batch, tile = jnp.unravel_index(n, shape)
            chosen = tuple(i if size > 1 else None for i, size in zip(batch, self.apart, strict=True))
            return body(_Place(chosen, tile.astype(jnp.int32) * self.grid.rows, 0, self.grid), carry)

        return step(0, carry) if math.prod(shape) == 1 else lax.fori_loop(0, math.prod(shape), step, carry)

    def each_tile[C](self, place: _Place, body: Callable[[_Place, C], C], carry: C) -> C:
        if self.is_one_step:
            return body(place, carry)
        record = place.take(self.records, (place.query // self.grid.rows, 1)).ravel()
        walk = plan.Walk.of(lambda i: record[i], len(record))

        def step(n: Array, state: Any) -> Any:
            tile, cursor = walk.advance(n, state[0])
            return cursor, body(dataclasses.replace(place, key=tile * self.grid.columns), state[1])

        return lax.fori_loop(jnp.int32(0), walk.count, step, (walk.start(), carry))[1]

    def keys_and_values(self, place: _Place, tile: Operands) -> tuple[Array, Array]:
        key, value = place.take(self.key, place.keys), place.take(self.value, place.keys)
        if tile.key_lengths is None:
            return key, value
        in_use = (place.key + jnp.arange(self.grid.columns))[:, None] < tile.key_lengths
        return jnp.where(in_use, key, 0), jnp.where(in_use, value, 0)

    def frame(self, place: _Place, tile: Operands) -> Frame:
        band = Band.of(tile, self.problem.settings, False, self.grid.ends)
        rows = place.query + jnp.arange(self.grid.rows, dtype=jnp.int32)[:, None]
        return Frame(band, rows, place.key, jnp.arange(self.grid.columns, dtype=jnp.int32), lambda x: x)

    def in_strip(self, place: _Place, frame: Frame) -> tuple[Index, int]:
        assert self.strip
        return self.strip.start(place.query, place.key, frame.band.shift).reshape(()), self.grid.columns

    def score(self, place: _Place, tile: Operands, key: Array) -> scores.Scores:
        frame, units = self.frame(place, tile), scores.Units.of(self.problem, tile)
        relative = place.take(self.relative, None, self.in_strip(place, frame)) if self.strip else None
        products = self.per_head("td,sd->ts", place.take(self.query, place.queries), key)
        return scores.score(products, tile, relative, frame, units, self.problem.settings, masked=True)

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
        precision = "highest" if b.dtype.itemsize > 2 else None
        return jnp.einsum(
            formula, a.astype(b.dtype), b, precision=precision, preferred_element_type=self.problem.accumulator
        )


def forward(problem: Problem, target: Target) -> tuple[Array, Normaliser]:
    tiled = _Tiled(problem, problem.settings.tuning.forward, target)
    rate, dtype = problem.settings.dropout_rate, problem.accumulator

    def absorb(place: _Place, carry: tuple[Array, Running]) -> tuple[Array, Running]:
        tile = place.tile(tiled.operands)
        key, value = tiled.keys_and_values(place, tile)
        # An axis of size 1 after the rows lets per-row state broadcast like an operand.
        x = tiled.score(place, tile, key).values[..., None, :]
        units = scores.Units.of(problem, tile)
        running, weights, decay = carry[1].absorb(x, units, lambda a: a[..., None])
        weights = dropout.drop(weights[..., 0, :], tile, rate)
        return carry[0] * decay + tiled.per_head("ts,sd->td", weights, value), running

    def row_of_tiles(place: _Place, results: tuple[Array, Normaliser]) -> tuple[Array, Normaliser]:
        zeros = jnp.zeros(place.take(results[0], place.queries).shape, dtype)
        total, running = tiled.each_tile(place, absorb, (zeros, Running.start(zeros[..., :1], fused=False)))
        tile = place.tile(tiled.operands)
        factor, normaliser = running.finish(scores.Units.of(problem, tile), tile.sinks)
        parts = total * (factor * dropout.gain(rate)), normaliser
        return jax.tree.map(lambda x, part: place.add(x, part, place.queries), results, parts)

    statistic = jnp.zeros((*tiled.query.shape[:-1], 1), dtype)
    out = zeros_after(tiled.query, (*tiled.query.shape[:-1], problem.value.shape[-1]), problem.query.dtype)
    out, normaliser = tiled.each_row_of_tiles(row_of_tiles, (out, Normaliser(statistic, statistic)))
    return tiled.restore(out, problem.out_shape), jax.tree.map(lambda x: crop(x, problem.statistic_shape), normaliser)


def backward(problem: Problem, upstream: Upstream, d_out: Array, wanted: Wanted, target: Target) -> Gradients:
    tiled = _Tiled(problem, problem.settings.tuning.backward, target)
    settings, dtype, operands = problem.settings, problem.accumulator, problem.operands
    real = jnp.ones(problem.statistic_shape, bool)
    d_out, (real, upstream) = tiled.arrange(d_out, tiled.grid.rows), tiled.pad((real, upstream))
    upstream = upstream._replace(log_total=jnp.where(real, upstream.log_total, jnp.inf))

    def accumulate(place: _Place, g: Gradients) -> Gradients:
        tile, above = place.tile((tiled.operands, upstream))
        query, d_rows = place.take(tiled.query, place.queries), place.take(d_out, place.queries)
        key, value = tiled.keys_and_values(place, tile)
        x, frame = tiled.score(place, tile, key), tiled.frame(place, tile)
        weights = scores.weights(x, above, scores.Units.of(problem, tile))
        d_scores = scores.score_gradient(
            weights, tiled.per_head("td,sd->ts", d_rows, value), above.delta, tile, settings
        )
        d_products = scores.through_cap(d_scores, x)
        return Gradients(
            place.add(g.query, tiled.per_head("ts,sd->td", d_products, key), place.queries),
            place.add(g.key, tiled.per_group(d_products, query), place.keys),
            place.add(g.value, tiled.per_group(dropout.drop(weights, tile, settings.dropout_rate), d_rows), place.keys),
            tuple(place.add(bias, d_scores, place.queries, place.keys) for bias in g.biases),
            place.add(g.slopes, -d_scores * frame.distance(dtype)) if wanted.slopes else None,
            place.add(g.table, d_scores, None, tiled.in_strip(place, frame)) if wanted.table else None,
        )

    def zeros(like: Array) -> Array:
        return zeros_after(d_out, wanted.shape_for(problem, like), dtype)

    g = Gradients(
        query=zeros(tiled.query),
        key=zeros(tiled.key),
        value=zeros(tiled.value),
        biases=tuple(zeros(tiled.operands.biases[i]) for i in wanted.biases),
        slopes=zeros(operands.slopes) if wanted.slopes else None,
        table=zeros(tiled.relative) if wanted.table else None,
    )
    g = tiled.each_row_of_tiles(lambda place, g: tiled.each_tile(place, accumulate, g), g)

    d_query, d_scale = query_gradients(problem, wanted, tiled.restore(g.query, problem.query.shape))
    d_key = tiled.restore(g.key, problem.key.shape) * scores.scale_of(operands, settings)
    d_value = tiled.restore(g.value, problem.value.shape) * dropout.gain(settings.dropout_rate)
    d_biases = tuple(
        crop(x, wanted.shape_for(problem, operands.biases[i])) for x, i in zip(g.biases, wanted.biases, strict=True)
    )
    d_table = None
    if wanted.table and tiled.strip and problem.table is not None:
        no_ends = jnp.zeros_like(g.table[..., :1, :1])
        d_table = tiled.strip.fold(Relative(g.table, no_ends, no_ends), wanted.shape_for(problem, problem.table), None)
    return Gradients(
        d_query, d_key.astype(d_query.dtype), d_value.astype(d_query.dtype), d_biases, g.slopes, d_table, d_scale
    )
