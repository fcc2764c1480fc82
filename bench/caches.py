"""Decoding from paged and 8-bit caches."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import pallas_attn
from bench.workload import Inputs, Workload


@dataclasses.dataclass(frozen=True, kw_only=True)
class CachedDecoding(Workload):
    """The peers get the plain 16-bit cache that ours stands for, as `k` and `v`, and pay nothing to make it."""

    page: int | None = None  # Its tokens. The pages lie in a random order.
    cache_dtype: str | None = None  # With a float32 scale for each token and head.

    def for_peers(self) -> Workload:
        return Workload(**{field.name: getattr(self, field.name) for field in dataclasses.fields(Workload)})

    def _table(self, page: int) -> np.ndarray:
        pages = self.batch * math.ceil(self.tokens / page)
        return np.random.default_rng(0).permutation(pages).astype(np.int32).reshape(self.batch, -1)

    def _stored(self, x: Array) -> Array:
        if self.page is None:
            return x
        pages = jnp.pad(x, [(0, 0), (0, -self.tokens % self.page), (0, 0), (0, 0)]).reshape(-1, self.page, *x.shape[2:])
        return pages[np.argsort(self._table(self.page).ravel())]

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def _cache(self, name: str, x: Array) -> Inputs:
        if self.cache_dtype is None:
            return {f"{name} values": self._stored(x)}
        is_integer = jnp.issubdtype(self.cache_dtype, jnp.integer)
        greatest = float((jnp.iinfo(self.cache_dtype) if is_integer else jnp.finfo(self.cache_dtype)).max)
        scales = abs(x).max(-1, keepdims=True).astype(jnp.float32) / greatest
        # Without the barrier, XLA may leave out the rounding that the plain cache must share.
        values = jax.lax.optimization_barrier(
            (jnp.rint(x / scales) if is_integer else x / scales).astype(self.cache_dtype)
        )
        plain = (values.astype(jnp.float32) * scales).astype(x.dtype)
        return {name: plain, f"{name} values": self._stored(values), f"{name} scales": self._stored(scales)}

    def inputs(self) -> Inputs:
        x = super().inputs()
        x |= self._cache("k", x["k"]) | self._cache("v", x["v"])
        return x | {"page table": jax.device_put(self._table(self.page))} if self.page else x

    def keys_and_values(self, x: Inputs) -> tuple[object, object]:
        def cache(name: str) -> object:
            values = x[f"{name} values"]
            stored = pallas_attn.Quantized(values, x[f"{name} scales"]) if self.cache_dtype else values
            return pallas_attn.Paged(stored, x["page table"]) if self.page else stored

        return cache("k"), cache("v")

    def bytes_of_a_key(self) -> int:
        return self.size + 4 if self.cache_dtype else super().bytes_of_a_key()
