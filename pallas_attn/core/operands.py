"""The array options of a call, each declared once.

Tiling, `vmap`, sharding, decoding and the kernels' loads all follow from an operand's shape and its declaration. To
add one, give it a field here, fill it in `api`, and use it in `algorithm` and in `reference`.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import field

import jax

from pallas_attn.core.formula import Formula


@dataclasses.dataclass(frozen=True)
class Declaration:
    """What the metadata of a field of `Operands` may say."""

    masked_only: bool = False  # Tiles that the block mask calls full do without it.
    hides: bool = False  # It can make whole tiles empty.
    positional: bool = False  # It depends on where the queries stand among the keys.
    by_key_head: bool = False  # It is the same within a group. In the kernels it may have only the key heads.
    tiled: bool = True  # Its last two axes are those of the scores. If not, they are never cut.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Operands[T]:
    """Every array option, each with the axes of the scores, `[*B, H, T, S]`, and size 1 where it is shared.

    The same tree also holds one tile of each, their gradients, and anything else that exists once for each.
    """

    scale: T | None = None
    biases: tuple[T, ...] = ()
    bias_formulas: tuple[Formula[T], ...] = ()
    slopes: T | None = field(default=None, metadata={"positional": True})
    table: T | None = field(default=None, metadata={"positional": True, "tiled": False})  # [*b, H, 1, 2R + 1]
    sinks: T | None = None
    mask: T | None = field(default=None, metadata={"masked_only": True, "hides": True})
    mask_formulas: tuple[Formula[T], ...] = field(default=(), metadata={"masked_only": True, "hides": True})
    # Padding is -1 among the queries and -2 among the keys, so equality alone decides.
    query_segments: T | None = field(default=None, metadata={"masked_only": True, "hides": True})
    key_segments: T | None = field(default=None, metadata={"masked_only": True, "hides": True})
    query_lengths: T | None = None
    key_lengths: T | None = None
    offset: T | None = None
    # The two factors of the dropout hash.
    query_noise: T | None = None
    key_noise: T | None = None
    # For tensors that a back end holds in another range than their own: factors on q·k and on the values.
    key_scales: T | None = field(default=None, metadata={"by_key_head": True})
    value_scales: T | None = field(default=None, metadata={"by_key_head": True})
    # Likewise, but 1 for all tokens except a few.
    query_outliers: T | None = field(default=None, metadata={"masked_only": True})
    key_outliers: T | None = field(default=None, metadata={"masked_only": True, "by_key_head": True})
    value_outliers: T | None = field(default=None, metadata={"masked_only": True, "by_key_head": True})

    def map[U](self, f: Callable[[T, Declaration], U | None]) -> "Operands[U]":
        changes = {}
        for operand in dataclasses.fields(self):
            declaration = Declaration(**operand.metadata)
            changes[operand.name] = jax.tree.map(lambda x, d=declaration: f(x, d), getattr(self, operand.name))
        return Operands(**changes)

    def where(self, keep: Callable[[T, Declaration], bool]) -> "Operands[T]":
        """These operands, with `None` for those that fail the test."""
        return self.map(lambda x, declaration: x if keep(x, declaration) else None)

    @property
    def tiled(self) -> "Operands[T]":
        return self.where(lambda _, declaration: declaration.tiled)

    @property
    def has_biases(self) -> bool:
        """Whether there are any besides those of position."""
        return bool(self.biases or self.bias_formulas)

    def leaves(self) -> list[T]:
        return jax.tree.leaves(self)

    def replace(self, **changes: T | tuple[T | Formula[T], ...] | None) -> "Operands[T]":
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]
