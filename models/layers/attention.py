"""The attention layers: the only place where the models call `pallas_attn`."""

import dataclasses
from typing import TypedDict, Unpack

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from ..config import Config
from . import parts
from .cache import LayerCache, Stored
from .layout import Layout
from .positions import Bias, rotate


class Options(TypedDict, total=False):
    """The arguments of `pallas_attn.dot_product_attention` that differ from call to call."""

    bias: Bias | None
    is_causal: bool
    segment_ids: Array | tuple[Array, Array] | None
    local_window_size: int | None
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
        self.scale = (config.scale_size or config.head_size) ** -0.5 if config.scale_scores else 1.0
        if config.scale_by_layer:
            self.scale /= layer + 1
        queries, keys = config.heads * config.head_size, config.key_heads * config.head_size
        # Where scores are not scaled, small queries keep the first softmax from saturating.
        variance = 1.0 if config.scale_scores else 1 / config.head_size
        self.query = parts.linear(config, config.width, queries, rngs, bias=config.attention_bias, variance=variance)
        self.key = parts.linear(config, config.width, keys, rngs, bias=config.attention_bias)
        self.value = parts.linear(config, config.width, keys, rngs, bias=config.attention_bias)
        out_bias = config.attention_bias and config.attention_out_bias
        self.out = parts.linear(config, queries, config.width, rngs, bias=out_bias, residual=True)
        self.query_norm = parts.norm(config, rngs, width=config.head_size) if config.query_key_norm else None
        self.key_norm = parts.norm(config, rngs, width=config.head_size) if config.query_key_norm else None

    def queries(self, x: Array) -> Array:
        return self._heads(self.query(x), self.query_norm)

    def keys_and_values(self, x: Array) -> tuple[Array, Array]:
        return self._heads(self.key(x), self.key_norm), self._heads(self.value(x))

    def _heads(self, x: Array, norm: parts.Norm | None = None) -> Array:
        heads = x.reshape(*x.shape[:2], -1, self.config.head_size)
        return norm(heads).astype(x.dtype) if norm else heads

    def attend(
        self, query: Array, key: Stored, value: Stored, *, dropout_key: Array | None, **options: Unpack[Options]
    ) -> Array:
        config = self.config
        given = {**options, "scale": self.scale, "logits_soft_cap": config.score_cap}
        given["implementation"] = config.implementation
        if dropout_key is not None:
            given |= {"dropout_rate": config.attention_dropout, "dropout_rng": dropout_key}
        # Only options in use are passed, so that another `attention_fn` need not know the rest.
        out = config.attention_fn(query, key, value, **{name: x for name, x in given.items() if x is not None})
        return self.out(out.reshape(*out.shape[:2], -1))


class SelfAttention(Attention):
    def __init__(self, config: Config, layer: int, rngs: nnx.Rngs, *, causal: bool) -> None:
        super().__init__(config, layer, rngs)
        self.causal, self.reach = causal, config.reach(layer)
        own = config.sliding.rotary if config.sliding and self.reach is not None else None
        self.rotary = (own or config.rotary) if config.positions == "rotary" else None

    def __call__(
        self, x: Array, layout: Layout, *, bias: Bias | None, cache: LayerCache | None, dropout_key: Array | None
    ) -> tuple[Array, LayerCache | None]:
        query, (key, value) = self.queries(x), self.keys_and_values(x)
        if self.rotary:
            query, key = (rotate(y, layout.positions, self.rotary) for y in (query, key))
        by_position = Options(bias=bias, is_causal=self.causal, local_window_size=self.reach)
        if cache is None:
            options = by_position | Options(segment_ids=layout.segments)
            return self.attend(query, key, value, dropout_key=dropout_key, **options), None
        cache, view = cache.add(key, value, layout, needs_order=bias is not None)
        options = Options(key_value_seq_lengths=view.lengths)
        if view.offset is not None:
            options |= by_position | Options(query_offset=view.offset)
        return self.attend(query, view.key, view.value, dropout_key=dropout_key, **options), cache


class CrossAttention(Attention):
    def remember(self, source: Array, layout: Layout) -> LayerMemory:
        key, value = self.keys_and_values(source)
        return LayerMemory(key=key, value=value, segments=layout.segments)

    def __call__(self, x: Array, layout: Layout, memory: LayerMemory, *, dropout_key: Array | None) -> Array:
        segments = None
        if layout.segments is not None or memory.segments is not None:
            sources = jnp.zeros_like(memory.key[..., 0, 0], jnp.int32) if memory.segments is None else memory.segments
            segments = layout.documents, sources
        return self.attend(self.queries(x), memory.key, memory.value, dropout_key=dropout_key, segment_ids=segments)
