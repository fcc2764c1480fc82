"""The interpreter must notice a fault, or the tests that pass under it would say little."""

import jax
import pytest

from pallas_attn import dot_product_attention
from pallas_attn.backends.tma.stages import Stages
from tests.support import interpreter
from tests.support.compare import qkv


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU runs the kernels natively")
def test_a_slot_freed_too_early_is_a_race(monkeypatch, capsys):
    wait, release = Stages.wait, Stages.release
    is_values = lambda stages: hasattr(stages.buffers, "at")
    monkeypatch.setattr(
        Stages, "wait", lambda stages, n: wait(stages, n) or (release(stages, n) if is_values(stages) else None)
    )
    monkeypatch.setattr(Stages, "release", lambda stages, n: is_values(stages) or release(stages, n))
    with pytest.raises(Exception, match=r"RACE DETECTED|Race:"), interpreter.installed("hopper", capsys):
        dot_product_attention(*qkv(T=136, S=392), implementation="hopper").block_until_ready()
