"""The forward and backward pass, one tile at a time."""

import jax
import jax.numpy as jnp
from jax import Array

from pallas_attn.algorithm import dropout, remainder, scores
from pallas_attn.algorithm.relative_bias import RelativeTiles
from pallas_attn.algorithm.softmax import OnlineSoftmax
from pallas_attn.backends.xla.tiling import Place, Tiled
from pallas_attn.core.arrays import Shaped, crop, map_present, round_to, zeros_after
from pallas_attn.core.passes import Attended, Cotangents, Gradients, SoftmaxStats, Wanted
from pallas_attn.core.problem import Problem
from pallas_attn.core.target import Target


def forward(problem: Problem, target: Target) -> Attended[Array]:
    tiled = Tiled(problem, problem.settings.tuning.forward, target)
    rate, dtype = problem.settings.dropout_rate, problem.accumulator

    def absorb(place: Place, carry: tuple[Array, OnlineSoftmax]) -> tuple[Array, OnlineSoftmax]:
        (acc, softmax), tile = carry, place.tile(tiled.operands)
        key, value = tiled.keys_and_values(place, tile)
        # An axis of size 1 after the rows lets per-row state broadcast like an operand.
        x = tiled.score(place, tile, key).values[..., None, :]
        softmax, weights, rescale = softmax.absorb(x, scores.Units.of(problem, tile), lambda a: a[..., None])
        weights = round_to(weights, value.dtype)
        dropped = dropout.drop(weights[..., 0, :], tile, rate).astype(value.dtype)
        return acc * rescale + tiled.per_head("ts,sd->td", dropped, value), softmax.count(weights)

    def row_of_tiles(place: Place, results: Attended[Array]) -> Attended[Array]:
        zeros = jnp.zeros(place.take(results.out, place.queries).shape, dtype)
        softmax = OnlineSoftmax.start(zeros[..., :1], problem.value.dtype, fused=False)
        acc, softmax = tiled.each_tile(place, absorb, (zeros, softmax))
        tile = place.tile(tiled.operands)
        factor, stats = softmax.finish(scores.Units.of(problem, tile), tile.sinks)
        parts = Attended(acc * (factor * dropout.gain(rate)), stats)
        return jax.tree.map(lambda x, part: place.add(x, part, place.queries), results, parts)

    statistic = jnp.zeros((*tiled.query.shape[:-1], 1), dtype)
    out = zeros_after(
        tiled.query,
        (*tiled.query.shape[:-1], problem.value.shape[-1]),
        dtype if problem.keeps_remainder else problem.query.dtype,
    )
    out, stats, _ = tiled.each_row_of_tiles(row_of_tiles, Attended(out, SoftmaxStats(statistic, statistic)))
    stats = jax.tree.map(lambda x: crop(x, problem.stats_shape), stats)
    return remainder.split(Attended(tiled.restore(out, problem.out_shape), stats), problem)


def backward(problem: Problem, cotangents: Cotangents[Array], wanted: Wanted, target: Target) -> Gradients[Array]:
    tiled = Tiled(problem, problem.settings.tuning.backward, target)
    settings, dtype, shapes = problem.settings, problem.accumulator, wanted.shapes(problem)
    d_out = tiled.arrange(cotangents.d_out, tiled.grid.rows)
    real, stats = tiled.pad((jnp.ones(problem.stats_shape, bool), scores.backward_stats(problem, cotangents)))
    stats = stats._replace(log_sum=jnp.where(real, stats.log_sum, jnp.inf))
    from_scores = shapes.tiled.replace(scale=None)

    def accumulate(place: Place, g: Gradients[Array]) -> Gradients[Array]:
        tile, row = place.tile((tiled.operands, stats))
        query, d_rows = place.take(tiled.query, place.queries), place.take(d_out, place.queries)
        key, value = tiled.keys_and_values(place, tile)
        x, frame = tiled.score(place, tile, key), tiled.frame(place, tile)
        weights = scores.weights(x, row.row_max, row.log_sum, scores.Units.of(problem, tile))
        d_scores = scores.score_gradient(weights, tiled.per_head("td,sd->ts", d_rows, value), row.delta, tile, settings)
        d_products, dropped = scores.through_cap(d_scores, x), dropout.drop(weights, tile, settings.dropout_rate)
        terms = scores.operand_terms(d_scores, tile, frame, from_scores)
        d_operands = map_present(lambda x, term: place.add(x, term, place.queries, place.keys), g.operands.tiled, terms)
        if g.operands.table is not None:
            d_strip = place.add(g.operands.table, d_scores, None, tiled.in_strip(place, frame))
            d_operands = d_operands.replace(table=d_strip)
        return Gradients(
            query=place.add(g.query, tiled.per_head("ts,sd->td", d_products, key), place.queries),
            key=place.add(g.key, tiled.per_group(d_products, query), place.keys),
            value=place.add(g.value, tiled.per_group(dropped, d_rows), place.keys),
            operands=d_operands,
        )

    def zeros(like: Shaped) -> Array:
        return zeros_after(d_out, wanted.shape_for(problem, like), dtype)

    d_operands = map_present(lambda _, padded: zeros(padded), from_scores, tiled.operands)
    d_operands = d_operands.replace(table=None if shapes.table is None else zeros(tiled.relative))
    g = Gradients(query=zeros(tiled.query), key=zeros(tiled.key), value=zeros(tiled.value), operands=d_operands)
    g = tiled.each_row_of_tiles(lambda place, g: tiled.each_tile(place, accumulate, g), g)

    d_query, d_scale = scores.query_gradients(problem, tiled.restore(g.query, problem.query.shape), shapes.scale)
    d_key = tiled.restore(g.key, problem.key.shape) * scores.scale_of(problem.operands, settings)
    d_value = tiled.restore(g.value, problem.value.shape) * dropout.gain(settings.dropout_rate)
    d_table = None
    if tiled.strip and shapes.table and g.operands.table is not None:
        no_ends = jnp.zeros_like(g.operands.table[..., :1, :1])
        d_table = tiled.strip.fold(RelativeTiles(g.operands.table, no_ends, no_ends), shapes.table.shape, None)
    d_operands = map_present(lambda x, like: crop(x, like.shape), g.operands.tiled, shapes)
    return Gradients(
        query=d_query,
        key=d_key.astype(d_query.dtype),
        value=d_value.astype(d_query.dtype),
        operands=d_operands.replace(scale=d_scale, table=d_table),
    )
