"""Biases that depend on position alone, and so are never stored as T by S."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from pallas_attn.core.arrays import accumulator_for
from pallas_attn.core.tracing import usual_rules


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ALiBi:
    """Adds `-slopes[h] * |key position - query position|`. `slopes` is `[H]`."""

    slopes: ArrayLike

    @classmethod
    def standard(cls, num_heads: int) -> "ALiBi":
        """The slopes of the ALiBi paper and of BLOOM, for any number of heads."""
        if num_heads < 1:
            raise ValueError(f"num_heads must be at least 1, got {num_heads}.")
        # Heads past the last power of two take every other slope of the next power's series.
        power = 1 << (int(num_heads).bit_length() - 1)
        steps = np.concatenate([np.arange(1, power + 1), np.arange(num_heads - power) + 0.5])
        return cls(np.exp2(-8 * steps / power).astype(np.float32))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RelativeBias:
    """Adds `table[h, R + clip(key position - query position, -R, R)]`. `table` is `[H, 2R + 1]`."""

    table: ArrayLike

    @classmethod
    @usual_rules()
    def t5(cls, embedding: ArrayLike, *, bidirectional: bool, max_distance: int = 128) -> "RelativeBias":
        """T5's bucketed bias, differentiable back to its `[buckets, heads]` embedding.

        Encoders are `bidirectional`; decoders are not. The table is float32 or wider, so that the
        gradients of the distances in one bucket are added before they are rounded.
        """
        embedding = jnp.asarray(embedding)
        if embedding.ndim != 2:
            raise ValueError(f"embedding must have shape [buckets, heads], got {embedding.shape}.")
        buckets = _t5_buckets(embedding.shape[0], bidirectional, max_distance)
        wide = embedding.astype(accumulator_for(embedding.dtype))
        # A gather's gradient is a scatter, which a GPU adds up in no fixed order.
        chosen = buckets == np.arange(embedding.shape[0])[:, None]
        return cls(jnp.where(chosen[:, None], wide[..., None], 0).sum(0))


def _t5_buckets(count: int, bidirectional: bool, max_distance: int) -> np.ndarray:
    """The bucket of each distance from `-max_distance` to `max_distance`."""
    side = count // 2 if bidirectional else count
    exact = side // 2
    if not 0 < exact < max_distance:
        raise ValueError(
            f"An embedding of {count} buckets has {exact} for exact distances; it needs at least one, "
            f"and max_distance must exceed their number, got {max_distance}."
        )
    offset = np.arange(-max_distance, max_distance + 1)
    distance = abs(offset) if bidirectional else np.maximum(-offset, 0)
    # In float32, as the checkpoints were trained: some distances fall exactly between two buckets.
    growth = np.log(np.maximum(distance, exact).astype(np.float32) / exact) / math.log(max_distance / exact)
    far = np.minimum(exact + (growth * (side - exact)).astype(int), side - 1)
    return np.where(distance < exact, distance, far) + side * (bidirectional & (offset > 0))


type Bias = ArrayLike | ALiBi | RelativeBias | Callable[[], Bias | tuple[Bias, ...]]
