"""The order in which row tiles are worked on."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_attn.backends.mosaic.aux_inputs import AuxInputs, AuxKind
from pallas_attn.backends.mosaic.refs import divide
from pallas_attn.core.arrays import Index, Shape
from pallas_attn.core.problem import Problem


class WorkTile(NamedTuple):
    batch: Array  # The index into the flattened batch, or that of a bundle.
    head: Array  # Among the heads, or among the runs of them that share a work tile.
    rank: Array  # Of its row tile: the longest comes first.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Schedule:
    """A sequence is one head of one batch index. Sequences go one after another, so that their columns stay in L2."""

    batch_size: int
    heads: int
    row_tiles: int
    cores: int
    batch_first: bool = False  # Neighbouring sequences differ in their batch index, not their head.
    l2_group: int = 1  # So many neighbours share data, and advance through their row tiles together.
    chained: int = 1  # So many neighbours go through one block in turn, which fixes the order of their sums.

    @staticmethod
    def of(
        problem: Problem,
        aux: AuxInputs,
        *,
        heads: int,
        row_tiles: int,
        cores: int,
        members: int = 1,
        accumulated: Sequence[Shape] = (),
    ) -> "Schedule":
        """`accumulated` has the axes `[*b, h]` of each operand's gradient that is added up in place."""
        batch_size = math.prod(problem.batch)
        bundles = -(-batch_size // members)
        plain = Schedule(batch_size=bundles, heads=heads, row_tiles=row_tiles, cores=cores)
        if problem.settings.reproducible and accumulated:
            over_batch = any(math.prod(outer[:-1]) < batch_size for outer in accumulated)
            over_heads = any(outer[-1] == 1 for outer in accumulated)
            chained = bundles**over_batch * heads**over_heads
            return dataclasses.replace(plain, batch_first=over_batch, chained=chained)
        if any(math.prod(bias.outer[:-1]) < batch_size and bias.outer[-1] > 1 for bias in aux.of(AuxKind.TILE)):
            return dataclasses.replace(plain, batch_first=True, l2_group=min(bundles, 16))
        return dataclasses.replace(plain, l2_group=1 if aux.grid.transposed else problem.group)

    @property
    def work_ids(self) -> int:
        """A block takes one work id at a time: one work tile, or a chain of them."""
        return self.batch_size * self.heads // self.chained * self.row_tiles

    def work_tile(self, work_id: Array, link: Index) -> WorkTile:
        sequences = self.work_ids // self.row_tiles
        # The last sequences also form a group, so that no long tile starts just before the end.
        last = min(sequences, -(-2 * self.cores // self.row_tiles))
        first_of_last = (sequences - last) // self.l2_group * self.l2_group
        first = jnp.minimum(divide(work_id, self.l2_group * self.row_tiles)[0] * self.l2_group, first_of_last)
        width = jnp.where(first == first_of_last, jnp.int32(sequences - first_of_last), jnp.int32(self.l2_group))
        rank, within = divide(work_id - first * self.row_tiles, width)
        sequence = (first + within) * self.chained + link
        if self.batch_first:
            head, batch = divide(sequence, self.batch_size)
        else:
            batch, head = divide(sequence, self.heads)
        return WorkTile(batch=batch, head=head, rank=rank)

    def each_work_tile[C](self, work_id: Array, body: Callable[[WorkTile, C], C], carry: C) -> C:
        return lax.fori_loop(
            jnp.int32(0), jnp.int32(self.chained), lambda link, c: body(self.work_tile(work_id, link), c), carry
        )
