"""Small models, and dense attention that shares no code with the library."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import models
import pallas_attn

SIZES = {"vocab_size": 257, "width": 32, "mlp_width": 48, "layers": 2, "heads": 4, "kv_heads": 2, "head_size": 16}


def slow_but(names, quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in sorted(names)]


@functools.cache
def new_model(architecture=models.Decoder, **settings):
    """Weights are drawn in NumPy, which needs no compiling."""
    make = models.Config.t5 if architecture is models.EncoderDecoder else models.Config
    rng = np.random.default_rng(0)

    def draw(path, x):
        name = jax.tree_util.keystr(path)
        spread = x.shape[-2] ** -0.5 if "kernel" in name else 0.2
        return jnp.asarray(rng.normal("scale" in name, spread, x.shape).astype(x.dtype))

    return jax.tree.map_with_path(draw, architecture.abstract(make(**SIZES | settings)))


def _written_out(query, key, bias, segment_ids, reach):
    """The bias and the mask in full, without causality."""
    offsets = np.arange(key.shape[1]) - np.arange(query.shape[1])[:, None]
    if isinstance(bias, pallas_attn.ALiBi):
        bias = -bias.slopes[:, None, None] * abs(offsets)
    elif isinstance(bias, pallas_attn.RelativeBias):
        radius = bias.table.shape[1] // 2
        bias = bias.table[:, radius + offsets.clip(-radius, radius)]
    mask = np.ones(offsets.shape, bool) if reach is None else abs(offsets) <= reach
    if segment_ids is not None:
        queries, keys = segment_ids if isinstance(segment_ids, tuple) else [segment_ids] * 2
        mask = mask & (queries[:, None, :, None] == keys[:, None, None, :])
    return bias, jnp.broadcast_to(mask, (len(query), 1, *offsets.shape))


def flax_attention(query, key, value, *, scale, bias=None, is_causal=False, segment_ids=None):
    """Flax's own attention."""
    bias, mask = _written_out(query, key, bias, segment_ids, None)
    query = query * (scale * query.shape[-1] ** 0.5)
    return nnx.dot_product_attention(query, key, value, bias, mask, is_causal=is_causal)


def unfused_attention(
    query,
    key,
    value,
    *,
    scale,
    bias=None,
    is_causal=False,
    segment_ids=None,
    local_window_size=None,
    logits_soft_cap=None,
):
    """With float32 scores, as `jax.nn` has them and Flax does not: the stricter yardstick in half precision."""
    bias, mask = _written_out(query, key, bias, segment_ids, local_window_size)
    key, value = (jnp.repeat(x, query.shape[2] // x.shape[2], axis=2) for x in (key, value))
    scores = scale * jnp.einsum("bthd,bshd->bhts", query, key, preferred_element_type=jnp.float32)
    if logits_soft_cap:
        scores = logits_soft_cap * jnp.tanh(scores / logits_soft_cap)
    scores = jnp.where(jnp.tril(mask) if is_causal else mask, scores if bias is None else scores + bias, -1e30)
    return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores).astype(value.dtype), value)


def difference(actual, expected):
    """The largest error, as a share of the largest expected value."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return abs(actual - expected).max() / abs(expected).max()


def flatten(tree):
    return np.concatenate([np.asarray(x, np.float64).ravel() for x in jax.tree.leaves(tree)])


def rms_error(actual, expected):
    """In half precision the largest error is a matter of luck, so those comparisons use this."""
    actual, expected = flatten(actual), flatten(expected)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
