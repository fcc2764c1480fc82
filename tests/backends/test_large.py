"""Sizes at which indices overflow, grids run out and races show."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_attn import dot_product_attention
from tests.support.compare import LEARNED, assert_close, attend, check, qkv
from tests.support.options import options_for

on_each_kernel = pytest.mark.parametrize("every", ["hopper", "ampere"], indirect=True)


def test_one_head_of_32k_tokens_trains_within_2_gb_on_xla():
    x = jax.ShapeDtypeStruct((1, 32768, 1, 128), jnp.float32)
    step = jax.grad(lambda *x: dot_product_attention(*x, is_causal=True, implementation="xla").sum(), (0, 1, 2))
    assert jax.jit(step).lower(x, x, x).compile().memory_analysis().temp_size_in_bytes < 2**28


@pytest.mark.slow
def test_the_self_check_passes_without_flax(pytestconfig):
    code = "import runpy, sys; sys.modules['flax'] = None; runpy.run_module('pallas_attn', run_name='__main__')"
    run = subprocess.run([sys.executable, "-c", code], cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert (run.returncode, run.stdout.count(" ok\n")) == (0, 5), run.stderr


@pytest.mark.gpu
@on_each_kernel
def test_long_packed_rows(every):
    q, k, v = qkv(T=70_000, H=4, K=2, D=128)
    ids = np.cumsum(np.random.default_rng(0).random((1, 70_000)) < 1e-3, axis=1)
    check(every, q, k, v, oracle="xla", segment_ids=ids, is_causal=True, **options_for(["relative"], q, k))


@pytest.mark.gpu
@on_each_kernel
@pytest.mark.parametrize("shape", [{"B": 70_000}, {"H": 70_000}], ids=["rows", "heads"])
def test_more_than_a_grid_axis_holds(every, shape):
    check(every, *qkv(T=8, D=16, **shape), is_causal=True)


@pytest.mark.gpu
@on_each_kernel
def test_more_than_2_to_the_31_elements(every):
    if jax.devices()[0].memory_stats()["bytes_limit"] < 40e9:
        pytest.skip("needs 40 GB")
    q, k, v = qkv(T=256, H=32, K=1, D=128)

    def last_rows(rows):
        loss = lambda *x: jnp.square(dot_product_attention(*x, is_causal=True, implementation=every)).sum()
        step = jax.jit(jax.grad(loss, (0, 1, 2)), donate_argnums=0)
        return [x[-1] for x in step(*(jnp.repeat(x, rows, 0) for x in (q, k, v)))]

    for got, want in zip(last_rows(2**31 // q.size + 8), last_rows(1), strict=True):
        assert_close(got, want, 7e-3)


@pytest.mark.gpu
@on_each_kernel
@pytest.mark.parametrize("reproducible", [False, True])
def test_many_repeats_agree(every, reproducible):
    q, k, v = qkv(B=6, T=1500, H=8, K=2, D=64)
    options = options_for(["causal", "segments", "lengths", "bias", "key bias", "relative", "alibi", "sinks"], q, k)
    x = jax.device_put({"q": q, "k": k, "v": v} | {name: options.pop(name) for name in LEARNED})

    @jax.jit
    def step(x):
        out, pull = jax.vjp(lambda x: attend(x, implementation=every, reproducible=reproducible, **options), x)
        return {"out": out} | pull(out)[0]

    first = step(x)
    change = jax.jit(lambda a, b: jax.tree.map(lambda a, b: abs(a - b).max() / abs(a).max(), a, b))
    for changes in jax.device_get([change(first, step(x)) for _ in range(200)]):
        assert changes.pop("out") == 0
        assert max(changes.values()) <= (0 if reproducible else 2**-7)
