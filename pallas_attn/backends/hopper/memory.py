"""Rings of buffers between warpgroups, and stores through shared memory."""

import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.backends.kernels.tiles import ROWS, Ref, in_shared_memory, span
from pallas_attn.problem import Index


class Ring(NamedTuple):
    """Buffers that are filled and consumed in turn. Each side counts its uses and passes the count as `n`."""

    slots: Any
    filled: Ref
    freed: Ref

    @staticmethod
    def allocate(slots: Any, depth: int, *, writes: int, readers: int) -> "Ring":
        return Ring(
            slots,
            plgpu.Barrier(num_arrivals=writes, num_barriers=depth),
            plgpu.Barrier(num_arrivals=readers, num_barriers=depth),
        )

    def slot(self, n: Index) -> Index:
        depth = self.filled.shape[0]
        return n & (depth - 1) if depth & (depth - 1) == 0 else lax.rem(n, jnp.int32(depth))

    def at(self, n: Index) -> Any:
        slot = self.slot(n)
        return jax.tree.map(lambda ref: ref.at[slot], self.slots, is_leaf=lambda x: hasattr(x, "at"))

    def open(self) -> None:
        """Each reader frees every slot once at the start, so the writer never has a special first round."""
        for slot in range(self.filled.shape[0]):
            plgpu.barrier_arrive(self.freed.at[slot])

    def acquire(self, n: Index) -> tuple[Any, Ref]:
        """Waits for a slot to be free. Returns it and the barrier that each write must arrive on."""
        plgpu.barrier_wait(self.freed.at[self.slot(n)])
        return self.at(n), self.filled.at[self.slot(n)]

    def wait(self, n: Index) -> None:
        plgpu.barrier_wait(self.filled.at[self.slot(n)])

    def release(self, n: Index) -> None:
        plgpu.barrier_arrive(self.freed.at[self.slot(n)])


def outbox(warpgroups: int, width: int, granule: int, dtype: Any) -> Any:
    """Panels, `width` wide in all for each warpgroup, for sending tiles whose widths are multiples of `granule`."""
    panel = math.gcd(width, granule)
    return in_shared_memory((warpgroups, width // panel, ROWS, panel), dtype)


def panels_of(outbox: Ref, warpgroup: Array) -> list[Ref]:
    return [outbox.at[warpgroup, i] for i in range(outbox.shape[1])]


def send(panels: list[Ref], value: Array, target: Ref, index: tuple[Any, ...], column: Index, add: bool) -> None:
    """Stores or adds a warpgroup's tile at `target[*index, column:]`, as many panels at a time as there are."""
    width = panels[0].shape[1]
    for starts in itertools.batched(range(0, value.shape[1], width), len(panels)):
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        for panel, start in zip(panels, starts, strict=False):
            panel[...] = value[:, start : start + width].astype(panel.dtype)
        plgpu.commit_smem()
        for panel, start in zip(panels, starts, strict=False):
            window = target.at[*index, span(column + start, width)]
            plgpu.copy_smem_to_gmem(
                panel, window, commit_group=start == starts[-1], reduction_op="add" if add else None
            )
