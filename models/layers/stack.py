"""The transformer block, and the stack of them that every architecture is made of."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from ..config import Config
from . import parts, positions
from .attention import CrossAttention, LayerMemory, SelfAttention
from .cache import Cache, LayerCache
from .experts import SwitchMLP
from .layout import Layout
from .positions import Bias

type Memory = tuple[LayerMemory, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Run:
    hidden: Array  # [B, T, width], zero in the padding.
    embedded: Array
    states: list[Array]  # The output of each block.
    layout: Layout
    cache: Cache | None


class Block(nnx.Module):
    def __init__(self, config: Config, layer: int, rngs: nnx.Rngs, *, causal: bool, cross: bool) -> None:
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
        self, x: Array, layout: Layout, *, bias: Bias | None, cache: LayerCache | None, memory: LayerMemory | None
    ) -> tuple[Array, LayerCache | None]:
        y = self._before(self.attention_norm, x)
        y, cache = self.attention(y, layout, causal=self.causal, bias=bias, cache=cache)
        x = self._after(self.attention_norm, x + y)
        if self.cross and self.cross_norm and memory:
            x = self._after(self.cross_norm, x + self.cross(self._before(self.cross_norm, x), layout, memory))
        y = self._before(self.mlp_norm, x)
        y, cache = self.mlp(y, layout, cache) if isinstance(self.mlp, SwitchMLP) else (self.mlp(y), cache)
        return self._after(self.mlp_norm, x + y), cache

    def _before(self, norm: parts.Norm, x: Array) -> Array:
        return x if self.post_norm else norm(x)

    def _after(self, norm: parts.Norm, x: Array) -> Array:
        return norm(x) if self.post_norm else x


class Stack(nnx.Module):
    def __init__(self, config: Config, layers: int, rngs: nnx.Rngs, *, causal: bool, cross: bool = False) -> None:
        bias = positions.BIASES.get(config.positions)
        self.dtype = config.dtype
        self.bias = bias(config, rngs, causal=causal) if bias else None
        self.blocks = nnx.List([Block(config, layer, rngs, causal=causal, cross=cross) for layer in range(layers)])
        self.norm = None if config.post_norm else parts.norm(config, rngs)

    def __call__(
        self, embedded: Array, layout: Layout, *, cache: Cache | None = None, memory: Memory | None = None
    ) -> Run:
        bias = self._bias(layout, cache)
        x, states, caches = embedded, [], []
        for i, block in enumerate(self.blocks):
            x, written = block(x, layout, bias=bias, cache=cache and cache.layers[i], memory=memory and memory[i])
            states.append(x)
            caches.append(written)
        cache = None if layout.lengths is None else Cache(layers=tuple(caches), lengths=layout.lengths)
        return Run(hidden=self._finish(x, layout), embedded=embedded, states=states, layout=layout, cache=cache)

    @jax.jit
    def remember(self, source: Run) -> Memory:
        return tuple(block.cross.remember(source.hidden, source.layout) for block in self.blocks if block.cross)

    @jax.jit
    def _bias(self, layout: Layout, cache: Cache | None) -> Bias | None:
        return self.bias(layout, cache.capacity if cache else layout.positions.shape[1]) if self.bias else None

    @jax.jit
    def _finish(self, x: Array, layout: Layout) -> Array:
        return jnp.where(layout.real[..., None], self.norm(x) if self.norm else x, 0).astype(self.dtype)
