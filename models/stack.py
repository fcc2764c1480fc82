"""The transformer block, and the stack of them that every architecture is made of."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from models import parts, positions
from models.attention import CrossAttention, SelfAttention
from models.cache import Cache, LayerCache
from models.config import Config
from models.experts import SwitchMLP
from models.layout import Layout
from pallas_attn.biases import Bias


class Memory(NamedTuple):
    """An encoder's output, as the keys and values that each decoder layer reads."""

    layers: tuple[tuple[Array, Array], ...]
    segments: Array | None


class Run(NamedTuple):
    hidden: Array  # [B, T, width], zero in the padding.
    states: list[Array]  # The embeddings, then the output of each block.
    layout: Layout
    cache: Cache | None


class Block(nnx.Module):
    def __init__(self, config: Config, layer: int, causal: bool, cross: bool, rngs: nnx.Rngs) -> None:
        self.causal, self.post_norm = causal, config.post_norm
        self.attention, self.attention_norm = SelfAttention(config, layer, rngs), parts.norm(config, rngs)
        self.cross = CrossAttention(config, layer, rngs) if cross else None
        self.cross_norm = parts.norm(config, rngs) if cross else None
        experts = config.experts
        sparse = experts is not None and layer in (experts.decoder_layers if causal else experts.encoder_layers)
        self.mlp = SwitchMLP(config, experts, rngs) if experts and sparse else parts.MLP(config, rngs)
        self.mlp_norm = parts.norm(config, rngs)

    @jax.jit  # Blocks that are alike are traced and compiled once.
    def __call__(
        self, x: Array, layout: Layout, bias: Bias | None, cache: LayerCache | None, source: tuple | None
    ) -> tuple[Array, LayerCache | None]:
        y, cache = self.attention(self._before(self.attention_norm, x), layout, self.causal, bias, cache)
        x = self._after(self.attention_norm, x + y)
        if self.cross and self.cross_norm and source:
            x = self._after(self.cross_norm, x + self.cross(self._before(self.cross_norm, x), layout, *source))
        y = self._before(self.mlp_norm, x)
        y, cache = self.mlp(y, layout, cache) if isinstance(self.mlp, SwitchMLP) else (self.mlp(y), cache)
        return self._after(self.mlp_norm, x + y), cache

    def _before(self, norm: nnx.LayerNorm | nnx.RMSNorm, x: Array) -> Array:
        return x if self.post_norm else norm(x)

    def _after(self, norm: nnx.LayerNorm | nnx.RMSNorm, x: Array) -> Array:
        return norm(x) if self.post_norm else x


class Stack(nnx.Module):
    def __init__(self, config: Config, layers: int, rngs: nnx.Rngs, *, causal: bool, cross: bool = False) -> None:
        bias = positions.BIASES.get(config.positions)
        self.dtype = config.dtype
        self.bias = bias(config, causal, rngs) if bias else None
        self.blocks = nnx.List([Block(config, layer, causal, cross, rngs) for layer in range(layers)])
        self.norm = None if config.post_norm else parts.norm(config, rngs)

    def __call__(self, x: Array, layout: Layout, cache: Cache | None = None, memory: Memory | None = None) -> Run:
        bias = self._bias(layout, cache)
        states, caches = [x], []
        for i, block in enumerate(self.blocks):
            source = (*memory.layers[i], memory.segments) if memory else None
            x, written = block(x, layout, bias, cache.layers[i] if cache else None, source)
            states.append(x)
            caches.append(written)
        cache = None if layout.lengths is None else Cache(tuple(caches), layout.lengths)
        return Run(self._finish(x, layout), states, layout, cache)

    @jax.jit
    def remember(self, source: Run) -> Memory:
        layers = tuple(block.cross.keys_and_values(source.hidden) for block in self.blocks if block.cross)
        return Memory(layers, source.layout.segments)

    @jax.jit
    def _bias(self, layout: Layout, cache: Cache | None) -> Bias | None:
        return self.bias(layout, cache.capacity if cache else layout.positions.shape[1]) if self.bias else None

    @jax.jit
    def _finish(self, x: Array, layout: Layout) -> Array:
        return jnp.where(layout.real[..., None], self.norm(x) if self.norm else x, 0).astype(self.dtype)
