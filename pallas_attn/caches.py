"""Keys and values as caches keep them: in pages, in eight bits, or both."""

import dataclasses

import jax
from jax.typing import ArrayLike


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """Stands for `values * scales`, in the dtype of the query.

    Attributes:
        values: int8 or float8, `[..., K, D]`.
        scales: Floats that broadcast to `[..., K, 1]`: one for the tensor, for each head, or for each token.
    """

    values: ArrayLike
    scales: ArrayLike


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Paged:
    """Stands for `pages[table]`, joined to `[*B, N * page, K, D]`.

    Attributes:
        pages: `[P, page, K, D]`, or a `Quantized` of that shape.
        table: Integers `[*B, N]`. Entries past a row's `key_value_seq_lengths` may hold anything. An earlier one that
            names no page makes that row's results NaN.
    """

    pages: ArrayLike | Quantized
    table: ArrayLike


type KeysOrValues = ArrayLike | Quantized | Paged
