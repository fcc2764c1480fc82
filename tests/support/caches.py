"""Caches of each kind, and plain JAX for the arrays that they stand for."""

import jax
import jax.numpy as jnp
import numpy as np

from pallas_attn import Paged, Quantized, dot_product_attention
from tests.support.compare import normal

LENGTHS = np.array([41, 6], np.int32)
TABLE = np.array([[3, 0, 7, 5, 1, 6], [3, -1, 99, 2, 2, 2]], np.int32)  # The rows share their first page.
KINDS = ["shared", "paged", "int8", "paged int8", "paged float8_e4m3fn"]


def cache(kind, seed, K=2, D=16, dtype="float32"):
    """48 slots for each of two rows, with NaN in every float that is not in use."""
    *_, name = kind.split()
    if "paged" in kind:
        unused = np.ones((8, 8), bool)
        unused[[3, 0, 7, 5, 1]] = unused[6, 0] = False
    else:
        unused = np.arange(48) >= LENGTHS[: 1 if kind == "shared" else 2, None]
    unused, x = unused[..., None, None], normal(seed, *unused.shape, K, D, dtype="float32")
    if name in ("shared", "paged"):
        x = np.where(unused, np.nan, x).astype(jnp.dtype(dtype))
    else:
        scales = np.where(unused, np.nan, np.exp(normal(seed + 9, *x.shape[:-1], 1, dtype="float32")) / 40)
        x = Quantized((x * 25 if name == "int8" else np.where(unused, np.nan, x * 25)).astype(jnp.dtype(name)), scales)
    return Paged(x, TABLE) if "paged" in kind else x


def dense(x):
    if isinstance(x, Paged):
        x = jax.tree.map(
            lambda a: jnp.asarray(a, jnp.float32)[x.table.clip(0, 7)].reshape(2, 48, *a.shape[2:]), x.pages
        )
    in_use = np.arange(48)[:, None, None] < LENGTHS[:, None, None, None]
    x = jax.tree.map(lambda a: jnp.where(in_use, a.astype(jnp.float32), 0), x)
    return x.values * x.scales if isinstance(x, Quantized) else x


def decode(q, k, v, **options):
    rules = {"is_causal": True, "query_offset": LENGTHS - q.shape[1], "key_value_seq_lengths": LENGTHS}
    return dot_product_attention(q, k, v, **rules, **options)


def decode_dense(q, k, v, **options):
    return decode(q.astype(jnp.float32), dense(k), dense(v), implementation="reference", **options)


def with_gradients(f):
    """The result of a plain call, and the gradients of all float leaves."""

    def step(*x):
        gradients = jax.grad(lambda x: jnp.sin(f(*x).astype(jnp.float32)).sum(), allow_int=True)(x)
        return f(*x), *(g for g in jax.tree.leaves(gradients) if g.dtype != jax.dtypes.float0)

    return jax.jit(step)
