"""Gradients on data with a mean, as real activations have, and float32 and float16 at any magnitude."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bench.accuracy import unfused
from pallas_attn import Tiles, Tuning, choose_implementation, dot_product_attention
from tests.support.compare import LEARNED, assert_close, attend, normal, qkv, runs
from tests.support.options import OPTIONS, options_for

slow = pytest.mark.slow
TF32 = 1.2e-3  # Dense attention in TF32 errs by about half of this on Gaussian inputs, and in bfloat16 by thrice.


def pulled(f, x, d_out):
    """The output and the gradient of each of `x`, by name."""

    @jax.jit
    def step(x, d_out):
        out, pull = jax.vjp(f, x)
        return pull(d_out.astype(out.dtype))[0] | {"out": out}

    return jax.tree.map(lambda a: np.asarray(a, np.float64), step(x, d_out))


def ours(implementation, x, d_out, **options):
    return pulled(lambda x: attend(x, implementation=implementation, precision="default", **options), x, d_out)


def truth(x, d_out, **options):
    wide = {name: a.astype(np.float32) for name, a in x.items()}
    return pulled(lambda x: attend(x, implementation="reference", **options), wide, d_out)


def error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


@pytest.mark.parametrize(
    ("dtype", "shape", "tiles"),
    [
        pytest.param("bfloat16", {"T": 72, "S": 264}, Tiles(), marks=pytest.mark.quick),
        pytest.param("bfloat16", {"T": 72, "S": 264, "D": 128}, Tiles(), marks=slow),
        pytest.param("bfloat16", {"T": 16, "S": 520}, Tiles(splits=2), marks=slow),
        pytest.param("float16", {"T": 72, "S": 264, "D": 48}, Tiles(), marks=slow),
    ],
    ids=["small head", "large head", "split keys", "float16"],
)
def test_with_a_mean_gradients_are_as_accurate_as_unfused_attention(every, dtype, shape, tiles):
    q, k, v = qkv(dtype=dtype, **shape)
    x, d_out = {"q": q, "k": (k + 8).astype(k.dtype), "v": (v + 8).astype(v.dtype)}, normal(9, *q.shape, dtype=dtype)
    got, plain, want = (
        ours(every, x, d_out, tuning=Tuning(forward=tiles)),
        pulled(lambda x: unfused(x["q"], x["k"], x["v"]), x, d_out),
        truth(x, d_out),
    )
    for name in "qkv":
        assert error(got[name], want[name]) <= 1.5 * error(plain[name], want[name]), name


def test_one_hot_weights_send_nothing_to_queries_and_keys(implementation):
    _, k, v = qkv(T=72, D=64)
    k = (k * 1000).astype(k.dtype)
    got = ours(implementation, {"q": k, "k": k, "v": v}, normal(9, *k.shape))
    np.testing.assert_array_equal(got["out"], v.astype(np.float64))
    assert max(abs(got[name]).max() for name in "qk") <= 0.04  # From the rounded output alone it would be about 20.


def test_training_does_not_change_the_output(implementation):
    q, k, v = qkv(T=72)
    f = lambda q: dot_product_attention(q, k, v, is_causal=True, implementation=implementation)
    np.testing.assert_array_equal(jax.vjp(f, q)[0], f(q))


@slow
def test_float16_does_not_underflow_on_a_long_row(implementation):
    q, k, v = qkv(T=8, S=1024, dtype="float16")
    x, d_out = {"q": q, "k": k, "v": v}, normal(9, *q.shape, dtype="float16") / 4096  # dS is near 1e-6.
    x["k"], x["q"] = k * 64, q / 64  # So that dQ itself is within range.
    assert error(ours(implementation, x, d_out)["q"], truth(x, d_out)["q"]) <= 1e-3


def assert_tf32(got, want):
    for name, value in want.items():
        peak = abs(value).max()
        assert_close(got[name] / peak, value / peak, TF32, name)


@pytest.mark.parametrize(
    "sizes",
    [(1e-8, 1e8, 1e-9, 1), pytest.param((1, 1, 1, 1e-12), marks=slow), pytest.param((1, 1, 1e9, 1e9), marks=slow)],
    ids=str,
)
def test_float32_at_any_magnitude(every, sizes):
    *tensors, d_out = (
        a * np.float32(n)
        for a, n in zip((*qkv(T=72, dtype="float32"), normal(9, 1, 72, 1, 32, dtype="float32")), sizes, strict=True)
    )
    x = dict(zip("qkv", tensors, strict=True))
    assert_tf32(ours(every, x, d_out), truth(x, d_out))


@slow
@pytest.mark.parametrize("rule", ["future", "padding", "bias"])
def test_huge_hidden_tokens_cost_float32_nothing(implementation, rule):
    (q, k, v), d_out = qkv(T=200, dtype="float32"), normal(9, 1, 200, 1, 32, dtype="float32")
    options = {"future": {"is_causal": True}, "padding": {"segment_ids": runs((0, 150), (-1, 50))[None]}, "bias": {}}[
        rule
    ]
    x = {"q": q, "k": k, "v": v} | (
        {"bias": np.float32(np.where(np.arange(200) < 150, 0, -np.inf))} if rule == "bias" else {}
    )
    d_out[:, 150:] = 0
    want = truth(x, d_out, **options)
    k[:, 150:] *= 1e6
    v[:, 150:] *= 1e15
    got = ours(implementation, x, d_out, **options)
    assert_tf32(*({name: a[name][:, :150] for name in ("out", *"qkv")} for a in (got, want)))


@slow
def test_float32_with_every_option(every):
    q, k, v = qkv(B=2, T=75, S=141, H=2, K=1, dtype="float32")
    options = options_for([name for name in OPTIONS if name not in ("lse", "reproducible")], q, k)
    x = {"q": q, "k": k, "v": v} | {
        name: options.pop(name).astype(np.float32) for name in (*LEARNED, "scale") if name in options
    }
    d_out = normal(9, *q.shape, dtype="float32")
    got, want = ours(every, x, d_out, **options), truth(x, d_out, **options)
    for name, value in want.items():  # Sums of terms that cancel are measured against the terms, as `check` does.
        floor = 0 if value.size > 1000 else np.linalg.norm(want["k"]) * {"slopes": 47, "scale": 27}.get(name, 1)
        assert_close(got[name], value, TF32, name, floor)


def test_precision_chooses_as_it_does_for_a_matmul(kernel):
    x = qkv(dtype="float32")
    with jax.default_matmul_precision("highest"):
        assert choose_implementation(*x).name == "xla"
        assert choose_implementation(*qkv()).name == kernel
        for precision in ("default", "tensorfloat32", jax.lax.Precision.HIGH, jax.lax.DotAlgorithmPreset.TF32_TF32_F32):
            assert choose_implementation(*x, precision=precision).name == kernel
    for precision in ("float32", ("default", "highest"), "BF16_BF16_F32_X6"):
        assert choose_implementation(*x, precision=precision).name == "xla"
    with pytest.raises(ValueError, match="precision"):
        dot_product_attention(*x, precision="best")


def test_a_new_scale_does_not_compile_again(caplog):
    x = qkv(T=8)
    dot_product_attention(*x, scale=0.3)
    with jax.log_compiles():
        got = dot_product_attention(*x, scale=0.7)
    assert "Compiling" not in caplog.text
    assert_close(got, dot_product_attention(*x, scale=0.7, implementation="reference"), 7e-3)


@slow
def test_a_default_flax_layer_trains_through_the_kernels_like_the_stock_one(kernel):
    from flax import nnx

    from pallas_attn import flax_attention_fn

    x, targets = normal(0, 2, 1, 72, 64, dtype="float32")

    def losses(**options):
        layer = nnx.MultiHeadAttention(2, 64, decode=False, rngs=nnx.Rngs(0), **options)
        step = nnx.jit(nnx.value_and_grad(lambda layer: jnp.square(layer(x) - targets).mean()))
        for _ in range(3):
            loss, gradients = step(layer)
            nnx.update(layer, jax.tree.map(lambda p, g: p - 5 * g, nnx.state(layer, nnx.Param), gradients))
            yield loss

    want = list(losses())
    with jax.default_matmul_precision("default"):
        got = list(losses(attention_fn=flax_attention_fn(implementation=kernel)))
    assert want[-1] < 0.95 * want[0]
    np.testing.assert_allclose(got, want, rtol=1e-4)


@slow
@pytest.mark.parametrize("hidden", ["queries that see only a sink", "a document without queries"])
def test_float32_gradients_ignore_huge_tokens_that_take_no_part(kernel, hidden):
    (q, k, v), d_out = qkv(T=72, dtype="float32"), normal(9, 1, 72, 1, 32, dtype="float32")
    x, ids = {"q": q, "k": k, "v": v, "sinks": np.float32([0.5])}, runs((0, 30), (2, 30), (1, 12))[None]
    is_sink = "sink" in hidden
    options = {"query_seq_lengths": np.array([60])} if is_sink else {"segment_ids": (ids // 2 * 2, ids)}
    want = truth(x, d_out, **options)
    (q if is_sink else k)[:, 60:] = 1e12
    assert_tf32(ours(kernel, x, d_out, **options), {name: want[name] for name in ("out", *"qkv")})


@slow
def test_float32_weights_sum_to_one_at_large_scores_from_small_keys(kernel):
    q, k, v = qkv(T=72, dtype="float32")
    got = ours(kernel, {"q": q * np.float32(1e9), "k": k / 100, "v": v}, np.ones_like(q))
    np.testing.assert_allclose(got["v"].sum(1), 72, rtol=0.01)
