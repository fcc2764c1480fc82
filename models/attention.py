"""The attention layers: the only place where the models call `pallas_attn`."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from models import parts
from models.cache import LayerCache
from models.config import Config
from models.layout import Layout
from models.positions import rotate
from pallas_attn.biases import Bias


class Attention(nnx.Module):
    def __init__(self, config: Config, layer: int, rngs: nnx.Rngs) -> None:
        self.config = config
        self.scale = config.head_size**-0.5 if config.scale_scores else 1.0
        if config.scale_by_layer:
            self.scale /= layer + 1
        queries, keys = config.heads * config.head_size, config.key_heads * config.head_size
        # Where scores are not scaled, small queries keep the first softmax from saturating.
        variance = 1.0 if config.scale_scores else 1 / config.head_size
        self.query = parts.linear(config, config.width, queries, config.attention_bias, rngs, variance)
        self.key = parts.linear(config, config.width, keys, config.attention_bias, rngs)
        self.value = parts.linear(config, config.width, keys, config.attention_bias, rngs)
        self.out = parts.linear(config, queries, config.width, config.attention_bias, rngs, residual=True)

    def queries(self, x: Array) -> Array:
        return self._heads(self.query(x))

    def keys_and_values(self, x: Array) -> tuple[Array, Array]:
        return self._heads(self.key(x)), self._heads(self.value(x))

    def _heads(self, x: Array) -> Array:
        return x.reshape(*x.shape[:2], -1, self.config.head_size)

    def attend(self, query: Array, key: Array, value: Array, **options: Any) -> Array:
        # Only options in use are passed, so that another `attention_fn` need not know the rest.
        options |= {"scale": self.scale, "implementation": self.config.implementation}
        out = self.config.attention_fn(query, key, value, **{k: x for k, x in options.items() if x is not None})
        return self.out(out.reshape(*out.shape[:2], -1))


class SelfAttention(Attention):
    def __call__(
        self, x: Array, layout: Layout, causal: bool, bias: Bias | None, cache: LayerCache | None
    ) -> tuple[Array, LayerCache | None]:
        query, (key, value) = self.queries(x), self.keys_and_values(x)
        if self.config.positions == "rotary":
            query, key = (rotate(y, layout.positions, self.config.rotary) for y in (query, key))
        if cache is None:
            return self.attend(query, key, value, bias=bias, is_causal=causal, segment_ids=layout.segments), None
        cache = cache.write(key, value, layout)
        place = {"query_offset": layout.offset, "key_value_seq_lengths": layout.lengths}
        return self.attend(query, cache.key, cache.value, bias=bias, is_causal=causal, **place), cache


class CrossAttention(Attention):
    def __call__(self, x: Array, layout: Layout, key: Array, value: Array, source_segments: Array | None) -> Array:
        if layout.segments is None and source_segments is None:
            return self.attend(self.queries(x), key, value)
        if source_segments is None:
            source_segments = jnp.zeros_like(key[..., 0, 0], jnp.int32)
        return self.attend(self.queries(x), key, value, segment_ids=(layout.documents, source_segments))
