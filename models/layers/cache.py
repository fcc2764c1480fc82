"""Keys and values of the tokens so far. Each row fills its slots from the first, whichever side its padding was on."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from pallas_attn import Quantized

from ..config import Config
from ..tracing import check_even_under_jit
from .layout import Layout

KEY_TILE = 128  # The kernels' widest tile of keys. A cache of whole tiles is read where it lies.
EIGHT_BITS = {"int8": 127, "float8_e4m3fn": 448}  # With the greatest value of each.

type Stored = Array | Quantized


@dataclasses.dataclass(frozen=True, kw_only=True)
class View:
    """What new tokens attend to."""

    key: Stored
    value: Stored
    lengths: Array  # [B]: the slots in use.
    offset: Array | None  # [B]: the slot that lines up with the first query. None: slots have no order, and all count.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerCache:
    key: Stored  # [B, slots, K, D]
    value: Stored
    routed: Array  # [B, experts]: how many tokens have chosen each.
    # A sliding layer keeps only this many tokens, each in the slot `position % window`.
    window: int | None = dataclasses.field(metadata={"static": True})

    def add(self, key: Array, value: Array, layout: Layout, *, needs_order: bool) -> tuple[Self, View]:
        """The cache with these tokens in it, and the keys that they attend to."""
        lengths, offset, positions = layout.lengths, layout.offset, layout.positions
        assert lengths is not None
        assert offset is not None
        if (window := self.window) is None:
            cache = self._write(key, value, positions, where=layout.real)
            return cache, View(key=cache.key, value=cache.value, lengths=lengths, offset=offset)
        lasting = layout.real & (positions >= lengths[:, None] - window)
        cache = self._write(key, value, positions % window, where=lasting)
        if key.shape[1] == 1 and not needs_order:
            return cache, View(key=cache.key, value=cache.value, lengths=jnp.minimum(lengths, window), offset=None)
        # Later tokens overwrite keys that earlier ones still see, so these read a copy: the old keys, then the new.
        oldest = jnp.maximum(lengths - layout.real.sum(1, dtype=jnp.int32) - window, 0)
        in_order = (oldest[:, None] + jnp.arange(_whole_tiles(window + key.shape[1]))) % window
        copy = self._read(in_order)._write(key, value, positions - oldest[:, None], where=layout.real)
        return cache, View(key=copy.key, value=copy.value, lengths=lengths - oldest, offset=offset - oldest)

    def _read(self, slots: Array) -> Self:
        key, value = jax.tree.map(lambda x: x[_rows(slots), slots], (self.key, self.value))
        return dataclasses.replace(self, key=key, value=value)

    def _write(self, key: Array, value: Array, slots: Array, *, where: Array) -> Self:
        def write(stored: Array, new: Array) -> Array:
            return stored.at[_rows(slots), jnp.where(where, slots, stored.shape[1])].set(new, mode="drop")

        new = _encoded(key, like=self.key), _encoded(value, like=self.value)
        keys, values = jax.tree.map(write, (self.key, self.value), new)
        return dataclasses.replace(self, key=keys, value=values)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Cache:
    layers: tuple[LayerCache, ...]
    lengths: Array  # [B]
    capacity: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def empty(cls, config: Config, *, layers: int, rows: int, capacity: int, dtype: DTypeLike | None = None) -> Self:
        if rows < 1 or capacity < 1:
            raise ValueError(f"A cache needs at least one row and one slot, got {rows} rows of capacity {capacity}.")
        capacity, experts = _whole_tiles(capacity), config.experts.count if config.experts else 0

        def layer(window: int | None) -> LayerCache:
            shape = (rows, _whole_tiles(window or capacity), config.key_heads, config.head_size)
            key, value = _zeros(shape, config, dtype), _zeros(shape, config, dtype)
            return LayerCache(key=key, value=value, routed=jnp.zeros((rows, experts), jnp.int32), window=window)

        caches = tuple(map(layer, _windows(config, layers, capacity)))
        return cls(layers=caches, lengths=jnp.zeros(rows, jnp.int32), capacity=capacity)

    def check_suits(self, config: Config, layers: int) -> None:
        key = self.layers[0].key
        dtype = jnp.dtype(config.dtype).name
        shape, stands_for = (np.shape(key.values), dtype) if isinstance(key, Quantized) else (key.shape, key.dtype.name)
        has = len(self.layers), *shape[2:], stands_for
        if has != (needs := (layers, config.key_heads, config.head_size, dtype)):
            raise ValueError(f"The cache has (layers, key heads, head size, dtype) = {has}; this model needs {needs}.")
        if (kept := [layer.window for layer in self.layers]) != (windows := _windows(config, layers, self.capacity)):
            raise ValueError(f"The cache's layers have the windows {kept}; this model needs {windows}.")

    def place(self, layout: Layout) -> Layout:
        """Moves new tokens to the end of what each row holds."""
        if layout.positions.shape[0] != self.lengths.shape[0]:
            raise ValueError(f"The cache has {self.lengths.shape[0]} rows, but got {layout.positions.shape[0]}.")
        layout.check_unbroken("A cache")
        placed, lengths = _after(self.lengths, layout)
        _check_room(lengths, self.capacity)
        return placed


def _zeros(shape: tuple[int, ...], config: Config, dtype: DTypeLike | None) -> Stored:
    if dtype is None or jnp.dtype(dtype) == config.dtype:
        return jnp.zeros(shape, config.dtype)
    if jnp.dtype(dtype).name not in EIGHT_BITS:
        raise ValueError(
            f"A cache holds {', '.join(EIGHT_BITS)} or the model's {config.dtype}, got {jnp.dtype(dtype)}."
        )
    return Quantized(values=jnp.zeros(shape, dtype), scales=jnp.zeros((*shape[:-1], 1), jnp.float32))


def _encoded(x: Array, *, like: Stored) -> Stored:
    """In eight bits each head of each token has a scale of its own, so no token's rounding depends on another."""
    if not isinstance(like, Quantized):
        return x
    dtype, x = jnp.result_type(like.values), x.astype(jnp.float32)
    scales = abs(x).max(-1, keepdims=True) / EIGHT_BITS[dtype.name]
    values = x / jnp.where(scales > 0, scales, 1)
    return Quantized(values=(jnp.round(values) if dtype == jnp.int8 else values).astype(dtype), scales=scales)


def _rows(like: Array) -> Array:
    return jnp.arange(len(like))[:, None]


def _whole_tiles(slots: int) -> int:
    return -(-slots // KEY_TILE) * KEY_TILE


def _windows(config: Config, layers: int, capacity: int) -> list[int | None]:
    """For each layer, how many tokens it keeps, if that is fewer than all."""
    reaches = [config.reach(layer) for layer in range(layers)]
    return [None if reach is None or reach + 1 >= capacity else reach + 1 for reach in reaches]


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
