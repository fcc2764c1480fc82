"""Each form that a peer is given computes its workload."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from bench import peers
from bench.peers import libraries
from tests.benchmark.small import SMALL, assert_computes_the_workload, cases

# One workload of each kind.
NAMES = ["multi-query", "packed", "packed-bias", "alibi", "relative", "window", "window-cap", "window-two-sided"]
NAMES += ["bert-512", "vit-197", "swin", "decode-1", "decode-4", "step-decoder", "step-t5"]
NAMES += [name for name in SMALL if name.startswith("function-")]


def forms_of(*names, leaving_out=()):
    pairs = {(name, form): None for name in NAMES for peer in names for form in peers.forms_for(peer, SMALL[name])}
    return [(name, form) for name, form in pairs if name not in leaving_out]


def test_every_form_suits_some_workload():
    suited = {form for peer in peers.IN_JAX for w in SMALL.values() for form in peers.forms_for(peer, w)}
    assert suited == peers.FORMS.keys()


QUICK = [("window-two-sided", form) for form in ("shifted", "shifted, dense", "chunked")]
QUICK += [("alibi", "bias on keys"), ("decode-4", "folded"), ("decode-4", "folded, merged"), ("swin", "padded")]
QUICK += [("function-prefix", "two calls"), ("function-2d", "chunked"), ("function-gate", "bias on keys")]


@pytest.mark.parametrize("case", cases(forms_of(*peers.PUBLIC, leaving_out=["window-cap"]), quick=QUICK))
def test_a_form_around_jax_nn(case):
    name, form = case
    assert_computes_the_workload(SMALL[name], peers.attention(peers.library(peers.JAX_NN, SMALL[name]), form), 1e-4)


@pytest.mark.parametrize("case", cases(forms_of(peers.TOKAMAX, leaving_out=["step-decoder", "step-t5"]), quick=[]))
def test_a_form_around_tokamax(case):
    pytest.importorskip("tokamax")
    name, form = case
    assert_computes_the_workload(SMALL[name], peers.attention(functools.partial(libraries.tokamax, "xla"), form), 1e-4)


def documented_cudnn(q, k, v, bias, q_lengths, k_lengths, q_offsets, k_offsets, _, __, score_args, *settings):
    """Stands in for the library itself, below JAX's checks of the arguments, and does what JAX documents."""
    scale, _, _, (has_bias, _), mask_type, layout, window, score_mod, version, returns_lse = settings
    cudnn.check_is_flash_attention(q, k, v, layout, version, bias is not None, is_training=q.shape[1] == k.shape[1])
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = scale * jnp.einsum("bthd,bshd->bhts", q, k, preferred_element_type=jnp.float32) + (bias if has_bias else 0)
    scores = score_mod(scores, *score_args) if score_mod else scores
    i, j = np.arange(q.shape[1])[:, None], np.arange(k.shape[1])
    is_causal = mask_type in (cudnn.MaskType.CAUSAL, cudnn.MaskType.PADDING_CAUSAL)
    assert is_causal or not window
    visible = ((j <= i) | (not is_causal)) & (j > i - (window or len(i)))
    if q_offsets.size:
        start, end = (x[:, :, None, None] for x in (q_offsets[:, :-1], q_offsets[:, :-1] + q_lengths))
        visible = visible & ((start <= i) & (i < end) & (start <= j) & (j < end)).any(1, keepdims=True)
    elif cudnn.has_padding(mask_type):
        visible = visible & (j < k_lengths[:, None, None, None])
    scores = jnp.where(visible, scores, -1e30)
    out = jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores), v).astype(q.dtype)
    return (out, jax.nn.logsumexp(scores, -1)) if returns_lse else out


LEFT_OUT = [
    ("swin", peers.CUDNN, peers.DIRECT),  # Refused, like the next three.
    ("vit-197", peers.CUDNN, peers.DIRECT),
    ("window-cap", peers.CUDNN, peers.DIRECT),
    ("window-cap", peers.CUDNN, "chunked"),
    ("packed-bias", peers.PRIVATE_CUDNN, "packed layout"),  # JAX does not say how this layout indexes a bias.
]
CUDNN_CASES = [
    (name, peer, form)
    for peer in (peers.CUDNN, peers.PRIVATE_CUDNN)
    for name, form in forms_of(peer, leaving_out=["step-decoder", "step-t5"])
    if (name, peer, form) not in LEFT_OUT
]
QUICK = [("alibi", peers.CUDNN, "bias in heads"), ("packed", peers.PRIVATE_CUDNN, "packed layout")]


@pytest.fixture
def with_cudnn(monkeypatch):
    if jax.default_backend() != "gpu":
        monkeypatch.setattr(cudnn, "_dot_product_attention", documented_cudnn)
        monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91900)
        monkeypatch.setattr(cudnn, "check_compute_capability", lambda capability: True)


@pytest.mark.parametrize("case", cases(CUDNN_CASES, quick=QUICK))
def test_a_form_for_cudnn(case, with_cudnn):
    name, peer, form = case
    w = dataclasses.replace(SMALL[name], dtype="bfloat16", size=32)
    assert_computes_the_workload(w, peers.attention(peers.library(peer, w), form), 2e-2)


def test_alibi_in_the_heads_keeps_its_precision_far_along_a_row():
    w = dataclasses.replace(
        SMALL["alibi"], batch=1, tokens=1024, heads=8, key_heads=8, dtype="bfloat16", backward=False
    )
    assert_computes_the_workload(w, peers.attention(peers.library(peers.JAX_NN, w), "bias in heads"), 7e-3)
