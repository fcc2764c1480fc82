"""Compiles in another process, since the compiler serves one kind of GPU in each."""

import functools
import importlib.util
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import jax
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from bench import compiler
from pallas_attn import dot_product_attention

needs_cuda = pytest.mark.skipif(not importlib.util.find_spec("jax_cuda13_plugin"), reason="needs JAX's CUDA plugin")


def _without_a_gpu():
    jax.config.update("jax_platforms", "cpu")
    os.environ["JAX_PLATFORMS"] = "cpu"


def elsewhere(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _without_a_gpu) as pool:
        return pool.submit(function, *args).result()


def workload(card, w, implementation=None):
    jax.config.update("jax_enable_x64", w.padded or bool(w.new_tokens))  # Some cases also try 64-bit mode.
    attention = functools.partial(dot_product_attention, implementation=implementation)
    return compiler.compile_for(card, w.step(attention), jax.eval_shape(w.inputs))


def stack(w, layers):
    def attention(q, k, v, **options):
        for _ in range(layers):
            q = k = v = dot_product_attention(q, k, v, **options)
        return q

    return compiler.compile_for("H100", w.step(attention), jax.eval_shape(w.inputs))


def on_eight_h100s(axis_type, w):
    """A training step's attention with its tokens split eight ways."""
    mesh = Mesh(compiler.devices("H100", 8), ("tokens",), axis_types=(AxisType[axis_type],))
    shapes = jax.tree.map(lambda x: x.update(sharding=NamedSharding(mesh, P(None, "tokens"))), jax.eval_shape(w.inputs))
    return compiler.compile_for("H100", w.step(dot_product_attention), shapes)
