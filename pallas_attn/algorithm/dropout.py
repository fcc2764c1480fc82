"""Dropout as a function of the key and the indices, so that no mask is stored.

Each query (of each row and head) and each key position gets a well-mixed odd word. A weight is kept if
the product of its two words, modulo 2³², is large enough: multiply-shift hashing, which costs a
kernel one multiplication for each score. The words are operands like any other, so they follow the
tokens through tiling and sharding.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_attn.core.arrays import Shape
from pallas_attn.core.operands import Operands


def _mix(x: Array) -> Array:
    """MurmurHash3's finaliser: a bijection in which every bit affects every other."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _words(seed: Array, shape: Shape) -> Array:
    state = seed[0]
    for axis in range(len(shape)):
        state = _mix(_mix(state + lax.broadcasted_iota(jnp.uint32, shape, axis)) ^ seed[1])
    return lax.bitcast_convert_type(state | 1, jnp.int32)


def noise(rng: Array, batch: int, heads: int, queries: int, keys: int) -> tuple[Array, Array]:
    """The words of the queries, `[batch, heads, queries]`, and of the keys, `[keys]`."""
    seeds = jax.random.bits(rng, (2, 2), jnp.uint32)
    return _words(seeds[0], (batch, heads, queries)), _words(seeds[1], (keys,))


def drop(x: Array, tile: Operands[Array], rate: float) -> Array:
    """Zeroes the dropped entries. The caller multiplies by `gain`, wherever that is cheapest."""
    if tile.query_noise is None or tile.key_noise is None:
        return x
    threshold = min(round(rate * 2**32), 2**32 - 1) - 2**31
    return jnp.where(tile.query_noise * tile.key_noise >= threshold, x, 0)


def gain(rate: float) -> float:
    return 1 / (1 - rate) if rate < 1 else 0.0
