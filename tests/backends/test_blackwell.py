"""The paths of the Blackwell kernels. On a B200 the rest of the suite runs on them too."""

import itertools

import jax
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

import pallas_attn
from pallas_attn import Tiles, Tuning
from tests.support import interpreter
from tests.support.compare import check, normal, qkv, runs
from tests.support.options import OPTIONS, options_for

slow = pytest.mark.slow
on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU runs the kernels natively")


def test_two_scorers_and_one_backward_pass(blackwell):
    """The last queries have their greatest scores in the second step. dQ overwrites dP at this size."""
    q, k, v = qkv(T=136, D=128)
    k[:, 128:] = 2 * q[:, 128:]
    check(blackwell, q, k, v, is_causal=True)


@slow
@pytest.mark.parametrize("left_out", ["reproducible", "scale"])
def test_every_option_at_once(blackwell, left_out):
    q, k, v = qkv(B=2, T=139, S=141, H=2, K=1)
    check(blackwell, q, k, v, **options_for([name for name in OPTIONS if name != left_out], q, k))


@slow
def test_work_tiles_without_steps_give_zeros(blackwell):
    ids = runs((0, 100), (-1, 290))[None]
    got = check(blackwell, *qkv(T=390, H=2, K=1), segment_ids=ids, tuning=Tuning(backward=Tiles(splits=1, fused=True)))
    assert not any(x[:, 100:].any() for x in got.values())


@slow
def test_decoding_alternates_between_the_slots(blackwell):
    q, k, v = qkv(T=3, S=700, H=2, K=1)
    k[:, 650:] = v[:, 650:] = np.nan
    rules = {"is_causal": True, "query_offset": 647, "key_value_seq_lengths": np.array([650])}
    check(blackwell, q, k, v, slopes=np.float32([0.1, 0.01]), tuning=Tuning(forward=Tiles(splits=2)), **rules)


@slow
def test_one_pass_in_steps_of_64_queries(blackwell):
    check(blackwell, *qkv(T=136, D=128), bias=normal(3, 136, 136))


@slow
def test_the_narrowest_tiles(blackwell):
    check(blackwell, *qkv(T=72, D=256, dtype="float16"), bias=normal(3, 72, 72, dtype="float32"))


def test_a_default_call_names_it_and_does_not_use_it(monkeypatch):
    monkeypatch.setattr(interpreter.Target, "of", lambda *_: interpreter.CARDS["blackwell"])
    name, reason = pallas_attn.choose_implementation(*qkv())
    assert name == "ampere"
    assert "implementation='blackwell'" in reason


@pytest.mark.parametrize(("card", "reason"), [("hopper", "needs a B200 or B300"), ("blackwell", "do not fit")])
def test_it_says_why_it_declines(monkeypatch, card, reason):
    monkeypatch.setattr(interpreter.Target, "of", lambda *_: interpreter.CARDS[card])
    shapes = itertools.product((1, 2), (1, 2), [136], [136])
    biases = tuple(normal(3, *shape, dtype="float32") for shape in shapes)
    with pytest.raises(NotImplementedError, match=reason):
        pallas_attn.choose_implementation(*qkv(B=2, H=2, D=576, Dv=512), biases, implementation="blackwell")


@slow
@on_cpu
@pytest.mark.parametrize(("missing", "queries"), [("commit_tmem", 9), ("wait_load_tmem", 10)])
def test_the_interpreter_notices_a_missing_wait(monkeypatch, capsys, missing, queries):
    """Each case has a shape of its own, since what was traced for a shape is kept."""
    monkeypatch.setattr(plgpu, missing, lambda: None)
    with pytest.raises(Exception, match="RACE DETECTED"), interpreter.installed("blackwell", capsys):
        pallas_attn.dot_product_attention(*qkv(T=queries, S=64), implementation="blackwell").block_until_ready()
