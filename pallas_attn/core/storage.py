"""How the array of a problem's keys or values stands for them, where it is a cache."""

import dataclasses

import jax
import jax.numpy as jnp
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
        pages = array.reshape(*array.shape[:-3], -1, self.page, *array.shape[-2:])
        gathered = jnp.take_along_axis(pages, self.table[..., None, None, None], -4, mode="promise_in_bounds")
        return gathered.reshape(*gathered.shape[:-4], -1, *array.shape[-2:])
