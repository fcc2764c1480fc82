"""The order of work, and how persistent blocks share it out.

One block stays on each multiprocessor and claims items from a counter, so the loads of its next item
overlap the end of the last, and uneven items balance themselves.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, memref

from pallas_attn.backends.hopper.memory import Ref
from pallas_attn.problem import Index


class Item(NamedTuple):
    row: Array  # Of the flattened batch.
    head: Array
    rank: Array  # Of its row tile: the longest comes first.


def divide(n: Any, d: Index) -> tuple[Array, Array]:
    """`divmod` for numbers that are not negative."""
    quotient = lax.div(n, jnp.int32(d))
    return quotient, n - quotient * d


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
    tail: int = 2

    @property
    def units(self) -> int:
        return self.rows * self.heads // self.chained * self.tiles

    @property
    def blocks(self) -> int:
        return min(self.units, self.cores)

    def item(self, unit: Array, link: Index) -> Item:
        streams = self.units // self.tiles
        # The last streams also go abreast, so that no long item starts just before the end.
        last = min(streams, -(-self.tail * self.cores // self.tiles))
        first_of_last = (streams - last) // self.abreast * self.abreast
        first = jnp.minimum(divide(unit, self.abreast * self.tiles)[0] * self.abreast, first_of_last)
        width = jnp.where(first == first_of_last, jnp.int32(streams - first_of_last), jnp.int32(self.abreast))
        rank, within = divide(unit - first * self.tiles, width)
        major, minor = divide((first + within) * self.chained + link, self.rows if self.rows_first else self.heads)
        return Item(minor, major, rank) if self.rows_first else Item(major, minor, rank)

    def run[C](self, counter: Ref, mailbox: Ref, body: Callable[[Item, C], C], carry: C) -> C:
        """Calls `body` on each item that this block wins."""

        def run_unit(unit: Array, carry: C) -> C:
            if self.chained == 1:
                return body(self.item(unit, 0), carry)
            return lax.fori_loop(jnp.int32(0), self.chained, lambda link, c: body(self.item(unit, link), c), carry)

        def run_and_claim(state: tuple[Array, C]) -> tuple[Array, C]:
            carry = run_unit(*state)
            claim(counter, mailbox)
            return mailbox[0] + self.blocks, carry

        if self.units == self.blocks:
            return run_unit(lax.axis_index("block"), carry)
        return lax.while_loop(lambda s: s[0] < self.units, run_and_claim, (lax.axis_index("block"), carry))[1]


@plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.RefType()))
def claim(_: Any, counter: Any, mailbox: Any) -> None:
    """`mailbox[0] = counter[0]++`, atomically. Pallas's own atomics return nothing."""
    first = [mgpu.c(0, ir.IndexType.get())]
    mgpu.warpgroup_barrier()
    with mgpu.single_thread(scope=mgpu.ThreadSubset.WARPGROUP):
        one = mgpu.c(1, ir.IntegerType.get_signless(32))
        memref.store(memref.atomic_rmw(arith.AtomicRMWKind.addi, one, counter, first), mailbox, first)
    mgpu.warpgroup_barrier()
