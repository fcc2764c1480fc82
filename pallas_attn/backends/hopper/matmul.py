"""Matmuls by wgmma. Each returns how many it has put in flight: one for each part of its tile."""

from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.backends.mosaic.refs import Ref
from pallas_attn.backends.tma.unpadded import first_columns, for_matmuls


def add_inner_products(acc: Ref, a: Ref | None, b: Ref) -> int:
    """`acc += a·bᵀ`, for two tiles of tokens."""
    assert a is not None
    for left, right in zip(for_matmuls(a), for_matmuls(b), strict=True):
        plgpu.wgmma(acc, left, right.transpose((1, 0)))
    return len(for_matmuls(b))


def add_weighted(acc: Ref | None, weights: Array, b: Ref) -> int:
    """`acc += weights·b`."""
    assert acc is not None
    parts = for_matmuls(b)
    for start, part in zip(first_columns(b), parts, strict=True):
        plgpu.wgmma(acc if len(parts) == 1 else acc.at[:, start : start + part.shape[1]], weights, part)
    return len(parts)
