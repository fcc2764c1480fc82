"""The reference, against things that share no code with it. Every other implementation is held to the reference."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import pallas_attn
from tests.support.compare import assert_close, attend, normal, qkv


def test_it_matches_loops_over_the_definition():
    B, T, S, H, K, cap, offset = 2, 5, 9, 4, 2, 3.0, [3, 1]
    q, k, v = qkv(B, T, S, H, K, D=4, Dv=3, dtype="float32")
    shapes = {"bias": (H, T, S), "slopes": (H,), "table": (H, 5), "sinks": (H,)}
    x = {name: normal(i + 3, *shape, dtype="float32") for i, (name, shape) in enumerate(shapes.items())}
    mask = np.random.default_rng(0).random((B, 1, T, S)) < 0.8
    ids = np.array([[0, 0, 1, -1, 0], [2, 2, 2, 2, 5]]), np.array([[0, 1, 0, 0, 1, -1, -1, 0, 0], [2] * 9])
    out, lse = attend(
        x | {"q": q, "k": k, "v": v}, mask=mask, segment_ids=ids, query_offset=np.array(offset), scale=0.7,
        local_window_size=(3, 1), query_seq_lengths=[5, 3], key_value_seq_lengths=[7, 9], logits_soft_cap=cap,
        return_residual=True, implementation="reference",
    )  # fmt: skip
    for b, i, h in np.ndindex(B, T, H):
        total, weighted = math.exp(x["sinks"][h]), np.zeros(3)
        for j in range([7, 9][b] if i < [5, 3][b] else 0):
            d = j - i - offset[b]
            if mask[b, 0, i, j] and ids[0][b, i] == ids[1][b, j] >= 0 and -3 <= d <= 1:
                score = cap * math.tanh(0.7 * q[b, i, h] @ k[b, j, h // 2] / cap) + x["bias"][h, i, j]
                weight = math.exp(score - x["slopes"][h] * abs(d) + x["table"][h, 2 + max(-2, min(d, 2))])
                total, weighted = total + weight, weighted + weight * v[b, j, h // 2]
        np.testing.assert_allclose(out[b, i, h], weighted / total, atol=1e-5)
        np.testing.assert_allclose(lse[b, i, h], math.log(total), atol=1e-5)


@pytest.mark.parametrize("name", ["reference", "xla"])
def test_gradients_match_finite_differences_in_float64(name):
    with jax.enable_x64():
        x = dict(zip("qkv", qkv(T=6, H=2, K=1, D=3, dtype="float64"), strict=True))
        shapes = {"bias": (6, 6), "other_bias": (2, 6, 1), "slopes": (2,), "table": (2, 3), "sinks": (2,), "scale": ()}
        x |= {n: normal(i + 3, *shape, dtype="float64") for i, (n, shape) in enumerate(shapes.items())}
        f = jax.jit(lambda x: attend(x, is_causal=True, logits_soft_cap=2.0, implementation=name))
        assert f(x).dtype == jnp.float64
        check_grads(f, (jax.tree.map(jnp.asarray, x),), order=1, modes=["rev"], eps=1e-6, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("options", [{}, {"is_causal": True, "local_window_size": (7, 0)}, {"local_window_size": 3}])
def test_it_matches_jax_nn(options):
    x = *qkv(B=2, T=20, H=4, K=2, dtype="float32"), normal(3, 1, 4, 20, 20, dtype="float32")
    got = pallas_attn.dot_product_attention(*x, implementation="reference", **options)
    assert_close(got, jax.nn.dot_product_attention(*x, **options), 1e-5)


@pytest.mark.parametrize(
    "arguments",
    [
        {"query_seq_lengths": np.int32([4]), "key_value_seq_lengths": np.int32([3])},
        {"mask": np.tri(6, dtype=bool)[None, None], "bias": normal(3, 1, 2, 6, 6, dtype="float32")},
        {"key": normal(4, 1, 6, 2, 8, dtype="float32")},
        {"is_causal": 1, "scale": np.float32([0.5])},
        {"is_causal": None, "local_window_size": (jnp.int32(2), np.int64(0))},
    ],
    ids=lambda arguments: ",".join(arguments),
)
def test_unbatched_and_loosely_typed_calls_written_for_jax_nn(arguments):
    q, k, v = (x[0] for x in qkv(T=6, H=2, K=2, D=8, dtype="float32"))
    call = {"query": q, "key": k, "value": v} | arguments
    assert_close(pallas_attn.dot_product_attention(**call), jax.nn.dot_product_attention(**call), 1e-5)
