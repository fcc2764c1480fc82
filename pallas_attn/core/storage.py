"""How the array of a problem's keys or values stands for them, where it is a cache."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Storage:
    """With neither field, the array is the tensor itself. Each batch axis here and of the array may have size 1."""

    # int32 [*b, N]. The array is then a pool [*b, pages * page, K, D]. Every entry is inside it.
    table: Array | None = None
    page: int = dataclasses.field(default=0, metadata={"static": True})
    # Float32 or wider, [*b, S or 1, K or 1, 1], in the order of the keys even if they are paged. The array has 8 bits.
    scales: Array | None = None

    def tokens(self, array: Array) -> int:
        return array.shape[-3] if self.table is None else self.table.shape[-1] * self.page

    def gather(self, array: Array) -> Array:
        """Each row's tokens in order, still unscaled. This copies them."""
        if self.table is None:
            return array
        pages = array.reshape(*array.shape[:-3], array.shape[-3] // self.page, self.page, *array.shape[-2:])
        return join_pages(pages, self.table)

    def expand(self, array: Array, lengths: Array | None) -> Array:
        """The tensor that the array stands for, not yet rounded to the query's dtype nor repeated along the batch."""
        x = self.gather(array)
        if self.scales is None:
            return x
        # What is not in use may be NaN, and must not reach the gradient of the other factor.
        in_use = True if lengths is None else jnp.arange(self.tokens(array))[:, None, None] < lengths
        return jnp.where(in_use, x.astype(self.scales.dtype), 0) * jnp.where(in_use, self.scales, 0)


def join_pages(pages: Array, table: Array) -> Array:
    """From `[*b, P, page, K, D]` and `[*b, N]`, whose entries all name pages, to `[*b, N * page, K, D]`."""
    rows = [index[..., None] for index in np.indices(pages.shape[:-4], np.int32, sparse=True)]
    # On an Explicit mesh a gather must be told how to split its result: rows as they were, then heads.
    of_pages, of_table = jax.typeof(pages).sharding, jax.typeof(table).sharding
    batch = [a or b for a, b in zip(of_table.spec[:-1], of_pages.spec[:-4], strict=True)]
    heads = None if set(jax.tree.leaves(of_pages.spec[-2])) & set(jax.tree.leaves(batch)) else of_pages.spec[-2]
    mesh = of_pages.mesh if of_table.mesh.empty else of_table.mesh
    sharding = jax.NamedSharding(mesh, jax.P(*batch, None, None, heads)) if mesh.explicit_axes else None
    taken = pages.at[*rows, table].get(mode="promise_in_bounds", wrap_negative_indices=False, out_sharding=sharding)
    return taken.reshape(*taken.shape[:-4], table.shape[-1] * pages.shape[-3], *pages.shape[-2:])
