"""What the architectures share at either end of their stacks."""

import dataclasses
from collections.abc import Callable
from typing import Self, TypedDict, Unpack

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from ..config import Config
from ..layers import parts
from ..layers.cache import Cache
from ..layers.embeddings import Embeddings
from ..layers.layout import Layout
from ..layers.stack import Memory, Run, Stack
from . import inputs


class Runtime(TypedDict, total=False):
    """The settings that can change while the weights stay."""

    implementation: str | None
    attention_fn: Callable[..., Array]
    dtype: DTypeLike


class Model(nnx.Module):
    def __init__(self, config: Config, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.embeddings = Embeddings(config, rngs)

    @classmethod
    def abstract(cls, config: Config) -> Self:
        """A model with shapes in place of weights."""
        return jax.eval_shape(lambda: cls(config, rngs=nnx.Rngs(0)))

    def replace(self, **changes: Unpack[Runtime]) -> Self:
        """The same weights under another `implementation`, `attention_fn` or `dtype`."""
        if unknown := changes.keys() - Runtime.__optional_keys__:
            raise TypeError(f"replace takes implementation, attention_fn and dtype, got {', '.join(sorted(unknown))}.")
        structure = jax.tree.structure(self.abstract(dataclasses.replace(self.config, **changes)))
        return jax.tree.unflatten(structure, jax.tree.leaves(self))


class LanguageModel(Model):
    """A model that predicts each next token."""

    decoder: Stack

    def __init__(self, config: Config, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs=rngs)
        self.head = None if config.tied else parts.table(config, config.vocab_size, rngs)

    @jax.jit
    def logits(self, hidden: Array) -> Array:
        """In float32, so that rounding makes no ties between tokens."""
        config = self.config
        table = (self.head or self.embeddings.tokens).embedding[...].astype(config.dtype)
        logits = jnp.einsum(
            "...w,vw->...v", hidden, table, precision=config.precision, preferred_element_type="float32"
        )
        return logits * config.width**-0.5 if config.scale_output else logits

    def decode(self, tokens: Array, layout: Layout, *, cache: Cache | None = None, memory: Memory | None = None) -> Run:
        if (memory is None) != (self.decoder.blocks[0].cross is None):
            raise ValueError("An encoder-decoder needs memory=model.encode(input_ids), and a decoder takes none.")
        return self.decoder(self.embeddings(tokens, layout), layout, cache=cache, memory=memory)

    @jax.jit
    def next_logits(self, run: Run) -> Array:
        return self.logits(jnp.take_along_axis(run.hidden, run.layout.last[:, None, None], axis=1)[:, 0])

    def init_cache(self, rows: int, capacity: int) -> Cache:
        """An empty cache with room for at least `capacity` tokens in each row."""
        return Cache.empty(self.config, layers=len(self.decoder.blocks), rows=rows, capacity=capacity)

    def extend(
        self, cache: Cache, input_ids: ArrayLike, attention_mask: ArrayLike | None = None, memory: Memory | None = None
    ) -> tuple[Array, Cache]:
        """Adds a prompt or a single token to each row. Returns the next token's logits, `[B, vocab]`, and the cache."""
        tokens, layout = inputs.tokens_and_layout(self.config, input_ids, mask=attention_mask)
        cache.check_suits(self.config, len(self.decoder.blocks))
        layout = cache.place(layout)
        inputs.check_positions(self.config, layout.positions)
        run = self.decode(tokens, layout, cache=cache, memory=memory)
        assert run.cache is not None
        return self.next_logits(run), run.cache
