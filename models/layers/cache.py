"""Keys and values of the tokens so far. Each row fills its slots from the first, whichever side its padding was on."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..config import Config
from ..tracing import check_even_under_jit
from .layout import Layout

KEY_TILE = 128  # The kernels' widest tile of keys. A cache of whole tiles is read where it lies.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerCache:
    key: Array  # [B, capacity, K, D]
    value: Array
    routed: Array  # [B, experts]: how many tokens have chosen each.

    def write(self, key: Array, value: Array, layout: Layout) -> Self:
        rows = jnp.arange(key.shape[0])[:, None]
        slots = jnp.where(layout.real, layout.positions, self.key.shape[1])
        return dataclasses.replace(
            self,
            key=self.key.at[rows, slots].set(key, mode="drop"),
            value=self.value.at[rows, slots].set(value, mode="drop"),
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Cache:
    layers: tuple[LayerCache, ...]
    lengths: Array  # [B]

    @classmethod
    def empty(cls, config: Config, *, layers: int, rows: int, capacity: int) -> Self:
        if rows < 1 or capacity < 1:
            raise ValueError(f"A cache needs at least one row and one slot, got {rows} rows of capacity {capacity}.")
        shape = (rows, -(-capacity // KEY_TILE) * KEY_TILE, config.key_heads, config.head_size)
        experts = config.experts.count if config.experts else 0

        def layer() -> LayerCache:
            key, value = jnp.zeros(shape, config.dtype), jnp.zeros(shape, config.dtype)
            return LayerCache(key=key, value=value, routed=jnp.zeros((rows, experts), jnp.int32))

        return cls(layers=tuple(layer() for _ in range(layers)), lengths=jnp.zeros(rows, jnp.int32))

    @property
    def capacity(self) -> int:
        return self.layers[0].key.shape[1]

    def check_suits(self, config: Config, layers: int) -> None:
        key = self.layers[0].key
        has = len(self.layers), *key.shape[2:], key.dtype.name
        if has != (needs := (layers, config.key_heads, config.head_size, jnp.dtype(config.dtype).name)):
            raise ValueError(f"The cache has (layers, key heads, head size, dtype) = {has}; this model needs {needs}.")

    def place(self, layout: Layout) -> Layout:
        """Moves new tokens to the end of what each row holds."""
        if layout.positions.shape[0] != self.lengths.shape[0]:
            raise ValueError(f"The cache has {self.lengths.shape[0]} rows, but got {layout.positions.shape[0]}.")
        layout.check_unbroken("A cache")
        placed, lengths = _after(self.lengths, layout)
        _check_room(lengths, self.capacity)
        return placed


@jax.jit
def _after(held: Array, layout: Layout) -> tuple[Layout, Array]:
    lengths = held + layout.real.sum(1, dtype=jnp.int32)
    positions = jnp.where(layout.real, layout.positions + held[:, None], 0)
    left_padding = layout.real.argmax(1).astype(jnp.int32)
    return dataclasses.replace(layout, positions=positions, offset=held - left_padding, lengths=lengths), lengths


def _check_room(lengths: Array, capacity: int) -> None:
    def check(lengths: Array) -> None:
        if (longest := np.asarray(lengths).max()) > capacity:
            raise ValueError(f"The cache overflows: a row needs {longest} slots and its capacity is {capacity}.")

    check_even_under_jit(check, lengths, is_wrong=lengths.max() > capacity)
