"""What the architectures share at either end of their stacks."""

import dataclasses
from collections.abc import Callable
from typing import Self, TypedDict, Unpack

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from ..config import Config, Source
from ..layers import parts
from ..layers.cache import Cache
from ..layers.embeddings import Embeddings
from ..layers.layout import Layout
from ..layers.stack import Memory, Run, Stack
from . import inputs


class Changes(TypedDict, total=False):
    """What can change while the weights stay."""

    implementation: str | None
    attention_fn: Callable[..., Array]
    dtype: DTypeLike
    source: Source | None


class Model(nnx.Module):
    def __init__(self, config: Config, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.source: Source | None = None
        self.embeddings = Embeddings(config, rngs)

    @classmethod
    def abstract(cls, config: Config) -> Self:
        """A model with shapes in place of weights."""
        return jax.eval_shape(lambda: cls(config, rngs=nnx.Rngs(0)))

    def replace(self, **changes: Unpack[Changes]) -> Self:
        """The same weights under another `implementation`, `attention_fn`, `dtype` or `source`."""
        if unknown := changes.keys() - Changes.__optional_keys__:
            raise TypeError(f"replace takes {', '.join(Changes.__annotations__)}; got {', '.join(sorted(unknown))}.")
        source = changes.pop("source", self.source)
        abstract = self.abstract(dataclasses.replace(self.config, **changes))  # type: ignore[misc]
        abstract.source = source
        return jax.tree.unflatten(jax.tree.structure(abstract), jax.tree.leaves(self))


class LanguageModel(Model):
    """A model that predicts each next token."""

    decoder: Stack

    def __init__(self, config: Config, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs=rngs)
        self.head = None if config.tied else parts.table(config, config.vocab_size, rngs)

    @jax.jit
    def logits(self, hidden: Array) -> Array:
        config = self.config
        logits = parts.token_logits(config, hidden, (self.head or self.embeddings.tokens).embedding[...])
        if config.scale_output:
            logits *= config.width**-0.5
        return config.logit_cap * jnp.tanh(logits / config.logit_cap) if config.logit_cap else logits

    def decode(
        self,
        tokens: Array,
        layout: Layout,
        *,
        cache: Cache | None = None,
        memory: Memory | None = None,
        dropout_key: ArrayLike | None = None,
    ) -> Run:
        if (memory is None) != (self.decoder.blocks[0].cross is None):
            raise ValueError("An encoder-decoder needs memory=model.encode(input_ids), and a decoder takes none.")
        return self.decoder(
            self.embeddings(tokens, layout), layout, cache=cache, memory=memory, dropout_key=dropout_key
        )

    @jax.jit
    def next_logits(self, run: Run) -> Array:
        return self.logits(jnp.take_along_axis(run.hidden, run.layout.last[:, None, None], axis=1)[:, 0])

    def init_cache(self, rows: int, capacity: int, dtype: DTypeLike | None = None) -> Cache:
        """An empty cache with room for at least `capacity` tokens in each row. `dtype` may be int8 or float8_e4m3fn."""
        return Cache.empty(self.config, layers=len(self.decoder.blocks), rows=rows, capacity=capacity, dtype=dtype)

    def extend(
        self,
        cache: Cache,
        input_ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        memory: Memory | None = None,
        *,
        all_logits: bool = False,
    ) -> tuple[Array, Cache]:
        """Adds tokens to each row. Returns the next token's logits, `[B, vocab]`, and a new cache.

        With `all_logits` it returns those that follow each of the tokens, `[B, T, vocab]`.
        """
        tokens, layout = inputs.tokens_and_layout(self.config, input_ids, mask=attention_mask)
        cache.check_suits(self.config, len(self.decoder.blocks))
        layout = cache.place(layout)
        inputs.check_positions(self.config, layout.positions)
        run = self.decode(tokens, layout, cache=cache, memory=memory)
        assert run.cache is not None
        return self.logits(run.hidden) if all_logits else self.next_logits(run), run.cache
