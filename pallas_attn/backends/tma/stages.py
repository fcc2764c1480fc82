"""The stages of a pipeline: buffers that one side fills and another empties, in turn."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.backends.mosaic.refs import Ref, barriers
from pallas_attn.core.arrays import Index


class Stages[T](NamedTuple):
    """Each side counts its uses and passes the count as `n`."""

    buffers: T  # A tree of buffers whose first axis is the stage.
    full: Ref
    empty: Ref

    @staticmethod
    def allocate[U](buffers: U, depth: int, *, writes: int, readers: int) -> "Stages[U]":
        return Stages(buffers, full=barriers(depth, arrivals=writes), empty=barriers(depth, arrivals=readers))

    @property
    def depth(self) -> int:
        return self.full.shape[0]

    def stage(self, n: Index) -> Index:
        return n & (self.depth - 1) if self.depth & (self.depth - 1) == 0 else lax.rem(n, jnp.int32(self.depth))

    def at(self, n: Index) -> T:
        stage = self.stage(n)
        return jax.tree.map(lambda ref: ref.at[stage], self.buffers, is_leaf=lambda x: hasattr(x, "at"))

    def open(self) -> None:
        """Each reader empties every stage once at the start, so the writer never has a special first round."""
        for stage in range(self.depth):
            plgpu.barrier_arrive(self.empty.at[stage])

    def acquire(self, n: Index) -> tuple[T, Ref]:
        """Waits for a stage to be empty. Returns it and the barrier that each write must arrive on."""
        plgpu.barrier_wait(self.empty.at[self.stage(n)])
        return self.at(n), self.full.at[self.stage(n)]

    def wait(self, n: Index) -> None:
        plgpu.barrier_wait(self.full.at[self.stage(n)])

    def release(self, n: Index) -> None:
        plgpu.barrier_arrive(self.empty.at[self.stage(n)])
