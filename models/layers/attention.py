"""The attention layers: the only place where the models call `pallas_attn`."""

import dataclasses
from typing import TypedDict, Unpack

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from ..config import Config
from . import parts
from .cache import LayerCache
from .layout import Layout
from .positions import Bias, rotate


class Options(TypedDict, total=False):
    """The arguments of `pallas_attn.dot_product_attention` that differ from call to call."""

    bias: Bias | None
    is_causal: bool
    segment_ids: Array | tuple[Array, Array] | None
    query_offset: Array | None
    key_value_seq_lengths: Array | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerMemory:
    """An encoder's output, as one decoder layer reads it."""

    key: Array
    value: Array
    segments: Array | None


class Attention(nnx.Module):
    def __init__(self, config: Config, layer: int, rngs: nnx.Rngs) -> None:
        self.config = config
        self.scale = config.head_size**-0.5 if config.scale_scores else 1.0
        if config.scale_by_layer:
            self.scale /= layer + 1
        queries, keys = config.heads * config.head_size, config.key_heads * config.head_size
        # Where scores are not scaled, small queries keep the first softmax from saturating.
        variance = 1.0 if config.scale_scores else 1 / config.head_size
        self.query = parts.linear(config, config.width, queries, rngs, bias=config.attention_bias, variance=variance)
        self.key = parts.linear(config, config.width, keys, rngs, bias=config.attention_bias)
        self.value = parts.linear(config, config.width, keys, rngs, bias=config.attention_bias)
        self.out = parts.linear(config, queries, config.width, rngs, bias=config.attention_bias, residual=True)

    def queries(self, x: Array) -> Array:
        return self._heads(self.query(x))

    def keys_and_values(self, x: Array) -> tuple[Array, Array]:
        return self._heads(self.key(x)), self._heads(self.value(x))

    def _heads(self, x: Array) -> Array:
        return x.reshape(*x.shape[:2], -1, self.config.head_size)

    def attend(self, query: Array, key: Array, value: Array, **options: Unpack[Options]) -> Array:
        # Only options in use are passed, so that another `attention_fn` need not know the rest.
        given = {**options, "scale": self.scale, "implementation": self.config.implementation}
        out = self.config.attention_fn(query, key, value, **{k: x for k, x in given.items() if x is not None})
        return self.out(out.reshape(*out.shape[:2], -1))


class SelfAttention(Attention):
    def __call__(
        self, x: Array, layout: Layout, *, causal: bool, bias: Bias | None, cache: LayerCache | None
    ) -> tuple[Array, LayerCache | None]:
        query, (key, value) = self.queries(x), self.keys_and_values(x)
        if self.config.positions == "rotary":
            query, key = (rotate(y, layout.positions, self.config.rotary) for y in (query, key))
        if cache is None:
            return self.attend(query, key, value, bias=bias, is_causal=causal, segment_ids=layout.segments), None
        cache = cache.write(key, value, layout)
        return self.attend(
            query,
            cache.key,
            cache.value,
            bias=bias,
            is_causal=causal,
            query_offset=layout.offset,
            key_value_seq_lengths=layout.lengths,
        ), cache


class CrossAttention(Attention):
    def remember(self, source: Array, layout: Layout) -> LayerMemory:
        key, value = self.keys_and_values(source)
        return LayerMemory(key=key, value=value, segments=layout.segments)

    def __call__(self, x: Array, layout: Layout, memory: LayerMemory) -> Array:
        if layout.segments is None and memory.segments is None:
            return self.attend(self.queries(x), memory.key, memory.value)
        sources = jnp.zeros_like(memory.key[..., 0, 0], jnp.int32) if memory.segments is None else memory.segments
        return self.attend(self.queries(x), memory.key, memory.value, segment_ids=(layout.documents, sources))
