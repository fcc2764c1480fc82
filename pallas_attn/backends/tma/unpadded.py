"""Tiles in shared memory whose copies stop at any token and any eighth column, so that no array need be padded.

Matmuls read a tile in groups of 8 rows, and a copy that writes such groups can stop only between them. A tile that is
one swizzle wide has the same bytes with or without the grouping. So each is cut into parts of that width, and each
part has two views: one for matmuls and one for copies.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable
from typing import cast

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_attn.backends.mosaic import compat
from pallas_attn.backends.mosaic.refs import Cut, Ref, Window, matrices, swizzle_for
from pallas_attn.core.arrays import Shape


def part_widths(width: int, dtype: DTypeLike) -> list[int]:
    widest = 128 // jnp.dtype(dtype).itemsize
    return [widest] * (width // widest) + [n for n in (32, 16, 8) if width % widest & n]


def two_views(shape: Shape, dtype: DTypeLike) -> Iterable[Ref]:
    swizzle = plgpu.SwizzleTransform(swizzle_for(shape[-1], dtype))
    return compat.aliased(matrices(shape, dtype), plgpu.SMEM(shape, dtype, transforms=(swizzle,)))


def allocate(shape: Shape, dtype: DTypeLike) -> Ref:
    """It stands in for a `Ref`, as far as windows into its leading axes go."""
    return cast(Ref, _Parts(tuple(two_views((*shape[:-1], n), dtype) for n in part_widths(shape[-1], dtype))))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Parts:
    parts: tuple[Iterable[Ref], ...]
    windows: tuple[Cut | Window, ...] = ()

    @property
    def at(self) -> "_Parts":
        return self

    def __getitem__(self, window: Cut | Window) -> "_Parts":
        return _Parts(self.parts, (*self.windows, window))

    @property
    def shape(self) -> Shape:
        views = self.views(0)
        return (*views[0].shape[:-1], sum(view.shape[-1] for view in views))

    def views(self, which: int) -> list[Ref]:
        return [functools.reduce(lambda ref, window: ref.at[window], self.windows, [*x][which]) for x in self.parts]


def for_matmuls(tile: Ref) -> list[Ref]:
    """The parts of any tile, from left to right, as matmuls and registers reach them."""
    return tile.views(0) if isinstance(tile, _Parts) else [tile]


def for_copies(tile: Ref) -> list[Ref]:
    return tile.views(-1) if isinstance(tile, _Parts) else [tile]


def first_columns(tile: Ref) -> list[int]:
    return list(itertools.accumulate((part.shape[-1] for part in for_matmuls(tile)[:-1]), initial=0))
