"""A consumer warpgroup's side of the pipeline, and the kernel that joins it to the producer."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.backends.mosaic.architecture import Buffers, Kernel
from pallas_attn.backends.mosaic.aux_inputs import AuxKind, AuxSpec
from pallas_attn.backends.mosaic.head_tile import HeadTile
from pallas_attn.backends.mosaic.refs import Ref, span
from pallas_attn.backends.mosaic.spec import Spec, Tensors, TileInfo
from pallas_attn.backends.mosaic.step import Scored, Step
from pallas_attn.backends.tma.pipeline import DENSE, Pipeline, SharedMemory
from pallas_attn.backends.tma.producer import Producer
from pallas_attn.backends.tma.stages import Stages


@dataclasses.dataclass(frozen=True)
class Consumer:
    pipeline: Pipeline
    shared: SharedMemory
    index: Array

    @property
    def spec(self) -> Spec:
        return self.pipeline.spec

    @property
    def height(self) -> int:
        return self.spec.layout.rows

    @property
    def row_offset(self) -> Array:
        return self.index * self.height

    @property
    def released(self) -> Sequence[Stages | None]:
        """The pipelines whose stages the producer refills only once this consumer has released them."""
        shared = self.shared
        return shared.head_tiles, shared.resident, shared.k_or_q, shared.v_or_do, shared.biases

    def serve(self, body: Callable[[Array, Array], Array]) -> None:
        """Calls `body(work tiles so far, steps so far)` until there is no more. It returns the new count of steps.

        The work tile's first head tile has arrived by then, and `body` must `take` each of its head tiles.
        """
        shared = self.shared
        for stages in self.released:
            if stages is not None:
                stages.open()

        def peek(work: Array, steps: Array) -> Array:
            n = self.pipeline.first_head_tile(work, steps)
            shared.head_tiles.wait(n)
            return shared.metadata[self.pipeline.info_word(n) + TileInfo._fields.index("steps")]

        def run_work_tile(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            _, work, steps = state
            steps = body(work, steps)
            return peek(work + 1, steps), work + 1, steps

        zero = jnp.int32(0)
        lax.while_loop(lambda state: state[0] >= 0, run_work_tile, (peek(zero, zero), zero, zero))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def take(self, n: Array) -> HeadTile:
        """Reads a head tile that has arrived into registers."""
        pipeline, shared, scalars = self.pipeline, self.shared, self.spec.aux.of(AuxKind.SCALAR)
        words = iter([shared.metadata[pipeline.info_word(n) + i] for i in range(len(TileInfo._fields) + len(scalars))])
        info = TileInfo._make(next(words) for _ in TileInfo._fields)
        held = {aux: aux.decode(next(words)) for aux in scalars}
        for aux in self.spec.aux.of(AuxKind.ROWS):
            buffer = pipeline.buffer(aux, shared.head_tiles.at(n))
            held[aux] = self.spec.aux.read(aux, buffer, self.row_offset, self.height)
        shared.head_tiles.release(n)
        return HeadTile(spec=self.spec, info=info, held=held, row_offset=self.row_offset, height=self.height)

    def take_bundle(self, n: Array) -> list[HeadTile]:
        """The head tile of each member, once the first has arrived."""
        tiles = []
        for member in range(self.spec.members):
            if member:
                self.shared.head_tiles.wait(self.turn(n, member))
            tiles.append(self.take(self.turn(n, member)))
        return tiles

    def is_new(self, tiles: list[HeadTile], member: int) -> Array | bool:
        """False for the members by which a short bundle repeats its last. Their results must not be stored."""
        if member == 0 or math.prod(self.spec.problem.batch) % self.spec.members == 0:
            return True
        return tiles[member].info.batch != tiles[member - 1].info.batch

    def turn(self, n: Array, member: int) -> Array:
        """A count of bundles as one of their members, which is how all pipelines but that of the biases count."""
        return n if self.spec.members == 1 else self.varying(n * self.spec.members + member, n)

    def varying(self, x: Array, count: Array) -> Array:
        """`x`, plus a zero that no compiler can see through. A bundle has no registers for hoisted addresses."""
        return x if self.spec.members == 1 else x + (count >> 30)

    def residents(self, work: Array) -> Tensors[Ref]:
        """This warpgroup's rows of the resident tensors."""
        tensors = self.shared.resident.at(work)
        return Tensors._make(x if x is None else x.at[span(self.row_offset, self.height)] for x in tensors)

    def anchored(self, step: Array) -> "Consumer":
        """Makes addresses seem to depend on the step. Hoisted out of a loop, they would take registers and spill."""
        index, _ = lax.optimization_barrier((self.index, step))
        index = self.varying(index, step)
        return dataclasses.replace(self, index=index & 3)  # The mask gives the compiler back its range.

    def step(self, tile: HeadTile, n: Array, masked: bool, member: int = 0) -> Step:
        """A step whose K or Q has arrived."""
        shared, turn = self.shared, self.turn(n, member)

        def buffer(aux: AuxSpec) -> Ref:
            stage = shared.biases.at(n) if shared.biases and aux.kind in DENSE else shared.k_or_q.at(turn).vectors
            return self.pipeline.buffer(aux, stage)

        tile = dataclasses.replace(tile, row_offset=self.row_offset)
        column = shared.metadata[self.pipeline.column_word(shared.k_or_q.stage(turn))]
        return Step(tile=tile, column=column, masked=masked, buffer=buffer)

    def score(self, step: Step, n: Array, products: Array, member: int = 0) -> Scored:
        if self.shared.biases is None:
            return step.score(products)
        if member == 0:
            self.shared.biases.wait(n)
        scored = step.score(products)
        if member == self.spec.members - 1:
            self.shared.biases.release(n)
        return scored


def kernel_for[Outputs, Scratch](
    pipeline: Pipeline, compute: Callable[[Consumer, Outputs, Scratch], None], scratch: Scratch
) -> Kernel:
    """Runs `compute(consumer, outputs, scratch)` beside the producer."""
    schedule = pipeline.spec.schedule

    def body(buffers: Buffers[Outputs, tuple[SharedMemory, Scratch]]) -> None:
        index, (shared, scratch) = lax.axis_index("warpgroup"), buffers.scratch
        producer_registers, consumer_registers = pipeline.registers

        def produce() -> None:
            if pipeline.consumers > 1:
                plgpu.set_max_registers(producer_registers, action="decrease")
            Producer(pipeline, buffers.inputs, shared).run(buffers.counter)

        def consume() -> None:
            if pipeline.consumers > 1:
                plgpu.set_max_registers(consumer_registers, action="increase")
            compute(Consumer(pipeline, shared, index), buffers.outputs, scratch)

        lax.cond(index < pipeline.consumers, consume, produce)  # Pallas lowers the second branch twice.

    return Kernel(
        body=body,
        scratch=(pipeline.allocate(), scratch),
        blocks=min(schedule.work_ids, schedule.cores),
        warpgroups=pipeline.consumers + 1,
        auto_barriers=False,
    )
