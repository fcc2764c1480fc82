"""The dense formula, differentiated by JAX. It shares no arithmetic with the other back ends but the dropout hash."""

import jax
import jax.numpy as jnp
from jax import Array

from pallas_attn.algorithm import dropout
from pallas_attn.core.problem import Problem


def attend(problem: Problem) -> tuple[Array, Array]:
    o, settings, dtype = problem.operands, problem.settings, problem.accumulator
    i, j = jnp.arange(problem.queries)[:, None], jnp.arange(problem.keys)
    distance = j - i - (0 if o.offset is None else o.offset)

    q, k, v = (x.astype(dtype) for x in (problem.query, problem.key, problem.value))
    if o.key_lengths is not None:
        k, v = (jnp.where(j[:, None, None] < o.key_lengths, x, 0) for x in (k, v))
    k, v = (jnp.repeat(x, problem.group, axis=-2) for x in (k, v))

    scores = jnp.einsum("...thd,...shd->...hts", q, k, precision="highest")
    scores *= (settings.scale or 0.0) if o.scale is None else o.scale
    if settings.soft_cap:
        scores = settings.soft_cap * jnp.tanh(scores / settings.soft_cap)
    biases = [bias.astype(dtype) for bias in (*o.biases, *(f.evaluate(f.inputs) for f in o.bias_formulas))]
    if o.slopes is not None:
        biases.append(-o.slopes * abs(distance))
    if o.table is not None:
        reach = o.table.shape[-1] // 2
        entry = jnp.clip(distance, -reach, reach) + reach
        entry = entry.reshape((1,) * (scores.ndim - entry.ndim) + entry.shape)
        biases.append(jnp.take_along_axis(o.table.astype(dtype), entry, axis=-1))
    scores += sum(biases)

    rules = [
        *(~(bias <= float(jnp.finfo(jnp.bfloat16).min)) for bias in biases),
        o.mask is None or o.mask,
        *(f.evaluate(f.inputs) for f in o.mask_formulas),
        o.query_segments is None or o.query_segments == o.key_segments,
        o.query_lengths is None or i < o.query_lengths,
        o.key_lengths is None or j < o.key_lengths,
        settings.left is None or distance >= -settings.left,
        settings.right is None or distance <= settings.right,
    ]
    for rule in rules:
        scores = jnp.where(rule, scores, -jnp.inf)

    sink = jnp.broadcast_to(-jnp.inf if o.sinks is None else o.sinks, problem.stats_shape).astype(dtype)
    scores = jnp.concatenate([scores, sink], axis=-1)
    sees = (scores != -jnp.inf).any(-1, keepdims=True)
    scores = jnp.where(sees, scores, 0)
    weights = jnp.where(sees, jax.nn.softmax(scores), 0)[..., :-1]
    weights = dropout.drop(weights, o, settings.dropout_rate) * dropout.gain(settings.dropout_rate)

    out = jnp.einsum("...hts,...shd->...thd", weights, v, precision="highest")
    lse = jnp.where(sees[..., 0], jax.nn.logsumexp(scores, -1), -jnp.inf)
    return out.astype(problem.query.dtype), lse.swapaxes(-1, -2).astype(jnp.float32)
