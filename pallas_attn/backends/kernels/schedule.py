"""The order in which row tiles are worked on."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_attn.backends.kernels.feed import Feed, Kind
from pallas_attn.backends.kernels.tiles import divide
from pallas_attn.problem import Index, Problem, Shape


class Item(NamedTuple):
    row: Array  # Of the flattened batch.
    head: Array
    rank: Array  # Of its row tile: the longest comes first.


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A stream is one head of one row. Streams go one after another, so that their columns stay in L2."""

    rows: int
    heads: int
    tiles: int
    cores: int
    rows_first: bool  # Neighbouring streams differ in their row, not their head.
    abreast: int  # So many neighbours share data, and advance through their tiles together.
    chained: int = 1  # So many neighbours go through one block in turn, which fixes the order of their sums.

    @staticmethod
    def of(
        problem: Problem, feed: Feed, heads_per_item: int, tiles: int, cores: int, added: Sequence[Shape] = ()
    ) -> "Schedule":
        """`added` has the axes `[*b, h]` of each gradient that is added up in place."""
        rows, heads = math.prod(problem.batch), problem.heads // heads_per_item
        if problem.settings.reproducible and added:
            by_rows = any(math.prod(outer[:-1]) < rows for outer in added)
            by_heads = any(outer[-1] == 1 for outer in added)
            return Schedule(rows, heads, tiles, cores, by_rows, 1, rows**by_rows * heads**by_heads)
        if any(math.prod(source.outer[:-1]) < rows and source.outer[-1] > 1 for source in feed.of(Kind.TILE)):
            return Schedule(rows, heads, tiles, cores, rows_first=True, abreast=min(rows, 16))
        return Schedule(rows, heads, tiles, cores, False, abreast=1 if feed.grid.transposed else problem.group)

    @property
    def units(self) -> int:
        """A unit is what one block takes at a time."""
        return self.rows * self.heads // self.chained * self.tiles

    def item(self, unit: Array, link: Index) -> Item:
        streams = self.units // self.tiles
        # The last streams also go abreast, so that no long item starts just before the end.
        last = min(streams, -(-2 * self.cores // self.tiles))
        first_of_last = (streams - last) // self.abreast * self.abreast
        first = jnp.minimum(divide(unit, self.abreast * self.tiles)[0] * self.abreast, first_of_last)
        width = jnp.where(first == first_of_last, jnp.int32(streams - first_of_last), jnp.int32(self.abreast))
        rank, within = divide(unit - first * self.tiles, width)
        major, minor = divide((first + within) * self.chained + link, self.rows if self.rows_first else self.heads)
        return Item(minor, major, rank) if self.rows_first else Item(major, minor, rank)

    def each_item[C](self, unit: Array, body: Callable[[Item, C], C], carry: C) -> C:
        return lax.fori_loop(
            jnp.int32(0), jnp.int32(self.chained), lambda link, c: body(self.item(unit, link), c), carry
        )
