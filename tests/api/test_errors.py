import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_attn
from pallas_attn import ALiBi, RelativeBias, dot_product_attention
from pallas_attn.backends import dispatch
from tests.support.compare import qkv

Q, K, V = qkv(B=2, T=8, H=4, K=2)
CROSS = {"key": K[:, :6], "value": V[:, :6]}
MISTAKES = [
    ("must divide", {"query": Q[:, :, :3]}),
    ("share a dtype", {"key": K.astype(np.float32)}),
    ("query must have a float", {"query": np.ones(Q.shape, int)}),
    ("same batch axes", {"query": Q[:1]}),
    ("value must have as many", {"value": V[:, :6]}),
    ("head size", {"key": K[..., :8]}),
    ("query_offset", CROSS | {"is_causal": True}),
    ("query_offset", CROSS | {"local_window_size": 2}),
    ("query_offset", CROSS | {"bias": ALiBi.standard(4)}),
    ("query_offset must have an integer", {"query_offset": 1.0}),
    ("as mask", {"bias": np.ones((8, 8), bool)}),
    ("bias has shape", {"bias": np.ones((3, 8, 8))}),
    ("tuple", {"bias": [np.ones((8, 8))] * 4}),
    ("slopes", {"bias": ALiBi.standard(2)}),
    ("table", {"bias": RelativeBias(np.ones((4, 6)))}),
    ("mask must be boolean", {"mask": np.ones((8, 8))}),
    ("mask has shape", {"mask": np.ones((2, 8), bool)}),
    ("segment_ids must be a pair", CROSS | {"segment_ids": np.zeros((2, 8), int)}),
    ("segment_ids must have shape", {"segment_ids": np.zeros((2, 1), int)}),
    ("segment_ids must have an integer", {"segment_ids": np.ones((2, 8), bool)}),
    ("key_value_seq_lengths has shape", {"key_value_seq_lengths": np.array([1, 2, 3])}),
    ("local_window_size", {"local_window_size": (-1, 0)}),
    ("is_causal", {"is_causal": "no"}),
    ("scale", {"scale": np.ones(4)}),
    ("scale", {"scale": "0.1"}),
    ("logits_soft_cap", {"logits_soft_cap": 0.0}),
    ("sinks", {"sinks": np.ones(2)}),
    ("dropout_rate", {"dropout_rate": 10}),
    ("dropout_rng", {"dropout_rate": 0.1}),
    ("dropout_rng", {"dropout_rate": 0.1, "dropout_rng": jax.random.split(jax.random.key(0))}),
    ("implementation", {"implementation": "cudnn"}),
    ("tuning", {"tuning": (128, 128)}),
]


@pytest.mark.parametrize(("cause", "arguments"), MISTAKES, ids=[cause for cause, _ in MISTAKES])
def test_a_mistake_names_its_cause(cause, arguments):
    with pytest.raises((ValueError, TypeError), match=cause):
        dot_product_attention(**{"query": Q, "key": K, "value": V} | arguments)


@pytest.mark.parametrize(("cause", "shape"), [("precision", {"dtype": "float32"}), ("256", {"D": 584})])
def test_a_named_kernel_refuses_what_it_cannot_run(cause, shape):
    with pytest.raises(NotImplementedError, match=cause):
        dot_product_attention(*qkv(**shape), precision="highest", implementation="hopper")


def test_a_named_kernel_refuses_gradients_of_heads_that_it_only_decodes():
    q, k, v = qkv(T=24, D=272)
    loss = lambda q: dot_product_attention(q, k, v, implementation="ampere").astype("float32").sum()
    with pytest.raises(NotImplementedError, match="256"):
        jax.jit(jax.grad(loss)).trace(q).lower(lowering_platforms=("cuda",))


def test_a_named_kernel_refuses_a_cpu():
    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(NotImplementedError, match="H100"):
        dot_product_attention(*qkv(T=11), implementation="hopper")


def test_leaving_the_kernels_on_a_gpu_warns_once(recwarn):
    dispatch._warn_once.cache_clear()
    for length in (24, 32):
        with jax.default_matmul_precision("highest"):
            jax.jit(dot_product_attention).trace(*qkv(T=length, dtype="float32")).lower(lowering_platforms=("cuda",))
    assert ["float32" in str(warning.message) for warning in recwarn] == [True]


def test_the_choice_can_be_asked_for(kernel):
    like = jax.ShapeDtypeStruct((2, 4096, 8, 64), jnp.bfloat16)
    assert pallas_attn.choose_implementation(like, like, like, is_causal=True, scale=0.1).name == kernel
    name, reason = pallas_attn.choose_implementation(*qkv(dtype="float32"), precision="highest")
    assert (name, "float32" in reason) == ("xla", True)
