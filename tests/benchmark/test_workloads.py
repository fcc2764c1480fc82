import functools

import jax
import numpy as np
import pytest
from flax import linen

from bench import workloads
from pallas_attn import dot_product_attention
from tests.benchmark.small import SMALL, assert_computes_the_workload, cases, reference
from tests.support.compare import assert_close

DISTINCT = [name for name in SMALL if not name.endswith(("-forward", "-baseline", "-256", "-128k", "257-float32"))]


@pytest.mark.parametrize("name", cases(DISTINCT, quick=["sinks-residual", "paged-int8-4"]))
def test_each_workload_runs(name):
    assert_computes_the_workload(SMALL[name], functools.partial(dot_product_attention, implementation="xla"), 1e-4)


@pytest.mark.parametrize(
    "name", ["dense-64", "packed", "window-two-sided", "bert-512", "decode-4", "function-images", "function-2d"]
)
def test_useful_work_counts_the_visible_scores(name):
    w = SMALL[name]
    lse = jax.jit(lambda x: reference(0 * x["q"], x["k"], x["v"], **w.options(x) | {"return_residual": True})[1])
    assert w.visible_pairs() == np.exp(lse(jax.jit(w.inputs)())[..., 0]).round().sum()


def test_the_masks_are_those_of_their_models():
    def visible(name, query):
        w = next(w for w in workloads.GPU if w.name == name)
        x = {name: np.asarray(a) for name, a in w.small_inputs().items()}
        return np.flatnonzero(w.mask_rule(x).visible(0, query(x), np.arange(w.tokens))), x

    keys, x = visible("function-prefix", lambda x: 5)
    assert list(keys) == list(range(x["prefix"][0]))
    keys, x = visible("function-images", lambda x: np.argmax(x["images"][0] == 1))
    assert list(keys) == list(range(np.argmax(x["images"][0] == 1) + 256))
    keys, _ = visible("function-2d", lambda x: 20 * 64 + 1)
    assert list(keys) == [row * 64 + column for row in range(14, 27) for column in range(8)]


@pytest.mark.parametrize("name", ["int8-1", "float8-1"])
def test_an_8_bit_cache_holds_the_keys_in_half_the_bytes(name):
    w = SMALL[name]
    assert_close(jax.jit(w.inputs)()["k"], jax.jit(w.for_peers().inputs)()["k"], 0.04)
    real = next(w for w in workloads.GPU if w.name == name)
    assert real.useful_work()[0] / real.for_peers().useful_work()[0] == pytest.approx((128 + 4) / 256)


def test_names_are_unique():
    for listed in (workloads.GPU, workloads.CPU):
        assert len({w.name for w in listed} - {""}) == len(listed)


@pytest.mark.slow
def test_the_flax_step_with_jax_nn_is_the_stock_encoder():
    w = SMALL["step-flax-float32"]
    weights, batch = w.model_and_batch()
    stock = jax.jit(w.encoder(linen.dot_product_attention).apply)(weights, batch["inputs"])
    assert stock.dtype == np.float32
    assert_close(w.loss(jax.nn.dot_product_attention)(weights, batch), np.square(stock - batch["targets"]).mean(), 1e-5)
