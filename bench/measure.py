"""Compiles and checks the contenders of one workload. This runs in a process of its own."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from bench import peers, timing
from bench.results import OUR_XLA, OURS, Device
from bench.timing import Prepared
from bench.workload import Attention, Inputs, Workload
from pallas_attn import Tuning, dot_product_attention

type Check = Callable[["Entry", dict[str, Array]], float]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Entry:
    """A contender in one form, or with one choice of options."""

    name: str
    label: str = ""  # For a peer, a key of `peers.FORMS`.
    implementation: str | None = None
    tuning: Tuning | None = None

    @property
    def is_ours(self) -> bool:
        return self.name in (OURS, OUR_XLA)

    def workload(self, w: Workload) -> Workload:
        return w if self.is_ours else w.for_peers()

    def attention(self, w: Workload) -> Attention:
        if not self.is_ours:
            return peers.attention(peers.library(self.name, w), self.label)
        implementation = "xla" if self.name == OUR_XLA else self.implementation
        return functools.partial(dot_product_attention, implementation=implementation, tuning=self.tuning)


def entries(contender: str, w: Workload) -> list[Entry]:
    return [Entry(name=contender, label=form) for form in peers.forms_for(contender, w)]


def tolerance(w: Workload) -> float:
    """For the relative error. In 16 bits both results have errors of their own, and float32 may mean TF32."""
    return 3e-3 if w.dtype == "float32" else 2e-2


def _prepared(program: jax.stages.Compiled, x: Inputs) -> Prepared:
    sizes = program.memory_analysis()
    return Prepared(
        start=lambda: program(x),
        finish=lambda: jax.block_until_ready(program(x)),
        results=lambda: program(x)[0],
        memory=sizes and sizes.temp_size_in_bytes + sizes.output_size_in_bytes,
    )


def prepare(w: Workload, entry: Entry, x: Inputs) -> Prepared:
    w = entry.workload(w)
    if entry.name in peers.IN_TORCH:
        from bench.peers import pytorch

        return pytorch.prepare(w, entry.name, x)
    return _prepared(jax.jit(w.step(entry.attention(w))).lower(x).compile(), x)


def checker(w: Workload, x: Inputs) -> Check:
    """A function that gives the worst relative error of some results against our `xla` at full precision."""
    with jax.default_matmul_precision("highest"):
        lowered = jax.jit(w.for_peers().step(Entry(name=OUR_XLA).attention(w))).lower(x)
    oracle = lowered.compile({"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False})
    real = w.real_queries()

    def errors(got: dict[str, Array], want: dict[str, Array]) -> Array:
        def norm(name: str, a: Array) -> Array:
            return jnp.linalg.norm((jnp.where(real, a, 0) if name in ("out", "q") else a).astype(jnp.float32).ravel())

        return jnp.stack([jnp.stack([norm(n, got[n] - want[n]), norm(n, got[n]), norm(n, want[n])]) for n in want])

    shapes = lowered.out_info[0]
    compare = jax.jit(errors).lower(shapes, shapes).compile()
    expected = functools.cache(lambda: oracle(x)[0])

    def check(entry: Entry, results: dict[str, Array]) -> float:
        difference, got, want = jax.device_get(compare(results, expected())).T
        # A peer draws another dropout mask, so only the sizes of its results can agree.
        return float(((abs(got - want) if w.dropout and not entry.is_ours else difference) / want).max())

    return check


def describe_device() -> Device:
    """Its name, and its bandwidth when copying, which counts the bytes both read and written."""
    device = jax.devices()[0]
    x = {"x": jnp.ones(2**24 if device.platform == "cpu" else 2**29, jnp.int32)}
    copy = _prepared(jax.jit(lambda x: ~x["x"]).lower(x).compile(), x)
    copy.finish()
    stopwatch = timing.Stopwatch(copy)
    for _ in range(timing.BURSTS):
        stopwatch.lap()
    bandwidth = round(2 * x["x"].nbytes / stopwatch.seconds() / 1e9)
    return Device(device=device.device_kind, platform=device.platform, copy_gb_per_second=bandwidth)
