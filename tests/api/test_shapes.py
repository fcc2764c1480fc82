"""Lengths, head sizes, groups, dtypes and broadcasting."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_attn
from pallas_attn import Tiles, Tuning
from tests.support.compare import assert_close, check, normal, qkv
from tests.support.options import options_for


@pytest.mark.parametrize(("T", "S"), [(1, 1), (131, 67), (9, 259)])
def test_a_bias_at_odd_lengths(every, T, S):
    check(every, *qkv(T=T, S=S), bias=normal(3, T, S, dtype="float32"))


@pytest.mark.parametrize(("D", "Dv"), [(40, 16), (128, 128), (256, 256)])
def test_head_sizes(every, D, Dv):
    check(every, *qkv(D=D, Dv=Dv), is_causal=True)


@pytest.mark.parametrize(
    ("D", "Dv"), [(1, 1), (16, 16), (48, 48), (72, 72), (96, 96), (64, 256), (160, 160), (192, 128)]
)
def test_more_head_sizes(native, D, Dv):
    check(native, *qkv(T=333, H=2, K=1, D=D, Dv=Dv), is_causal=True, key_value_seq_lengths=np.array([300]))


@pytest.mark.parametrize("splits", [1, 2])
def test_a_group_summed_in_one_block_or_split(every, splits):
    check(every, *qkv(T=72, H=4, K=1), tuning=Tuning(backward=Tiles(splits=splits)))


def test_float16(implementation):
    check(implementation, *qkv(dtype="float16"), bias=normal(3, 136, 136, dtype="float16"))


def test_8_bit_floats_are_computed_in_bfloat16():
    q, k, v = qkv(T=2048, dtype="float8_e4m3fn")
    out, pull = jax.vjp(lambda v: pallas_attn.dot_product_attention(np.zeros_like(q), k, v), v)
    (d_value,) = pull(jnp.ones_like(out))
    assert out.dtype == d_value.dtype == v.dtype
    np.testing.assert_array_equal(d_value.astype(np.float32), 1)  # Each of its 2048 terms is zero in 8 bits.


def test_float32_is_accurate_to_float32():
    check("xla", *qkv(T=600, H=2, dtype="float32"), bias=normal(3, 600, 600, dtype="float32"), is_causal=True)


def test_a_batch_that_a_cpu_takes_in_uneven_chunks():
    q, k, v = qkv(B=5, T=256, H=3, K=1, D=8, dtype="float32")
    check("xla", q, k, v, **options_for(["causal", "segments", "lengths", "sinks", "dropout", "lse"], q, k))


@pytest.mark.parametrize("shape", list(itertools.product((1, 2), (1, 3), (1, 137), (1, 150))), ids=str)
def test_every_broadcast_of_a_bias_and_a_mask(native, shape):
    mask = np.random.default_rng(0).random(shape) < 0.8
    check(native, *qkv(B=2, T=137, S=150, H=3), bias=normal(3, *shape, dtype="float32"), mask=mask)


@pytest.mark.parametrize("shape", [(2, 1, 1, 24, 24), (3, 1, 24, 24)], ids=str)
def test_a_bias_shared_along_some_batch_axes(implementation, shape):
    check(implementation, *(x.reshape(2, 3, 24, 1, 32) for x in qkv(B=6, T=24)), bias=normal(3, *shape))


def test_no_batch_axis(native):
    check(native, *(x[0] for x in qkv(H=2)), segment_ids=np.arange(136) // 50, key_value_seq_lengths=120)


@pytest.mark.parametrize(("B", "T", "S"), [(0, 8, 8), (1, 0, 8), (1, 8, 0)])
def test_empty_inputs(implementation, B, T, S):
    assert not check(implementation, *qkv(B, T, S))["out"].any()


def test_a_shared_gradient_is_summed_before_it_is_rounded(native):
    def d_bias(rows):
        q, k, v = (jnp.repeat(x, rows, 0) for x in qkv(T=16))
        loss = lambda bias: (pallas_attn.dot_product_attention(q, k, v, bias, implementation=native) * q).sum()
        return jax.grad(loss)(normal(3, 16, 16)).astype(np.float32)

    assert_close(d_bias(700), 700 * d_bias(1), 7e-3)


def test_64_bit_mode(native):
    options = {"segment_ids": np.arange(72)[None] // 30, "key_value_seq_lengths": np.array([65]), "is_causal": True}
    with jax.enable_x64():
        check(native, *qkv(T=72), table=normal(3, 1, 9, dtype="float32"), **options)
