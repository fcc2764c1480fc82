"""The ways in which a model learns where its tokens stand."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from pallas_attn import ALiBi, RelativeBias

from ..config import Config, Rotary
from .layout import Layout, count_earlier

type Bias = Array | ALiBi | RelativeBias


def learned_rows(config: Config, tokens: Array, layout: Layout) -> Array:
    """Each token's row in the table of positions."""
    if config.padding_token is None:
        return layout.positions
    # RoBERTa gives its padding token a position of its own, and does not count it, masked or not.
    skipped = (tokens == config.padding_token) | ~layout.real
    return config.padding_token + jnp.where(skipped, 0, count_earlier(layout.documents, skipped) + 1)


def rotate(x: Array, positions: Array, rotary: Rotary) -> Array:
    """Turns pairs made of one feature from each half of a head, as transformers stores Llama."""
    angles = positions[..., None, None].astype(jnp.float32) * _frequencies(rotary, x.shape[-1])
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


def _frequencies(rotary: Rotary, head_size: int) -> np.ndarray:
    plain = rotary.theta ** -(np.arange(0, head_size, 2) / head_size)
    kept = np.zeros_like(plain)
    if rotary.blended_wavelengths:
        short, long = rotary.blended_wavelengths
        kept = np.interp(plain / (2 * np.pi), (1 / long, 1 / short), (0, 1))
    return (plain * (kept + (1 - kept) / rotary.factor)).astype(np.float32)


class LinearBias(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs, *, causal: bool) -> None:
        self.heads = config.heads

    def __call__(self, layout: Layout, keys: int) -> ALiBi:
        return ALiBi.standard(self.heads)


class BucketBias(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs, *, causal: bool) -> None:
        self.causal, self.max_distance = causal, config.max_distance
        self.embedding = nnx.Param(rngs.normal((config.buckets, config.heads), config.param_dtype) * config.width**-0.5)

    def __call__(self, layout: Layout, keys: int) -> RelativeBias:
        return RelativeBias.t5(self.embedding[...], bidirectional=not self.causal, max_distance=self.max_distance)


class NetworkBias(nnx.Module):
    """FIRE: a dense bias, which a small network makes of the log distance over the log of the query's position."""

    def __init__(self, config: Config, rngs: nnx.Rngs, *, causal: bool, width: int = 32) -> None:
        self.log_stretch = nnx.Param(jnp.zeros((), jnp.float32))
        self.log_threshold = nnx.Param(jnp.log(jnp.float32(config.max_distance)))
        self.up = nnx.Linear(1, width, bias_init=nnx.initializers.normal(0.5), precision=config.precision, rngs=rngs)
        # The softmax would cancel a bias here.
        self.down = nnx.Linear(width, config.heads, use_bias=False, precision=config.precision, rngs=rngs)

    def __call__(self, layout: Layout, keys: int) -> Array:
        queries = jnp.arange(layout.positions.shape[1]) + (0 if layout.offset is None else layout.offset[:, None])
        distances = abs(queries[..., None] - jnp.arange(keys))
        same_in_all_rows = layout.segments is None and layout.offset is None
        reach = jnp.maximum(queries[None] if same_in_all_rows else layout.positions, jnp.exp(self.log_threshold[...]))
        stretch = jnp.exp(self.log_stretch[...])
        ratio = jnp.log1p(stretch * distances) / jnp.log1p(stretch * reach[..., None])
        return jnp.moveaxis(self.down(jax.nn.relu(self.up(ratio[..., None]))), -1, 1)


BIASES: dict[str, type[LinearBias | BucketBias | NetworkBias]] = {
    "alibi": LinearBias,
    "t5": BucketBias,
    "learned+t5": BucketBias,
    "fire": NetworkBias,
}
