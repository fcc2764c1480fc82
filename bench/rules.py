"""Masks and biases that `dot_product_attention` has no argument for, and takes as functions.

Calling one gives its array. A peer is also told what a user would know of its structure.
"""

import abc
import dataclasses

import jax.numpy as jnp
from jax import Array

from pallas_attn.core.arrays import round_up

type Band = tuple[int | None, int]  # As `local_window_size`.


def indices(*, batch: int, queries: int, keys: int) -> tuple[Array, Array, Array]:
    """Row, query and key, each along its own axis of the scores."""
    return jnp.arange(batch)[:, None, None, None], jnp.arange(queries)[None, None, :, None], jnp.arange(keys)[None]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class MaskRule(abc.ABC):
    batch: int
    tokens: int

    @abc.abstractmethod
    def visible(self, b: Array, i: Array, j: Array) -> Array:
        """Whether query `i` of row `b` sees key `j`. With only operators and indexing, it serves PyTorch too."""

    @property
    def band(self) -> Band | None:
        """A window that holds every visible key. Its sides are rounded up, so that padding by them stays aligned."""
        return None

    def __call__(self) -> Array:
        return self.visible(*indices(batch=self.batch, queries=self.tokens, keys=self.tokens))


class Causal(MaskRule):
    def visible(self, b: Array, i: Array, j: Array) -> Array:
        return j <= i


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Prefix(MaskRule):
    """Causal, but for a prefix that is visible throughout, as in PaliGemma."""

    lengths: Array  # [B]
    longest: int  # A bound on them.

    def visible(self, b: Array, i: Array, j: Array) -> Array:
        return (j <= i) | (j < self.lengths[b])


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class ImageBlocks(MaskRule):
    """Causal, but the tokens of one image all see each other, as in Gemma 3."""

    images: Array  # [B, T]: each token's image, or -1 for text.
    image_tokens: int

    def visible(self, b: Array, i: Array, j: Array) -> Array:
        return (j <= i) | ((self.images[b, i] == self.images[b, j]) & (self.images[b, i] >= 0))

    @property
    def band(self) -> Band:
        return None, round_up(self.image_tokens, 8)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Neighbourhood(MaskRule):
    """Tokens are pixels in rows of `width`, and each sees a square around itself."""

    width: int
    radius: int

    def visible(self, b: Array, i: Array, j: Array) -> Array:
        down, across = j // self.width - i // self.width, j % self.width - i % self.width
        return (abs(down) <= self.radius) & (abs(across) <= self.radius)

    @property
    def band(self) -> Band:
        reach = round_up(self.radius * (self.width + 1), 8)
        return reach, reach


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class ForgettingGate:
    """The bias of the Forgetting Transformer: the sum of the log gates between a key and a query."""

    sums: Array  # [B, H, T]: the running sum of the log gates.

    def __call__(self) -> Array:
        return self.sums[..., :, None] - self.sums[..., None, :]
