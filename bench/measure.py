"""Compiles, checks and times the contenders of one workload. This runs in a process of its own."""

import dataclasses
import functools
import operator
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from bench import contenders
from bench.workloads import Inputs, Workload
from pallas_attn import Tuning, dot_product_attention

TOLERANCE = 2e-2  # Between two 16-bit results, each with errors of its own.
BURST_SECONDS = 0.025
BURSTS = 5


@dataclasses.dataclass(frozen=True)
class Entry:
    """A contender. Our own are named "pallas_attn", and may carry options."""

    name: str
    implementation: str | None = None
    tuning: Tuning | None = None
    label: str = ""


@dataclasses.dataclass(frozen=True)
class Prepared:
    run: Callable[[], Any]
    wait: Callable[[Any], Any] = jax.block_until_ready
    arrays: Callable[[Any], dict[str, Array]] = operator.itemgetter(0)
    memory: int | None = None  # At the peak, beyond the inputs.


def prepare(w: Workload, entry: Entry, x: Inputs, **compiler_options: Any) -> Prepared:
    if entry.name.startswith("torch"):
        from bench import torch_peers

        return torch_peers.prepare(w, entry.name, x)
    if entry.name == "pallas_attn":
        attention: Any = functools.partial(
            dot_product_attention, implementation=entry.implementation, tuning=entry.tuning
        )
    else:
        attention = contenders.peers(w.segments if w.documents else None)[entry.name]
    program: Any = jax.jit(w.step(attention)).lower(x).compile(compiler_options)
    sizes = program.memory_analysis()
    return Prepared(lambda: program(x), memory=sizes.temp_size_in_bytes + sizes.output_size_in_bytes)


def checker(w: Workload, x: Inputs) -> Callable[[Entry, dict[str, Array]], float]:
    """A function that gives the worst relative error of some results against the blockwise XLA implementation."""
    oracle = prepare(w, Entry("pallas_attn", "xla"), x, xla_gpu_autotune_level=0, xla_gpu_enable_triton_gemm=False)
    real = w.real_queries()

    def errors(got: dict[str, Array], want: dict[str, Array]) -> Array:
        def norm(name: str, a: Array) -> Array:
            return jnp.linalg.norm((jnp.where(real, a, 0) if name in ("out", "q") else a).astype(jnp.float32).ravel())

        return jnp.stack([jnp.stack([norm(n, got[n] - want[n]), norm(n, got[n]), norm(n, want[n])]) for n in want])

    shapes = jax.eval_shape(w.step(dot_product_attention), x)[0]
    compare = jax.jit(errors).lower(shapes, shapes).compile()
    expected = functools.cache(lambda: oracle.arrays(oracle.run()))

    def check(entry: Entry, results: dict[str, Array]) -> float:
        difference, got, want = jax.device_get(compare(results, expected())).T
        # A peer draws another dropout mask, so only the sizes of its results can agree.
        return float(((abs(got - want) if w.dropout and entry.name != "pallas_attn" else difference) / want).max())

    return check


def seconds_per_call(prepared: Prepared) -> float:
    """The median over bursts of queued calls, so that the device never waits for Python."""

    def burst(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls - 1):
            prepared.run()
        prepared.wait(prepared.run())
        return (time.perf_counter() - start) / calls

    estimate = burst(2)
    calls = max(1, min(round(BURST_SECONDS / estimate), 200))
    return statistics.median(burst(calls) for _ in range(BURSTS if estimate < 0.1 else 3))


def describe_device() -> dict[str, Any]:
    """Its name, and its bandwidth when copying, which counts the bytes both read and written."""
    device = jax.devices()[0]
    x, copy = jnp.ones(2**24 if device.platform == "cpu" else 2**29, jnp.int32), jax.jit(jnp.invert)
    copy(x).block_until_ready()
    bandwidth = 2 * x.nbytes / seconds_per_call(Prepared(lambda: copy(x))) / 1e9
    return {"device": device.device_kind, "platform": device.platform, "copy_gb_per_second": round(bandwidth)}
