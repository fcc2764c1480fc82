"""The forward and backward pass, one tile at a time."""

import jax
import jax.numpy as jnp
from jax import Array

from pallas_attn import dropout, scores
from pallas_attn.backends.xla.tiling import Place, Tiled
from pallas_attn.problem import (
    Gradients,
    Normaliser,
    Problem,
    Upstream,
    Wanted,
    crop,
    query_gradients,
    zeros_after,
)
from pallas_attn.relative import Relative
from pallas_attn.softmax import Running
from pallas_attn.target import Target


def forward(problem: Problem, target: Target) -> tuple[Array, Normaliser]:
    tiled = Tiled(problem, problem.settings.tuning.forward, target)
    rate, dtype = problem.settings.dropout_rate, problem.accumulator

    def absorb(place: Place, carry: tuple[Array, Running]) -> tuple[Array, Running]:
        tile = place.tile(tiled.operands)
        key, value = tiled.keys_and_values(place, tile)
        # An axis of size 1 after the rows lets per-row state broadcast like an operand.
        x = tiled.score(place, tile, key).values[..., None, :]
        units = scores.Units.of(problem, tile)
        running, weights, decay = carry[1].absorb(x, units, lambda a: a[..., None])
        weights = dropout.drop(weights[..., 0, :], tile, rate)
        return carry[0] * decay + tiled.per_head("ts,sd->td", weights, value), running

    def row_of_tiles(place: Place, results: tuple[Array, Normaliser]) -> tuple[Array, Normaliser]:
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
    tiled = Tiled(problem, problem.settings.tuning.backward, target)
    settings, dtype, operands = problem.settings, problem.accumulator, problem.operands
    real = jnp.ones(problem.statistic_shape, bool)
    d_out, (real, upstream) = tiled.arrange(d_out, tiled.grid.rows), tiled.pad((real, upstream))
    upstream = upstream._replace(log_total=jnp.where(real, upstream.log_total, jnp.inf))

    def accumulate(place: Place, g: Gradients) -> Gradients:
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
