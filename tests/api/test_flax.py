"""The adapter inside Flax's layers, against the same layers with Flax's own attention."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

from pallas_attn import AttentionInputs, flax_attention_fn
from tests.support.compare import assert_close, normal, runs

X = normal(0, 2, 24, 32)
IDS = np.stack([runs((0, 10), (1, 14)), runs((0, 24))])


def nnx_layer(**options):
    return nnx.MultiHeadAttention(2, 32, **{"decode": False, "dtype": jnp.bfloat16, "rngs": nnx.Rngs(0)} | options)


def test_nnx_with_segments_and_a_learned_bias(implementation):
    ours = nnx_layer(num_kv_heads=1, attention_fn=flax_attention_fn(is_causal=True, implementation=implementation))
    mask = nnx.combine_masks(nnx.make_attention_mask(IDS, IDS, jnp.equal), nnx.make_causal_mask(IDS))

    def theirs(bias):
        return nnx_layer(num_kv_heads=1, attention_fn=functools.partial(nnx.dot_product_attention, bias=bias))(
            X, mask=mask
        )

    bias = normal(1, 1, 2, 24, 24)
    got, pull = jax.vjp(lambda bias: ours(X, mask=AttentionInputs(segment_ids=IDS, bias=bias)), bias)
    want, their_pull = jax.vjp(theirs, bias)
    assert_close(got, want, 2e-2)
    assert_close(pull(X)[0], their_pull(X)[0], 2e-2)


def test_linen_with_a_float_mask(implementation):
    layer = functools.partial(linen.MultiHeadDotProductAttention, 2, dtype=jnp.bfloat16)
    weights, mask = layer().init(jax.random.key(0), X), linen.make_attention_mask(IDS, IDS, jnp.equal)
    ours = layer(attention_fn=flax_attention_fn(implementation=implementation))
    assert_close(ours.apply(weights, X, mask=mask), layer().apply(weights, X, mask=mask), 2e-2)
    np.testing.assert_array_equal(
        ours.apply(weights, X, mask=AttentionInputs(mask=mask != 0)), ours.apply(weights, X, mask=mask)
    )


def test_decoding_from_the_layers_cache_matches_the_causal_pass():
    layer = nnx_layer(attention_fn=flax_attention_fn(implementation="xla"), dtype=jnp.float32)
    layer.init_cache((2, 6, 32))
    steps = [layer(X[:, i : i + 1], decode=True, is_causal=True) for i in range(6)]
    assert_close(jnp.concatenate(steps, 1), nnx_layer(dtype=jnp.float32)(X[:, :6], is_causal=True), 1e-5)


def test_dropout_follows_the_layer():
    layer = nnx_layer(attention_fn=flax_attention_fn(), dropout_rate=0.5, broadcast_dropout=True)
    twins = jnp.stack([X[0], X[0]])
    assert_close(layer(twins, deterministic=True), nnx_layer()(twins), 2e-2)
    first, second = (layer(twins, deterministic=False) for _ in range(2))
    assert (first != second).mean() > 0.9
    assert (first[0] == first[1]).all()
    layer.broadcast_dropout = False
    assert (jnp.not_equal(*layer(twins, deterministic=False))).mean() > 0.9


def test_what_cannot_be_honoured_is_refused():
    with pytest.raises(ValueError, match="sow_weights"):
        nnx_layer(attention_fn=flax_attention_fn())(X, sow_weights=True)
    with pytest.raises(TypeError, match="causal"):
        flax_attention_fn(causal=True)
    with pytest.raises(ValueError, match="segment_ids"):
        nnx_layer(attention_fn=flax_attention_fn(segment_ids=IDS))(X, mask=AttentionInputs(segment_ids=IDS))


@pytest.mark.parametrize("fixed", [None, np.ones((24, 24), bool)], ids=["alone", "with another"])
def test_an_additive_mask_is_not_read_inside_out(fixed):
    additive = np.where(np.tri(24), 0, -np.inf)
    with pytest.raises(TypeError, match="mask must be boolean"):
        nnx_layer(attention_fn=flax_attention_fn(mask=fixed))(X, mask=AttentionInputs(mask=additive))
