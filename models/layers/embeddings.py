"""From token ids to the first hidden states."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from ..config import Config
from . import parts, positions
from .layout import Layout


class Embeddings(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.config = config
        self.tokens = parts.table(config, config.vocab_size, rngs)
        self.types = parts.table(config, config.token_types, rngs) if config.token_types else None
        self.positions = parts.table(config, config.max_positions, rngs) if config.learned_positions else None
        self.norm = parts.norm(config, rngs) if config.embedding_norm else None

    @jax.jit
    def __call__(self, tokens: Array, layout: Layout, types: Array | None = None) -> Array:
        x = parts.look_up(self.tokens, jnp.where(layout.real, tokens, 0))
        if self.config.scale_embeddings:
            x *= self.config.width**0.5
        if self.types:
            x += parts.look_up(
                self.types, jnp.zeros_like(tokens) if types is None else jnp.where(layout.real, types, 0)
            )
        if self.positions:
            x += parts.look_up(self.positions, positions.learned_rows(self.config, tokens, layout))
        return self.norm(x) if self.norm else x
