"""The transformer block, and the stack of them that every architecture is made of."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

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


def subkey(key: ArrayLike | None, index: int) -> Array | None:
    return None if key is None else jax.random.fold_in(key, index)


class Block(nnx.Module):
    def __init__(self, config: Config, layer: int, rngs: nnx.Rngs, *, causal: bool, cross: bool) -> None:
        self.post_norm = config.post_norm
        self.attention = SelfAttention(config, layer, rngs, causal=causal)
        self.attention_norm = parts.norm(config, rngs) if layer or config.first_norm else None
        self.attention_branch_norm = parts.norm(config, rngs) if config.branch_norm else None
        self.cross = CrossAttention(config, layer, rngs) if cross else None
        self.cross_norm = parts.norm(config, rngs) if cross else None
        experts = config.experts
        sparse = experts is not None and layer in (experts.decoder_layers if causal else experts.encoder_layers)
        self.mlp = SwitchMLP(config, experts, rngs) if experts and sparse else parts.MLP(config, rngs)
        self.mlp_norm = parts.norm(config, rngs)
        self.mlp_branch_norm = parts.norm(config, rngs) if config.branch_norm else None

    @jax.jit  # Blocks that are alike are traced and compiled once.
    def __call__(
        self,
        x: Array,
        layout: Layout,
        *,
        bias: Bias | None,
        cache: LayerCache | None,
        memory: LayerMemory | None,
        dropout_key: Array | None,
    ) -> tuple[Array, LayerCache | None]:
        y = self._read(x, self.attention_norm)
        y, cache = self.attention(y, layout, bias=bias, cache=cache, dropout_key=subkey(dropout_key, 0))
        x = self._add(x, y, self.attention_norm, self.attention_branch_norm)
        if self.cross and memory:
            y = self.cross(self._read(x, self.cross_norm), layout, memory, dropout_key=subkey(dropout_key, 1))
            x = self._add(x, y, self.cross_norm)
        y = self._read(x, self.mlp_norm)
        y, cache = self.mlp(y, layout, cache) if isinstance(self.mlp, SwitchMLP) else (self.mlp(y), cache)
        return self._add(x, y, self.mlp_norm, self.mlp_branch_norm), cache

    def _read(self, x: Array, norm: parts.Norm | None) -> Array:
        return norm(x) if norm and not self.post_norm else x

    def _add(self, x: Array, branch: Array, norm: parts.Norm | None, branch_norm: parts.Norm | None = None) -> Array:
        x = x + (branch_norm(branch) if branch_norm else branch)
        return norm(x) if norm and self.post_norm else x


class Stack(nnx.Module):
    def __init__(self, config: Config, layers: int, rngs: nnx.Rngs, *, causal: bool, cross: bool = False) -> None:
        bias = positions.BIASES.get(config.positions)
        self.dtype, self.drops = config.dtype, config.attention_dropout > 0
        self.bias = bias(config, rngs, causal=causal) if bias else None
        self.blocks = nnx.List([Block(config, layer, rngs, causal=causal, cross=cross) for layer in range(layers)])
        self.norm = None if config.post_norm else parts.norm(config, rngs)

    def __call__(
        self,
        embedded: Array,
        layout: Layout,
        *,
        cache: Cache | None = None,
        memory: Memory | None = None,
        dropout_key: ArrayLike | None = None,
    ) -> Run:
        bias = self._bias(layout, cache)
        x, states, caches = embedded, [], []
        for i, block in enumerate(self.blocks):
            key = subkey(dropout_key, i) if self.drops else None
            x, written = block(
                x, layout, bias=bias, cache=cache and cache.layers[i], memory=memory and memory[i], dropout_key=key
            )
            states.append(x)
            caches.append(written)
        if cache and layout.lengths is not None:
            cache = dataclasses.replace(cache, layers=tuple(caches), lengths=layout.lengths)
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
