"""One checked call, as the value that every later stage works on."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_attn.core.arrays import Shape, accumulator_for
from pallas_attn.core.operands import Operands
from pallas_attn.core.storage import Storage
from pallas_attn.core.tuning import Tuning


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The options that are known while tracing."""

    scale: float | None  # None: the scale is traced, and is among the operands.
    scale_is_positive: bool = False  # For one that is traced. It spares each score a multiplication.
    left: int | None = None  # The window, inclusive. Causality is `right = 0`.
    right: int | None = None
    soft_cap: float | None = None
    dropout_rate: float = 0.0
    reproducible: bool = False
    precision: lax.Precision = lax.Precision.DEFAULT  # Of float32 matmuls.
    training: bool = False  # This is a backward pass, or one will follow.
    keys_are_split: bool = False  # These are only some of the keys, as at a step of a ring.
    implementation: str | None = None
    tuning: Tuning = dataclasses.field(default_factory=Tuning)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem:
    query: Array  # [*B, T, H, D]
    key: Array  # [*B, S, K, D], or as `key_storage` says.
    value: Array  # [*B, S, K, Dv], likewise.
    key_storage: Storage = dataclasses.field(default_factory=Storage)
    value_storage: Storage = dataclasses.field(default_factory=Storage)
    operands: Operands[Array]
    settings: Settings = dataclasses.field(metadata={"static": True})

    @property
    def batch(self) -> Shape:
        return self.query.shape[:-3]

    @property
    def heads(self) -> int:
        return self.query.shape[-2]

    @property
    def group(self) -> int:
        """Query heads for each key head."""
        return self.heads // self.key.shape[-2]

    @property
    def queries(self) -> int:
        return self.query.shape[-3]

    @property
    def keys(self) -> int:
        return self.key_storage.tokens(self.key)

    @property
    def out_shape(self) -> Shape:
        return (*self.query.shape[:-1], self.value.shape[-1])

    @property
    def stats_shape(self) -> Shape:
        """The shape of an operand with one number for each row of scores."""
        return (*self.batch, self.heads, self.queries, 1)

    @property
    def accumulator(self) -> jnp.dtype:
        return accumulator_for(self.query.dtype)

    @property
    def is_empty(self) -> bool:
        return not math.prod(self.out_shape) * self.keys

    @property
    def keeps_remainder(self) -> bool:
        """Whether the forward pass keeps more bits of the output than its dtype has."""
        return self.settings.training and self.query.dtype.itemsize == 2

    @property
    def dq_dtype(self) -> jnp.dtype:
        """Where keys have a mean, the parts of dQ from split keys are large and cancel, so they are not rounded."""
        return self.accumulator if self.settings.keys_are_split else self.query.dtype

    @property
    def is_paged(self) -> bool:
        return self.key_storage.table is not None or self.value_storage.table is not None

    @property
    def has_caches(self) -> bool:
        """Whether keys or values are paged, quantized or shared along the batch. Never so in training."""
        is_shared = not self.key.shape[:-3] == self.value.shape[:-3] == self.batch
        return is_shared or bool(jax.tree.leaves((self.key_storage, self.value_storage)))

    def without_caches(self) -> "Problem":
        """The same problem on the arrays that its caches stand for. This copies them."""

        def plain(array: Array, storage: Storage) -> Array:
            x = storage.expand(array, self.operands.key_lengths).astype(self.query.dtype)
            return jnp.broadcast_to(x, (*self.batch, *x.shape[-3:]))

        key, value = plain(self.key, self.key_storage), plain(self.value, self.value_storage)
        return Problem(query=self.query, key=key, value=value, operands=self.operands, settings=self.settings)

    def with_settings(self, **changes: object) -> "Problem":
        return dataclasses.replace(self, settings=dataclasses.replace(self.settings, **changes))  # type: ignore[arg-type]

    def with_operands(self, **changes: Array | tuple[Array, ...] | None) -> "Problem":
        return dataclasses.replace(self, operands=self.operands.replace(**changes))
