"""Keeps what the kernels multiply within float16's range, by powers of two.

Float16 has the mantissa of TF32 and twice its matmul rate, so float32 runs as float16 and loses only range. Float16
inputs need this too: the weights and score gradients of a long row lie below its least number.

Going forward, a token that is out of range gets a scale of its own, and only the tiles that hold one apply it. Going
backward, each key head has one set of scales, taken from the tokens that can reach a gradient.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_attn.algorithm import block_sparsity, dropout, scores
from pallas_attn.algorithm.block_sparsity import TileGrid
from pallas_attn.backends.mosaic.aux_inputs import Gains
from pallas_attn.core.arrays import is_dense, per_query, per_token, power_of_two, round_to
from pallas_attn.core.passes import Attended, BackwardStats, Cotangents
from pallas_attn.core.problem import Problem

PEAK = 2.0**14  # What a greatest magnitude is scaled to, or up to twice that. Float16 ends just below 2**16.
LEAST_PEAK = 2.0**-6  # A token's peak from which float16's subnormals cost less than its mantissa does.


def _peak(x: Array) -> Array:
    return abs(x).max(-1, keepdims=True)


def _for_query_heads(x: Array, problem: Problem) -> Array:
    return jnp.repeat(x, problem.heads // x.shape[-3], axis=-3)


def _token_scales(x: Array) -> Array:
    peak = _peak(x)
    fits = (peak == 0) | ~jnp.isfinite(peak) | ((peak >= LEAST_PEAK) & (peak < 2 * PEAK))
    return jnp.where(fits, 1, power_of_two(peak) / PEAK)


def _as_going_forward(x: Array) -> Array:
    """With the subnormals that the forward pass had. Large scores must come out the same in both passes."""
    least = _token_scales(x) * 2.0**-24
    return jnp.where(abs(x) < least * 2**10, jnp.round(x / least) * least, x)


def for_forward(problem: Problem) -> Problem:
    """The same problem in 16 bits."""
    if problem.query.dtype != jnp.float32:
        return problem

    def narrow(x: Array) -> tuple[Array, Array]:
        scales = _token_scales(x)
        return (x / scales).astype(jnp.float16), _for_query_heads(per_query(scales[..., 0]), problem)

    query, query_scales = narrow(problem.query)
    key, key_scales = narrow(problem.key)
    value, value_scales = narrow(problem.value)
    return dataclasses.replace(problem, query=query, key=key, value=value).with_operands(
        query_outliers=query_scales, key_outliers=key_scales.mT, value_outliers=value_scales.mT
    )


class BackwardInputs(NamedTuple):
    problem: Problem
    d_out: Array
    stats: BackwardStats[Array]
    gains: Gains[Array] | None


class _Scaled(NamedTuple):
    values: Array  # Float16, [*B, tokens, heads, size].
    scale: Array  # [*B, H, 1, 1]


def for_backward(problem: Problem, cotangents: Cotangents[Array]) -> BackwardInputs:
    """The same in 16 bits, with statistics that make P and dS as large as float16 allows."""
    if problem.query.dtype == jnp.bfloat16:
        return BackwardInputs(problem, cotangents.d_out, scores.backward_stats(problem, cotangents), gains=None)
    # delta must come from the same rounding of dO as dP does.
    rounded = round_to(cotangents.d_out.astype(jnp.float32), jnp.float16)
    stats = scores.backward_stats(problem, cotangents._replace(d_out=rounded))
    has_cotangent = (per_token(_peak(cotangents.d_out)) != 0) | (stats.delta != 0)
    live_queries = _sees_a_key(problem, cotangents.attended) & has_cotangent
    live_keys = _seen_keys(problem, live_queries)
    query = _scaled(problem.query, per_token(live_queries), problem, as_going_forward=True)
    key = _scaled(problem.key, live_keys, problem, as_going_forward=True)
    value, d_out = (
        _scaled(problem.value, live_keys, problem),
        _scaled(cotangents.d_out, per_token(live_queries), problem),
    )

    def norm(x: _Scaled) -> Array:
        return per_token(jnp.linalg.vector_norm(x.values.astype(jnp.float32), axis=-1, keepdims=True))

    value_norm = _per_key_head(jnp.where(per_token(live_keys), norm(value), 0), problem) * value.scale
    d_weights = norm(d_out) * d_out.scale * value_norm * dropout.gain(problem.settings.dropout_rate)
    d_scores = jnp.exp2(-stats.log_sum) * (d_weights + abs(stats.delta))  # No score's gradient in the row is greater.
    unit = power_of_two(_per_key_head(jnp.where(live_queries, d_scores, 0), problem))
    narrowed = dataclasses.replace(problem, query=query.values, key=key.values, value=value.values).with_operands(
        key_scales=query.scale * key.scale if problem.query.dtype == jnp.float32 else None,
        value_scales=d_out.scale / unit * value.scale,
    )
    # The kernel's P is PEAK times the true one, and its dS is PEAK / unit times the true one.
    stats = stats._replace(
        log_sum=jnp.where(live_queries, stats.log_sum - math.log2(PEAK), jnp.inf), delta=stats.delta / unit
    )
    gains = Gains(dq=unit / PEAK * key.scale, dk=unit / PEAK * query.scale, dv=d_out.scale / PEAK, d_scores=unit / PEAK)
    return BackwardInputs(narrowed, d_out.values, stats, gains)


def _per_key_head(x: Array, problem: Problem) -> Array:
    """The greatest of `[*B, H or K, tokens, 1]` for each key head, as an operand."""
    greatest = x.reshape(*x.shape[:-3], problem.key.shape[-2], -1).max(-1)
    return _for_query_heads(greatest[..., None, None], problem)


def _scaled(x: Array, live: Array, problem: Problem, *, as_going_forward: bool = False) -> _Scaled:
    if x.dtype == jnp.float16:
        return _Scaled(x, jnp.ones((1,) * x.ndim, jnp.float32))
    scale = power_of_two(_per_key_head(per_token(jnp.where(live, _peak(x), 0)), problem)) / PEAK
    x = _as_going_forward(x) if as_going_forward else x
    its_heads = scale[..., :: problem.heads // x.shape[-2], :, :]
    return _Scaled(jnp.where(live, x / per_token(its_heads), 0).astype(jnp.float16), scale)


def _sees_a_key(problem: Problem, attended: Attended[Array]) -> Array:
    row_max, log_sum = attended.stats
    if (sinks := problem.operands.sinks) is None:
        return log_sum > -jnp.inf
    is_greatest = row_max * scores.Units.of(problem).factor - sinks < 1
    return (log_sum > -jnp.inf) & ~(is_greatest & (log_sum == 0) & (per_token(_peak(attended.out)) == 0))


def _seen_keys(problem: Problem, live_queries: Array) -> Array:
    """`[*B, S, K, 1]`: False for keys that some one rule hides from every live query."""
    live, operands = live_queries.any(-3, keepdims=True), problem.operands
    ends = jnp.where(live, jnp.arange(1, problem.queries + 1, dtype=jnp.int32)[:, None], 0)
    living = problem.with_operands(
        query_lengths=ends.max(-2, keepdims=True),
        mask=operands.mask & live if operands.mask is not None and is_dense(operands.mask) else operands.mask,
    )
    grid = TileGrid(queries=problem.queries, keys=problem.keys, rows=problem.queries, columns=1)
    seen = block_sparsity.classify(living, grid).nonempty
    if operands.query_segments is not None:  # The block mask knows only the range of the queries' ids.
        is_among = jnp.vectorize(functools.partial(jnp.isin, method="sort"), signature="(s),(t)->(s)")
        seen &= is_among(operands.key_segments, jnp.where(live, operands.query_segments, -1).mT)
    for bias in operands.biases:
        seen &= ~(bias <= scores.LOWEST).all(-2, keepdims=True)
    seen = jnp.broadcast_to(seen, (*problem.batch, problem.heads, 1, problem.keys))
    return per_token(seen.reshape(*problem.batch, -1, problem.group, problem.keys).any(-2)[..., None])
