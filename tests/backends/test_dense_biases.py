"""The ways in which the kernels save bytes on a dense bias: bundles, and a pass of its own for the gradient."""

import jax
import numpy as np
import pytest

from pallas_attn import Tiles, Tuning, dot_product_attention
from tests.support.compare import assert_close, check, normal, qkv
from tests.support.options import options_for

slow = pytest.mark.slow


def bundled(members, **backward):
    return Tuning(forward=Tiles(bundle=members), backward=Tiles(bundle=members, bias_pass=False, **backward))


@pytest.mark.parametrize(
    ("B", "members", "names", "fused"),
    [
        (2, 2, [], True),
        pytest.param(5, 2, ["segments", "key bias", "causal"], True, marks=slow),
        pytest.param(9, 4, ["mask", "dropout", "scale"], False, marks=slow),
    ],
)
def test_bundles_share_a_bias_and_add_up_its_gradient(kernel, B, members, names, fused):
    q, k, v = qkv(B=B, T=72, S=136)
    check(kernel, q, k, v, tuning=bundled(members, fused=fused), **options_for(["bias", *names], q, k))


@slow
def test_a_bundle_visits_tiles_that_one_member_has_not_filled(kernel):
    q, k, v = qkv(B=2, T=72, S=264, H=2, K=1)
    k[0, 37:] = v[0, 37:] = np.nan
    options = {"bias": normal(3, 2, 72, 264), "key_value_seq_lengths": np.array([37, 264])}
    check(kernel, q, k, v, tuning=bundled(2, splits=1), **options)


@slow
@pytest.mark.parametrize("shape", [(2, 1, 1, 24, 24), (1, 2, 1, 24, 24)], ids=str)
def test_bundles_do_not_straddle_two_biases(kernel, shape):
    tensors = (x.reshape(2, 2, 24, 1, 32) for x in qkv(B=4, T=24, dtype="float16"))
    check(kernel, *tensors, bias=normal(3, *shape), tuning=bundled(4))


@pytest.mark.parametrize(
    ("shape", "dtype", "names"),
    [
        ((1, 2), "bfloat16", ["causal"]),
        pytest.param((2, 1), "float32", ["segments", "lengths", "relative", "cap"], marks=slow),
        pytest.param((2, 2), "float16", ["offset", "dropout", "key bias"], marks=slow),
    ],
)
def test_a_pass_of_its_own_for_the_gradient(kernel, shape, dtype, names):
    q, k, v = qkv(B=2, T=136, S=72, H=2, K=1)
    bias, tuning = normal(3, *shape, 136, 72, dtype=dtype), Tuning(backward=Tiles(bias_pass=True))
    check(kernel, q, k, v, bias=bias, tuning=tuning, **options_for(names, q, k))


@slow
def test_under_vmap_a_bundle_does_not_add_up_the_gradients_of_two_elements(kernel):
    tensors, bias = [x.reshape(2, 3, 24, 1, 32) for x in qkv(B=6, T=24)], normal(3, 24, 24, dtype="float32")

    def d_bias(**options):
        loss = lambda bias, q, k, v: (dot_product_attention(q, k, v, bias, **options) * q).astype("float32").sum()
        return jax.vmap(jax.grad(loss), (None, 0, 0, 0))(bias, *tensors)

    assert_close(d_bias(implementation=kernel, tuning=bundled(2)), d_bias(implementation="reference"), 7e-3)


@slow
def test_a_bias_narrower_than_a_tile_gets_its_whole_gradient(kernel):
    check(kernel, *qkv(T=16), bias=normal(3, 16, 16))
