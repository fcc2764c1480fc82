"""The tokens so far, as a search sees them: `advance` adds one to each row and gives the next logits."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from ..architectures.base import LanguageModel
from ..layers.cache import Cache
from ..layers.layout import Layout
from ..layers.stack import Memory


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cached:
    cache: Cache

    @classmethod
    def start(
        cls,
        model: LanguageModel,
        memory: Memory | None,
        tokens: Array,
        real: Array,
        *,
        room: int,
        dtype: DTypeLike | None,
    ) -> tuple[Array, Self]:
        logits, cache = model.extend(model.init_cache(len(tokens), tokens.shape[1] + room, dtype), tokens, real, memory)
        return logits, cls(cache)

    def advance(self, model: LanguageModel, memory: Memory | None, token: Array) -> tuple[Array, Self]:
        logits, cache = model.extend(self.cache, token[:, None], memory=memory)
        return logits, dataclasses.replace(self, cache=cache)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Recomputed:
    """Runs the whole sequence at every step. It is there to check the cache against."""

    tokens: Array
    real: Array

    @classmethod
    def start(
        cls, model: LanguageModel, memory: Memory | None, tokens: Array, real: Array, *, room: int
    ) -> tuple[Array, Self]:
        spare = (0, 0), (0, room)
        return cls(tokens=jnp.pad(tokens, spare), real=jnp.pad(real, spare))._predict(model, memory)

    def advance(self, model: LanguageModel, memory: Memory | None, token: Array) -> tuple[Array, Self]:
        here = jnp.arange(self.tokens.shape[1]) == self._layout().last[:, None] + 1
        longer = dataclasses.replace(self, tokens=jnp.where(here, token[:, None], self.tokens), real=self.real | here)
        return longer._predict(model, memory)

    def _layout(self) -> Layout:
        return Layout.of(self.tokens, mask=self.real)

    def _predict(self, model: LanguageModel, memory: Memory | None) -> tuple[Array, Self]:
        return model.next_logits(model.decode(self.tokens, self._layout(), memory=memory)), self


type Prefix = Cached | Recomputed
