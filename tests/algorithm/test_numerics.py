"""The cases in which fused attention is known to go silently wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_attn
from pallas_attn import dot_product_attention
from tests.support.compare import assert_close, check, normal, qkv, runs


def d_values(implementation, q, k, v, *args, **options):
    """With a cotangent of ones, each column of dV adds up to the number of queries that see a key."""
    f = lambda v: (
        dot_product_attention(q, k, v, *args, implementation=implementation, **options).astype("float32").sum()
    )
    return np.asarray(jax.jit(jax.grad(f))(v), np.float32)


@pytest.mark.parametrize("fill", [-np.inf, jnp.finfo(jnp.bfloat16).min], ids=str)
def test_left_padding_gives_zeros_and_not_the_mean_of_the_future(implementation, fill):
    bias = np.where(np.arange(72) < 5, fill, 0).astype(np.float32)
    got = check(implementation, *qkv(T=72), bias=bias, is_causal=True, return_residual=True)
    assert not got["out"][:, :5].any()
    assert not got["q"][:, :5].any()
    assert (got["lse"][:, :5] == -np.inf).all()


def test_rows_under_a_huge_finite_bias_still_sum_to_one(implementation):
    bias = np.repeat(np.float32([-1e9, -1e30, -3e38, 0]), 16)[:, None] * np.ones(64, np.float32)
    np.testing.assert_allclose(d_values(implementation, *qkv(T=64), bias).sum(1), 64, rtol=0.01)


@pytest.mark.parametrize("scale", [0.13, jnp.float32(-0.13)], ids=["static", "traced"])
def test_weights_sum_to_one_at_scores_of_1e8(implementation, scale):
    q, k, v = qkv(T=64, S=264)
    q[..., 0] = k[..., 0] = 27000
    np.testing.assert_allclose(d_values(implementation, q, k, v, scale=scale).sum(1), 64, rtol=0.01)


@pytest.mark.parametrize("scale", [0.0, -0.2, np.array(0, np.float32), np.array(-0.2, np.float32)], ids=repr)
def test_scales_that_are_not_positive(native, scale):
    check(native, *qkv(), scale=scale, is_causal=True, slopes=np.float32([0.01]))


@pytest.mark.parametrize("reproducible", [False, True])
def test_unused_cache_slots_may_hold_nan(every, reproducible):
    q, k, v = qkv(B=2, T=16, S=264)
    k[0, 37:] = v[0, 37:] = k[1, 201:] = v[1, 201:] = np.nan
    check(every, q, k, v, key_value_seq_lengths=np.array([37, 201]), reproducible=reproducible)


def test_the_future_and_other_documents_change_no_bit(implementation):
    (q, k, v), ids = qkv(T=160), runs((0, 50), (1, 110))[None]
    f = jax.jit(
        lambda k, v: dot_product_attention(q, k, v, is_causal=True, segment_ids=ids, implementation=implementation)
    )
    hidden = ((np.arange(160) < 50) | (np.arange(160) >= 140))[:, None, None]
    changed = f(jnp.where(hidden, -3 * k, k).astype(k.dtype), jnp.where(hidden, v + 50, v).astype(v.dtype))
    np.testing.assert_array_equal(f(k, v)[:, 50:140], changed[:, 50:140])


def test_segments_in_any_order_with_whole_tiles_of_padding(implementation):
    ids = runs((2, 128), (-1, 128), (2**31 - 1, 20), (2, 30), (-7, 6))[None]
    got = check(implementation, *qkv(T=312), segment_ids=ids)
    assert not any(x[ids < 0].any() for x in got.values())


@pytest.mark.parametrize("ids", [np.array([5, 5 + 2**32, 5, -(2**32)]), jnp.array([2**31, 0, 2**31, 1], jnp.uint32)])
def test_ids_too_wide_for_int32_stay_distinct(ids):
    q, k, v = (x[0] for x in qkv(T=4))
    want = dot_product_attention(q, k, v, segment_ids=np.array([1, 2, 1, 3 if ids[3] > 0 else -1]))
    np.testing.assert_array_equal(dot_product_attention(q, k, v, segment_ids=ids), want)


def test_lengths_beyond_the_array_are_its_length():
    x = qkv(B=2, T=8)
    got = dot_product_attention(*x, key_value_seq_lengths=np.array([2**40, -(2**40)]))
    np.testing.assert_array_equal(got, dot_product_attention(*x, key_value_seq_lengths=np.array([8, 0], np.uint8)))


def test_alibi_distances_are_exact_far_into_a_sequence(native):
    q, k, v = qkv(T=8, S=300_000, D=16)
    check(native, q, k, v, slopes=np.float32([0.5]), is_causal=True, query_offset=300_000 - 8)


@pytest.mark.parametrize("reach", [0, 70, 900])
def test_relative_bias_with_tiles_in_and_out_of_reach(native, reach):
    table = normal(3, 2, 2 * reach + 1, dtype="float32")
    check(native, *qkv(B=2, T=700, H=2), table=table, query_offset=np.array([0, -77]))


def test_results_over_halves_of_the_keys_merge_with_their_gradients(native):
    q, k, v = qkv(T=64, S=200)
    lengths = {"query_seq_lengths": np.array([60]), "return_residual": True, "implementation": native}

    def merged(q):
        parts = [dot_product_attention(q, k[:, s], v[:, s], **lengths) for s in (slice(90), slice(90, None))]
        return pallas_attn.merge_attention(*zip(*parts, strict=True))

    def with_gradient(f):
        (out, lse), pull = jax.vjp(f, q)
        return out, jnp.exp(lse), *pull((q, jnp.ones_like(lse)))

    whole = lambda q: dot_product_attention(q, k, v, **lengths)
    for got, want in zip(with_gradient(merged), with_gradient(whole), strict=True):
        assert_close(got, want, 1e-2)
