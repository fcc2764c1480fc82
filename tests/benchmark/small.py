"""The GPU workloads at sizes for a test."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

from bench import training, workloads
from pallas_attn import dot_product_attention
from tests.support.compare import assert_close

SMALL = {w.name: dataclasses.replace(w.reduced(32), size=8, dtype="float32") for w in (*workloads.GPU, *training.STEPS)}
# Shrunk in proportion, these windows would hold a token or three.
SMALL["window-two-sided"] = dataclasses.replace(SMALL["window-two-sided"], window=(5, 2))
SMALL["vit-197"] = dataclasses.replace(SMALL["vit-197"], tokens=33)


def cases(every, quick):
    """Parameters, of which all but `quick` are slow."""
    assert set(quick) <= set(every)
    return [pytest.param(case, id=f"{case}", marks=() if case in quick else pytest.mark.slow) for case in every]


def reference(*tensors, mask=None, bias=None, **options):
    mask, bias = (x() if callable(x) else x for x in (mask, bias))
    return dot_product_attention(*tensors, mask=mask, bias=bias, **options, implementation="reference")


def assert_computes_the_workload(w, attention, tolerance):
    x = jax.jit(w.inputs)()
    got, want = jax.jit(lambda x: (w.step(attention)(x)[0], w.for_peers().step(reference)(x)[0]))(x)
    for name in want:
        real = w.real_queries() if name in ("out", "q") else True
        assert_close(jnp.where(real, got[name], 0), jnp.where(real, want[name], 0), tolerance, name)
