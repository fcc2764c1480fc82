"""The forward and backward pass, one tile at a time."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from pallas_attn.algorithm import dropout, remainder, scores
from pallas_attn.algorithm.relative_bias import RelativeTiles
from pallas_attn.algorithm.softmax import OnlineSoftmax
from pallas_attn.backends.xla.place import Place
from pallas_attn.backends.xla.tile_math import TileMath
from pallas_attn.backends.xla.tiling import Tiling
from pallas_attn.core.arrays import Shaped, map_present, zeros_after
from pallas_attn.core.passes import Attended, Cotangents, Gradients, Wanted, forward_shapes
from pallas_attn.core.problem import Problem
from pallas_attn.core.target import Target


def _exp2(x: Array) -> Array:
    """On a CPU, XLA vectorises `exp` but not `exp2`, which takes four times as long."""
    return jnp.exp(x * (1 / scores.LOG2E))


def forward(problem: Problem, target: Target) -> Attended[Array]:
    tiling = Tiling.of(problem, target, is_backward=False)
    math, rate = TileMath(problem, tiling.grid, target), problem.settings.dropout_rate

    def row_of_tiles(place: Place, results: Attended[Array]) -> Attended[Array]:
        query, operands = math.factor(place.take(problem.query, *place.of_queries)), place.tile(problem.operands.tiled)
        units = scores.Units.of(problem, operands)

        def absorb(place: Place, carry: tuple[Array, OnlineSoftmax]) -> tuple[Array, OnlineSoftmax]:
            (acc, softmax), tile = carry, math.tile(place, query)
            # An axis of size 1 after the rows lets per-row state broadcast like an operand.
            softmax, weights, rescale = softmax.absorb(tile.scores.values[..., None, :], units, lambda a: a[..., None])
            weights = math.rounded(weights)
            dropped = dropout.drop(weights[..., 0, :], tile.operands, rate).astype(query.dtype)
            return acc * rescale + math.per_head("ts,sd->td", dropped, tile.value), softmax.count(weights)

        zeros = jnp.zeros((*query.shape[:-1], problem.value.shape[-1]), problem.accumulator)
        softmax = dataclasses.replace(OnlineSoftmax.start(zeros[..., :1], query.dtype, fused=False), exp2=_exp2)
        acc, softmax = tiling.each_tile(place, absorb, (zeros, softmax))
        factor, stats = softmax.finish(units, operands.sinks)
        out, _, words = remainder.split(
            Attended((acc * (factor * dropout.gain(rate))).swapaxes(-2, -3), stats), problem
        )
        return Attended(
            out=place.put(results.out, out, *place.of_queries),
            stats=jax.tree.map(lambda x, part: place.put(x, part, *place.of_scores), results.stats, stats),
            remainder=jax.tree.map(lambda x, part: place.put(x, part, *place.of_queries), results.remainder, words),
        )

    zeros = jax.tree.map(lambda x: zeros_after(problem.query, x.shape, x.dtype), forward_shapes(problem))
    return tiling.each_row_of_tiles(row_of_tiles, zeros)


def _of_rows(place: Place, cotangents: Cotangents[Array]) -> Cotangents[Array]:
    (out, stats, words), d_out, d_lse = cotangents
    out, words, d_out = jax.tree.map(lambda x: place.take(x, *place.of_queries), (out, words, d_out))
    return Cotangents(attended=Attended(out, place.tile(stats), words), d_out=d_out, d_lse=place.tile(d_lse))


def backward(problem: Problem, cotangents: Cotangents[Array], wanted: Wanted, target: Target) -> Gradients[Array]:
    tiling = Tiling.of(problem, target, is_backward=True)
    math, settings, shapes = TileMath(problem, tiling.grid, target), problem.settings, wanted.shapes(problem)
    from_scores = shapes.tiled.replace(scale=None)

    def row_of_tiles(place: Place, g: Gradients[Array]) -> Gradients[Array]:
        rows = dataclasses.replace(
            problem, query=place.take(problem.query, *place.of_queries), operands=place.tile(problem.operands.tiled)
        )
        given = _of_rows(place, cotangents)
        query, d_out = math.factor(rows.query), math.factor(given.d_out)
        stats = scores.backward_stats(problem, given._replace(d_out=math.rounded(given.d_out)))
        log_sum, units = jnp.where(place.own_rows(), stats.log_sum, jnp.inf), scores.Units.of(problem, rows.operands)
        scale, gain = scores.scale_of(rows.operands, settings), dropout.gain(settings.dropout_rate)

        def accumulate(place: Place, g: Gradients[Array]) -> Gradients[Array]:
            """Here `g.query` is dS·K for these rows alone."""
            tile = math.tile(place, query)
            weights = scores.weights(tile.scores, stats.row_max, log_sum, units, _exp2)
            d_weights = math.per_head("td,sd->ts", d_out, tile.value)
            d_scores = scores.score_gradient(weights, d_weights, stats.delta, tile.operands, settings)
            d_products = scores.through_cap(d_scores, tile.scores)
            dropped = dropout.drop(weights, tile.operands, settings.dropout_rate)
            terms = scores.operand_terms(d_scores, tile.operands, tile.frame, from_scores)
            summed = map_present(
                lambda x, term: place.add(x, term, *place.of_scores), g.operands.tiled.replace(scale=None), terms
            )
            d_strip = jax.tree.map(
                lambda x: place.add(x, d_scores, *math.in_strip(place, tile.frame)), g.operands.table
            )
            return Gradients(
                query=g.query + math.per_head("ts,sd->td", d_products, tile.key),
                key=place.add(g.key, math.per_group(d_products, query) * scale, *place.of_keys),
                value=place.add(g.value, math.per_group(dropped, d_out) * gain, *place.of_keys),
                operands=summed.replace(scale=g.operands.scale, table=d_strip),
            )

        sums = tiling.each_tile(place, accumulate, g._replace(query=jnp.zeros(query.shape, problem.accumulator)))
        d_query, d_scale = scores.query_gradients(rows, sums.query.swapaxes(-2, -3), place.tile(g.operands.scale))
        d_scale = jax.tree.map(lambda x, part: place.add(x, part, *place.of_scores), g.operands.scale, d_scale)
        d_query = place.put(g.query, d_query, *place.of_queries)
        return sums._replace(query=d_query, operands=sums.operands.replace(scale=d_scale))

    def zeros(like: Shaped) -> Array:
        return zeros_after(cotangents.d_out, wanted.shape_for(problem, like), problem.accumulator)

    g = Gradients(
        query=zeros(problem.query).astype(problem.dq_dtype),
        key=zeros(problem.key),
        value=zeros(problem.value),
        operands=jax.tree.map(zeros, shapes.tiled).replace(
            table=map_present(lambda _, x: zeros(x), shapes.table, math.relative)
        ),
    )
    g = tiling.each_row_of_tiles(row_of_tiles, g)
    if math.strip and shapes.table and g.operands.table is not None:
        no_ends = jnp.zeros_like(g.operands.table[..., :1, :1])
        d_table = math.strip.fold(RelativeTiles(g.operands.table, no_ends, no_ends), shapes.table.shape, None)
        g = g._replace(operands=g.operands.replace(table=d_table))
    return g._replace(key=g.key.astype(problem.key.dtype), value=g.value.astype(problem.value.dtype))
