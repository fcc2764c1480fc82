"""Checks the query, key and value of a call. The last two may be caches."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_attn import arguments
from pallas_attn.caches import Paged, Quantized
from pallas_attn.core.arrays import Shape, accumulator_for
from pallas_attn.core.storage import Storage, join_pages


class Stored(NamedTuple):
    array: Array
    storage: Storage
    missing: Array | None = None  # [*b, N]: the entries of its table that name no page.

    @property
    def shape(self) -> Shape:
        """That of the tensor that it stands for."""
        batch = self.array.shape[:-3] if self.storage.table is None else self.storage.table.shape[:-1]
        return (*batch, self.storage.tokens(self.array), *self.array.shape[-2:])


class Tensors(NamedTuple):
    query: Array
    key: Stored
    value: Stored

    def spoiled(self, key_lengths: Array | None) -> Array | None:
        """`[*b, 1, 1]`: the rows that use a page that does not exist."""
        spoiled = None
        for _, storage, missing in (self.key, self.value):
            if missing is not None:
                if key_lengths is not None:
                    missing &= jnp.arange(missing.shape[-1]) * storage.page < key_lengths[..., 0, 0]
                spoiled = missing.any(-1) if spoiled is None else spoiled | missing.any(-1)
        return None if spoiled is None else spoiled[..., None, None]


def check(query: object, key: object, value: object) -> Tensors:
    q = arguments.floats("query", query)
    k, v = _stored("key", key, q.dtype), _stored("value", value, q.dtype)
    if any(x.storage.scales is None and x.array.dtype != q.dtype for x in (k, v)):
        raise TypeError(f"query, key and value must share a dtype, got {q.dtype}, {k.array.dtype} and {v.array.dtype}.")
    if q.ndim < 3:
        raise ValueError(f"query must be [*batch, tokens, heads, size], got {q.shape}.")
    shapes = f"query {q.shape}, key {k.shape} and value {v.shape}"
    if any(map(jax.export.is_symbolic_dim, (*q.shape, *k.shape, *v.shape))):
        raise ValueError(f"Tiles are chosen for each shape, so no size may be symbolic, got {shapes}.")
    k, v = (_with_batch(x, q.shape[:-3], shapes) for x in (k, v))
    if k.shape[-3:-1] != v.shape[-3:-1]:
        raise ValueError(f"value must have as many tokens and heads as key, got {shapes}.")
    if q.shape[-1] != k.shape[-1] or not q.shape[-1]:
        raise ValueError(f"query and key must have the same, positive head size, got {shapes}.")
    if not k.shape[-2] or q.shape[-2] % k.shape[-2]:
        raise ValueError(f"The {k.shape[-2]} key heads must divide the {q.shape[-2]} query heads, got {shapes}.")
    if q.dtype.itemsize == 1:  # The weights of a long row would round to zero in 8 bits.
        q = q.astype(jnp.bfloat16)
        k, v = (x._replace(array=x.array.astype(q.dtype)) if x.storage.scales is None else x for x in (k, v))
    return Tensors(q, k, v)


def _stored(name: str, x: object, dtype: jnp.dtype) -> Stored:
    inner = x.pages if isinstance(x, Paged) else x
    array, scales = (
        _quantized(name, inner, dtype) if isinstance(inner, Quantized) else (_plain(name, inner, dtype), None)
    )
    if isinstance(x, Paged):
        return _paged(name, array, scales, x.table)
    if array.ndim < 3:
        raise ValueError(f"{name} must be [*batch, tokens, heads, size], got {array.shape}.")
    return Stored(array, Storage(scales=scales))


def _plain(name: str, x: object, dtype: jnp.dtype) -> Array:
    x = arguments.array(name, x)
    if x.dtype.itemsize == 1 and x.dtype != dtype:
        raise TypeError(
            f"{name} has the 8-bit dtype {x.dtype}, and query has {dtype}. "
            "Pass it as pallas_attn.Quantized(values, scales), with scales=1.0 if it has none."
        )
    return arguments.floats(name, x)


def _quantized(name: str, x: Quantized, dtype: jnp.dtype) -> tuple[Array, Array]:
    if isinstance(x.values, Paged):
        raise TypeError(f"{name} is a Quantized of a Paged. Nest them as Paged(Quantized(values, scales), table).")
    values = arguments.array(f"{name}'s values", x.values)
    if not (values.dtype == jnp.int8 or values.dtype.name.startswith("float8")):
        raise TypeError(f"The values of a Quantized {name} must be int8 or float8, got {values.dtype}.")
    scales = arguments.floats(f"{name}'s scales", x.scales).astype(accumulator_for(dtype))
    return jnp.asarray(values), arguments.with_rank(
        f"{name}'s scales", scales, (*values.shape[:-1], 1), "[..., heads, 1]"
    )


def _paged(name: str, pages: Array, scales: Array | None, given_table: object) -> Stored:
    table = arguments.integers(f"{name}'s table", given_table)
    if pages.ndim != 4 or not all(pages.shape[:2]) or not table.ndim:
        raise ValueError(
            f"A Paged {name} needs one or more pages [pages, tokens in a page, heads, size] and a table "
            f"[*batch, pages in a row], got {pages.shape} and {table.shape}."
        )
    (count, page), batch = pages.shape[:2], table.shape[:-1]
    last = min(count - 1, np.iinfo(table.dtype).max)
    missing, table = jnp.asarray((table < 0) | (table > last)), jnp.asarray(table.clip(0, last).astype(np.int32))
    shared = (1,) * len(batch)
    if scales is not None and scales.shape[:2] == (1, 1):
        scales = scales.reshape(shared + scales.shape[1:])
    elif scales is not None:
        by_token = jnp.broadcast_to(scales, (*shared, len(scales), page, *scales.shape[2:]))
        scales = join_pages(by_token, jnp.minimum(table, len(scales) - 1))
    pool = _with_every_page(pages).reshape(*shared, count * page, *pages.shape[2:])
    return Stored(pool, Storage(table=table, page=page, scales=scales), missing)


def _with_every_page(x: Array) -> Array:
    """On an Explicit mesh, each device needs all of a pool's tokens for the heads that it has."""
    sharding = jax.typeof(x).sharding
    return jax.reshard(x, sharding.update(spec=jax.P(None, None, *sharding.spec[2:]))) if any(sharding.spec[:2]) else x


def _with_batch(x: Stored, batch: Shape, shapes: str) -> Stored:
    """Gives it as many batch axes as the query has. `jax.nn` takes an unbatched array as a batch of one."""
    own = x.shape[:-3]
    if len(own) != len(batch) and {len(own), len(batch)} == {0, 1} and own in ((), (1,)):
        return jax.tree.map(lambda leaf: leaf[0] if own else leaf[None], x)
    if len(own) != len(batch) or any(n not in (1, m) for n, m in zip(own, batch, strict=True)):
        raise ValueError(f"Expected the same batch axes, or size 1 where key and value are shared, got {shapes}.")
    return x
