"""Paged, 8-bit and shared caches on the kernels, and the large heads of decoding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_attn import Paged, Quantized, RelativeBias, Tiles, Tuning, choose_implementation, dot_product_attention
from tests.support.compare import TOLERANCE, assert_close, normal, qkv

slow = pytest.mark.slow
LENGTHS = np.array([301, 20], np.int32)


def stored(x, page, eight_bits):
    """A cache with junk wherever nothing is in use, and the array that it stands for."""
    unused, meant = (np.arange(x.shape[1]) >= LENGTHS[:, None])[..., None, None], x.astype(np.float32)
    if eight_bits:
        scales = abs(meant).max(-1, keepdims=True) / 127
        values = np.round(meant / scales).astype(jnp.dtype(eight_bits))
        meant, junk = values.astype(np.float32) * scales, -128 if eight_bits == "int8" else np.nan
        x = Quantized(
            np.where(unused, junk, values.astype(np.float32)).astype(values.dtype), np.where(unused, np.nan, scales)
        )
    else:
        x = np.where(unused, np.nan, meant).astype(x.dtype)
    if page:
        table = np.random.default_rng(0).permutation(unused.size // page)
        pages = jax.tree.map(lambda a: a.reshape(-1, page, *a.shape[2:])[np.argsort(table)], x)
        x = Paged(pages, np.where(unused[:, ::page, 0, 0], -1, table.reshape(2, -1)))
    return x, meant


def assert_decodes(implementation, q, keys, values, **options):
    options |= {"is_causal": True, "query_offset": LENGTHS - q.shape[1], "key_value_seq_lengths": LENGTHS}
    (key, k), (value, v) = keys, values
    attend = jax.jit(lambda name, *x: dot_product_attention(*x, implementation=name, **options), static_argnums=0)
    got, want = attend(implementation, q, key, value), attend("reference", q.astype(np.float32), k, v)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert_close(
            np.nan_to_num(a.astype(np.float32), nan=np.nan, neginf=0),
            np.nan_to_num(b, neginf=0),
            TOLERANCE[q.dtype.name],
        )


@pytest.mark.parametrize(
    ("page", "eight_bits", "T", "dtype"),
    [
        pytest.param(16, "int8", 2, "bfloat16", marks=pytest.mark.quick),
        pytest.param(16, None, 1, "bfloat16", marks=slow),
        pytest.param(48, "float8_e4m3fn", 70, "float16", marks=slow),
        pytest.param(None, "float8_e5m2", 3, "bfloat16", marks=slow),
        pytest.param(8, "int8", 1, "bfloat16", marks=slow),  # Pages that are too small are gathered.
    ],
)
def test_pages_and_eight_bits(every, page, eight_bits, T, dtype):
    q, k, v = qkv(B=2, T=T, S=336, H=4, K=2, D=64, dtype=dtype)
    v = (v * np.exp(normal(5, 2, 336, 2, 1, dtype="float32"))).astype(v.dtype)
    assert_decodes(every, q, stored(k, page, eight_bits), stored(v, page, eight_bits))


@slow
def test_keys_and_values_stored_differently_with_every_option_of_decoding(every):
    (q, k, v), n = qkv(B=2, T=3, S=384, H=2, K=1, D=32), np.arange(384)
    values = np.round(v.astype(np.float32) * 20).astype(np.int8)
    assert_decodes(
        every,
        q,
        stored(k, 128, None),
        (Quantized(values, 0.05), values * np.float32(0.05)),
        bias=RelativeBias(normal(3, 2, 21, dtype="float32")),
        mask=lambda: (n + n[:3, None]) % 5 != 0,
        local_window_size=(200, 0),
        logits_soft_cap=3.0,
        sinks=np.float32([0, 2]),
        return_residual=True,
        tuning=Tuning(forward=Tiles(splits=2)),
    )


@slow
def test_keys_that_the_batch_shares(every):
    q, k, v = qkv(B=2, T=1, S=320, H=2, K=1)
    assert_decodes(every, q, *((x[:1], x[[0, 0]].astype(np.float32)) for x in (k, v)))


@slow
@pytest.mark.parametrize(("D", "Dv", "K"), [(512, 512, 2), (576, 512, 1)])
def test_large_heads(implementation, D, Dv, K):
    q, k, v = qkv(B=2, T=1, S=320, H=4, K=K, D=D, Dv=Dv)
    options = {"bias": normal(3, 4, 1, 320), "sinks": np.float32([0, 1, 2, 3]), "return_residual": True}
    assert_decodes(implementation, q, stored(k, 32, None), stored(v, 32, None), **options)


@slow
def test_wide_values_whose_halves_suit_no_copy_are_gathered(every):
    q, k, v = qkv(B=2, T=1, S=320, Dv=288)
    assert_decodes(every, q, stored(k, 16, None), stored(v, 16, "int8"))


def test_ampere_declines_pages_with_too_few_bytes(every):
    q, k, _ = qkv(B=2, T=1, S=320)
    cache, _ = stored(k, 16, "int8")
    if every == "ampere":
        with pytest.raises(NotImplementedError, match="do not fit"):
            choose_implementation(q, cache, cache, implementation=every)
    else:
        assert choose_implementation(q, cache, cache, implementation=every).name == every
