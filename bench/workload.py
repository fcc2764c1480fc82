"""A call that is timed: its seeded inputs, its step, and the work that it must do."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import pallas_attn
from bench import rules

type Inputs = dict[str, Array]
type Attention = Callable[..., Array | tuple[Array, Array]]  # With the signature of `dot_product_attention`.
type Step = Callable[[Inputs], tuple[dict[str, Array], object]]  # It gives the results to check, and any others.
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
    bias: Literal["learned", "alibi", "t5", "gate"] | None = None
    mask: Literal["causal", "prefix", "images", "2d"] | None = None  # Given as a function.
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
    def group(self) -> int:
        """The query heads that share a key head."""
        return self.heads // (self.key_heads or self.heads)

    @property
    def learned(self) -> tuple[str, ...]:
        """The inputs whose gradients are taken."""
        of_the_bias = {"learned": ("bias",), "t5": ("table",), "gate": ("gates",)}.get(self.bias or "", ())
        return ("q", "k", "v", *of_the_bias, *("sinks",) * self.sinks) if self.backward else ()

    def reduced(self, tokens: int) -> Self:
        """The same call at a size for a CPU."""
        shrink = max(self.tokens // tokens, 1)
        key_heads = min(self.key_heads or 2, 2)
        return dataclasses.replace(
            self,
            batch=min(self.batch, 2),
            tokens=self.tokens // shrink,
            heads=key_heads * min(self.group, 2),
            key_heads=key_heads,
            window=self.window and (self.window[0] // shrink, self.window[1] // shrink),
            documents=self.documents and max(self.documents // shrink, 2),
            target=None,
        )

    def for_peers(self) -> "Workload":
        """What the peers and the check compute instead, from the same inputs."""
        return self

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

    @property
    def image_tokens(self) -> int:
        return max(self.tokens // 32, 3)

    def _images(self) -> np.ndarray:
        """Each quarter of a row has an image somewhere in it."""
        quarter = max(self.tokens // 4, self.image_tokens)
        image, place = np.divmod(np.arange(self.tokens), quarter)
        starts = np.random.default_rng(0).integers(quarter - self.image_tokens + 1, size=(self.batch, image[-1] + 1))
        place = place - starts[:, image]
        return np.where((place >= 0) & (place < self.image_tokens), image, -1).astype(np.int32)

    def small_inputs(self) -> dict[str, np.ndarray]:
        rng, x = np.random.default_rng(1), dict[str, np.ndarray]()
        if self.bias == "t5":
            x["table"] = rng.standard_normal((self.heads, 2 * T5_REACH + 1), np.float32)
        if self.bias == "alibi":
            x["slopes"] = np.asarray(pallas_attn.ALiBi.standard(self.heads).slopes)
        if self.bias == "gate":
            logits = 4 + rng.standard_normal((self.batch, self.heads, self.tokens), np.float32)
            x["gates"] = -np.log1p(np.exp(-logits)).cumsum(-1)
        if self.mask == "prefix":
            x["prefix"] = rng.integers(self.tokens // 8, self.tokens // 2 + 1, self.batch, np.int32)
        if self.mask == "images":
            x["images"] = self._images()
        if self.sinks:
            x["sinks"] = rng.standard_normal(self.heads, np.float32)
        if self.documents:
            x["segments"] = self.segments
        if self.padded or self.new_tokens:
            x["lengths"] = self.lengths
        return x

    def inputs(self) -> Inputs:
        keys = (self.batch, self.tokens, self.key_heads or self.heads, self.size)
        queries = (self.batch, self.queries, self.heads, self.size)
        shapes: dict[str, tuple[int, ...]] = {"q": queries, "k": keys, "v": keys, "d_out": queries}
        if self.bias == "learned":
            shapes["bias"] = (1, self.heads, self.queries, self.tokens)
        x = {name: normal(seed, shape, self.dtype) for seed, (name, shape) in enumerate(shapes.items())}
        if self.padded:  # Libraries differ on what a padded query gives, and no loss uses it.
            x["d_out"] = jnp.where(self.real_queries(), x["d_out"], 0)
        return x | jax.device_put(self.small_inputs())

    def real_queries(self) -> np.ndarray:
        limit = self.lengths if self.padded else np.full(self.batch, self.queries)
        return (np.arange(self.queries) < limit[:, None])[..., None, None]

    def mask_rule(self, x: Mapping[str, Array]) -> rules.MaskRule | None:
        match self.mask:
            case "causal":
                return rules.Causal(batch=self.batch, tokens=self.tokens)
            case "prefix":
                return rules.Prefix(batch=self.batch, tokens=self.tokens, lengths=x["prefix"], longest=self.tokens // 2)
            case "images":
                return rules.ImageBlocks(
                    batch=self.batch, tokens=self.tokens, images=x["images"], image_tokens=self.image_tokens
                )
            case "2d":  # At 8,192 tokens, 13 by 13 pixels of 128 by 64.
                width = 2 ** int(math.log2(self.tokens) / 2)
                return rules.Neighbourhood(batch=self.batch, tokens=self.tokens, width=width, radius=width // 10 or 1)
        return None

    def _bias(self, x: Inputs) -> object:
        match self.bias:
            case "alibi":
                return pallas_attn.ALiBi(x["slopes"])
            case "t5":
                return pallas_attn.RelativeBias(x["table"])
            case "gate":
                return rules.ForgettingGate(sums=x["gates"])
        return x.get("bias")

    def keys_and_values(self, x: Inputs) -> tuple[object, object]:
        return x["k"], x["v"]

    def options(self, x: Inputs) -> dict[str, object]:
        """The arguments for `pallas_attn.dot_product_attention`."""
        return {
            "bias": self._bias(x),
            "mask": self.mask_rule(x),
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

    def step(self, attention: Attention) -> Step:
        """What is timed."""

        def forward(x: Inputs) -> Array:
            result = attention(x["q"], *self.keys_and_values(x), **self.options(x))
            return (result[0] + result[1][..., None]).astype(self.dtype) if isinstance(result, tuple) else result

        def run(x: Inputs) -> tuple[dict[str, Array], None]:
            if not self.backward:
                return {"out": forward(x)}, None
            out, pull = jax.vjp(lambda learned: forward(x | learned), {name: x[name] for name in self.learned})
            return {"out": out} | pull(x["d_out"])[0], None

        return run

    def visible_pairs(self) -> int:
        if rule := self.mask_rule(jax.device_put(self.small_inputs())):
            by_query = jax.jit(lambda: jnp.broadcast_to(rule().sum(-1), (self.batch, 1, self.tokens)))()
            return int(np.sum(np.asarray(by_query), dtype=np.int64))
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

    def bytes_of_a_key(self) -> int:
        """Those of one token and head."""
        return self.size * jnp.dtype(self.dtype).itemsize

    def useful_work(self) -> tuple[float, str]:
        """What a time is divided into: the filled cache when decoding, otherwise two or seven matmuls."""
        if self.new_tokens:
            return int(self.lengths.sum()) * 2 * (self.key_heads or self.heads) * self.bytes_of_a_key() / 1e9, "GB/s"
        return (14 if self.backward else 4) * self.size * self.heads * self.visible_pairs() / 1e12, "TFLOP/s"


@functools.partial(jax.jit, static_argnums=(1, 2))
def normal(seed: int, shape: tuple[int, ...], dtype: str) -> Array:
    return jax.random.normal(jax.random.key(seed), shape).astype(dtype)
