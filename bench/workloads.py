"""The calls that are timed. Shapes come from real models; inputs are random and seeded."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import pallas_attn

type Inputs = dict[str, Array]
T5_REACH = 128


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    batch: int
    tokens: int
    heads: int
    size: int
    key_heads: int | None = None
    target: float | None = None  # The goal, as a ratio to the best peer that JAX can call.
    causal: bool = False
    window: tuple[int, int] | None = None
    documents: int | None = None  # Their median length, if rows are packed.
    bias: Literal["learned", "alibi", "t5"] | None = None
    padded: bool = False
    new_tokens: int | None = None  # Decoding: so many queries against a cache of `tokens`.
    soft_cap: float | None = None
    dropout: float = 0.0
    sinks: bool = False
    residual: bool = False
    reproducible: bool = False
    backward: bool = True
    dtype: str = "bfloat16"

    @property
    def queries(self) -> int:
        return self.new_tokens or self.tokens

    @property
    def learned(self) -> tuple[str, ...]:
        """The inputs whose gradients are taken."""
        extras = {"learned": ("bias",), "t5": ("table",)}.get(self.bias or "", ()) + ("sinks",) * self.sinks
        return ("q", "k", "v", *extras) if self.backward else ()

    def reduced(self, tokens: int) -> "Workload":
        """The same call at a size for a CPU."""
        shrink, group = max(self.tokens // tokens, 1), self.heads // (self.key_heads or self.heads)
        return dataclasses.replace(
            self,
            batch=min(self.batch, 2),
            tokens=self.tokens // shrink,
            heads=2 * min(group, 2),
            key_heads=2,
            window=self.window and (self.window[0] // shrink, self.window[1] // shrink),
            documents=self.documents and max(self.documents // shrink, 2),
            target=None,
        )

    @functools.cached_property
    def segments(self) -> np.ndarray:
        """Log-normal lengths, as in web text: most documents are short, and a few are very long."""
        lengths = np.random.default_rng(0).lognormal(np.log(self.documents or 1), 1.0, (self.batch, self.tokens))
        ends = np.cumsum(lengths.astype(int) + 1, axis=1)
        return np.stack([np.searchsorted(row, np.arange(self.tokens), "right") for row in ends]).astype(np.int32)

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        least = self.tokens // (2 if self.new_tokens else 4)
        return np.random.default_rng(0).integers(least, self.tokens + 1, self.batch, np.int32)

    def inputs(self) -> Inputs:
        keys = (self.batch, self.tokens, self.key_heads or self.heads, self.size)
        queries = (self.batch, self.queries, self.heads, self.size)
        shapes: dict[str, tuple[int, ...]] = {"q": queries, "k": keys, "v": keys, "d_out": queries}
        shapes |= {"bias": (1, self.heads, self.queries, self.tokens)} if self.bias == "learned" else {}
        x = {name: _normal(seed, shape, self.dtype) for seed, (name, shape) in enumerate(shapes.items())}
        rng = np.random.default_rng(1)
        more = {
            "table": self.bias == "t5" and rng.standard_normal((self.heads, 2 * T5_REACH + 1), np.float32),
            "slopes": self.bias == "alibi" and pallas_attn.ALiBi.standard(self.heads).slopes,
            "sinks": self.sinks and rng.standard_normal(self.heads, np.float32),
            "segments": bool(self.documents) and self.segments,
            "lengths": bool(self.padded or self.new_tokens) and self.lengths,
        }
        if self.padded:  # Libraries differ on what a padded query gives, and no loss uses it.
            x["d_out"] = jnp.where(self.real_queries(), x["d_out"], 0)
        return x | {name: jax.device_put(array) for name, array in more.items() if array is not False}

    def real_queries(self) -> np.ndarray:
        limit = self.lengths if self.padded else np.full(self.batch, self.queries)
        return (np.arange(self.queries) < limit[:, None])[..., None, None]

    def options(self, x: Inputs) -> dict[str, Any]:
        """The arguments for `pallas_attn.dot_product_attention`."""
        bias: Any = x.get("bias")
        bias = pallas_attn.ALiBi(x["slopes"]) if "slopes" in x else bias
        bias = pallas_attn.RelativeBias(x["table"]) if "table" in x else bias
        return {
            "bias": bias,
            "is_causal": self.causal,
            "local_window_size": self.window,
            "segment_ids": x.get("segments"),
            "query_seq_lengths": x["lengths"] if self.padded else None,
            "key_value_seq_lengths": x.get("lengths"),
            "query_offset": x["lengths"] - self.new_tokens if self.new_tokens else None,
            "logits_soft_cap": self.soft_cap,
            "sinks": x.get("sinks"),
            "dropout_rate": self.dropout,
            "dropout_rng": jax.random.key(0) if self.dropout else None,
            "reproducible": self.reproducible,
            "return_residual": self.residual,
        }

    def step(self, attention: Callable[..., Any]) -> Callable[[Any], tuple[Inputs, Any]]:
        """What is timed. It returns the results to check, by name, and any others."""

        def forward(x: Inputs) -> Array:
            result = attention(x["q"], x["k"], x["v"], **self.options(x))
            return (result[0] + result[1][..., None]).astype(self.dtype) if self.residual else result

        def run(x: Inputs) -> tuple[Inputs, None]:
            if not self.backward:
                return {"out": forward(x)}, None
            out, pull = jax.vjp(lambda learned: forward(x | learned), {name: x[name] for name in self.learned})
            return {"out": out} | pull(x["d_out"])[0], None

        return run

    def visible_pairs(self) -> int:
        position = np.arange(self.queries) + (self.lengths[:, None] - self.queries if self.new_tokens else 0)
        position = np.broadcast_to(position, (self.batch, self.queries))
        first, last = np.zeros_like(position), np.full_like(position, self.tokens - 1)
        if self.window:
            first, last = np.maximum(first, position - self.window[0]), np.minimum(last, position + self.window[1])
        if self.causal:
            last = np.minimum(last, position)
        if self.padded or self.new_tokens:
            last = np.where(position < self.lengths[:, None], np.minimum(last, self.lengths[:, None] - 1), -1)
        if self.documents:
            first = np.maximum(first, [np.searchsorted(row, row) for row in self.segments])
            last = np.minimum(last, [np.searchsorted(row, row, "right") - 1 for row in self.segments])
        return int(np.maximum(last - first + 1, 0).sum())

    def useful_work(self) -> tuple[float, str]:
        """What a time is divided into: the filled cache when decoding, otherwise two or seven matmuls."""
        if self.new_tokens:
            per_token = 2 * (self.key_heads or self.heads) * self.size * jnp.dtype(self.dtype).itemsize
            return int(self.lengths.sum()) * per_token / 1e9, "GB/s"
        return (14 if self.backward else 4) * self.size * self.heads * self.visible_pairs() / 1e12, "TFLOP/s"


@functools.partial(jax.jit, static_argnums=(1, 2))
def _normal(seed: int, shape: tuple[int, ...], dtype: str) -> Array:
    return jax.random.normal(jax.random.key(seed), shape).astype(dtype)


def _decoding(name: str, *shape: int, new_tokens: int, target: float | None = None) -> Workload:
    return Workload(name, *shape, target=target, causal=True, new_tokens=new_tokens, backward=False)  # type: ignore[misc,arg-type]


def _with_forward(workload: Workload) -> list[Workload]:
    return [workload, dataclasses.replace(workload, name=f"{workload.name}-forward", backward=False, target=None)]


GPU = [
    Workload("dense-64", 2, 8192, 32, 64, target=1.1),
    *_with_forward(Workload("dense-128", 1, 16384, 16, 128, target=1.1)),
    Workload("dense-256", 2, 8192, 8, 256, target=1.1),
    Workload("causal-64", 4, 4096, 32, 64, 8, target=1.1, causal=True),  # Llama 3.2 1B
    *_with_forward(Workload("causal-128", 2, 8192, 32, 128, 8, target=1.1, causal=True)),  # Llama 3 8B
    Workload("causal-256", 2, 8192, 16, 256, 8, target=1.1, causal=True),  # Gemma 2 9B
    Workload("causal-128k", 1, 131072, 4, 128, 1, target=1.1, causal=True),
    Workload("multi-query", 1, 8192, 48, 128, 1, target=1.1, causal=True),  # StarCoder
    *_with_forward(Workload("packed", 4, 8192, 32, 128, 8, target=3, causal=True, documents=600)),
    Workload("packed-bias", 8, 4096, 12, 64, target=3, documents=300, bias="learned"),
    *_with_forward(Workload("bias-t5", 64, 512, 12, 64, target=2, bias="learned")),  # T5 base
    Workload("bias-pair", 768, 768, 4, 32, target=2, bias="learned"),  # AlphaFold's triangle attention
    Workload("alibi", 2, 8192, 16, 128, target=2.5, causal=True, bias="alibi"),  # BLOOM 1.7B
    Workload("alibi-baseline", 2, 8192, 16, 128, causal=True),
    Workload("relative", 2, 8192, 16, 64, target=2.5, bias="t5"),  # T5 large
    Workload("relative-baseline", 2, 8192, 16, 64),
    Workload("window-cap", 1, 16384, 32, 128, 16, target=2, causal=True, window=(4095, 0), soft_cap=50.0),  # Gemma 2
    Workload("window-two-sided", 4, 8192, 12, 64, target=2, window=(256, 256)),  # Longformer
    Workload("bert-128", 512, 128, 12, 64, target=1.2, padded=True),
    Workload("bert-512", 128, 512, 12, 64, target=1.2, padded=True),
    Workload("bert-dropout", 128, 512, 12, 64, target=1.2, padded=True, dropout=0.1),
    Workload("sinks-residual", 2, 8192, 64, 64, 8, causal=True, window=(127, 0), sinks=True, residual=True),  # gpt-oss
    Workload("reproducible", 2, 8192, 32, 128, 8, causal=True, reproducible=True),
    _decoding("decode-1", 32, 16384, 32, 128, 8, new_tokens=1),
    _decoding("decode-4", 32, 16384, 32, 128, 8, new_tokens=4, target=2),
    _decoding("decode-8", 32, 16384, 32, 128, 8, new_tokens=8, target=2),
    _decoding("decode-long", 2, 131072, 32, 128, 8, new_tokens=1),
]

CPU = [
    Workload("dense", 1, 4096, 4, 64, target=1, dtype="float32"),
    Workload("causal", 1, 4096, 4, 64, 2, target=2, causal=True, dtype="float32"),
    Workload("packed", 1, 4096, 4, 64, 2, target=2, causal=True, documents=600, dtype="float32"),
    Workload("bias", 4, 1024, 4, 64, bias="learned", dtype="float32"),
    Workload("short", 32, 128, 8, 64, target=1, dtype="float32"),
]
