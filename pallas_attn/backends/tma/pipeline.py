"""The shared memory through which the producer warpgroup feeds the consumer warpgroups."""

import dataclasses
from typing import NamedTuple

import jax
from jax import Array

from pallas_attn.backends.mosaic.aux_inputs import AuxKind, AuxSpec
from pallas_attn.backends.mosaic.refs import Ref, barriers, matrices, swizzle_for, words
from pallas_attn.backends.mosaic.spec import Pass, Spec, Tensors, TileInfo
from pallas_attn.backends.tma.stages import Stages
from pallas_attn.core.arrays import Index, round_up

DENSE = (AuxKind.TILE, AuxKind.STRIP)

type AuxBuffers = dict[str, Ref | tuple[Ref, ...] | None]  # By the name of their `AuxKind`.


class Depths(NamedTuple):
    """The number of stages of each pipeline."""

    resident: int  # For each member of a bundle.
    k_or_q: int
    v_or_do: int
    biases: int


class Registers(NamedTuple):
    """For each thread."""

    producer: int
    consumer: int


class StepBuffers(NamedTuple):
    vectors: AuxBuffers
    tensor: Ref


class SharedMemory(NamedTuple):
    metadata: Ref  # Single words. `Pipeline` says which is where.
    head_tiles: Stages[AuxBuffers]
    resident: Stages[Tensors[Ref]]
    k_or_q: Stages[StepBuffers]
    v_or_do: Stages[Ref]
    biases: Stages[AuxBuffers] | None
    landed: Ref | None  # For copies that the producer cleans before it passes them on.


@dataclasses.dataclass(frozen=True)
class Pipeline:
    spec: Spec
    depths: Depths
    key_swizzle: int  # Of Q and K: wgmma wants one swizzle for both of its factors.

    @property
    def consumers(self) -> int:
        return self.spec.grid.rows // self.spec.layout.rows

    @property
    def swizzles(self) -> Tensors[int]:
        """Both of the resident and of the streamed tensors."""
        value = self.spec.problem.value
        return Tensors(self.key_swizzle, swizzle_for(value.shape[-1], value.dtype))

    @property
    def cleans(self) -> bool:
        """What lies past the key lengths must be zeroed: it may be NaN, and 0 * NaN is NaN."""
        return self.spec.problem.operands.key_lengths is not None

    @property
    def registers(self) -> Registers:
        if self.consumers == 3:
            return Registers(32, 160)
        return Registers(40, 232) if self.cleans and self.spec.computes is not Pass.FUSED else Registers(24, 240)

    @property
    def head_tile_depth(self) -> int:
        return 4 if self.spec.computes is Pass.D_BIAS else 2 * self.spec.members

    def first_head_tile(self, work_tiles: Array, steps: Array) -> Array:
        """How many head tiles come before a work tile. For a bias's gradient, each step has one too."""
        if self.spec.computes is Pass.D_BIAS:
            return work_tiles + steps
        return work_tiles * (self.spec.heads_per_tile * self.spec.members)

    def column_word(self, stage: Index) -> Index:
        """Where a step's first column is among the metadata. Word 0 takes the work id that the producer claims."""
        return 1 + stage

    def info_word(self, head_tile: Index) -> Index:
        """Where a head tile's `TileInfo` starts among the metadata. Its scalar operands follow."""
        return round_up(1 + self.depths.k_or_q, 4) + (head_tile & (self.head_tile_depth - 1)) * self._info_size

    @property
    def _info_size(self) -> int:
        """The compiler reads four words at a time, and must not stray into those that are being written."""
        return round_up(len(TileInfo._fields) + len(self.spec.aux.of(AuxKind.SCALAR)), 4)

    def allocate(self) -> SharedMemory:
        spec, depths, swizzles = self.spec, self.depths, self.swizzles

        def tiles(x: Array | None, depth: int, tokens: int, swizzle: int) -> Ref | None:
            return None if x is None else matrices((depth, tokens, x.shape[-1]), x.dtype, swizzle)

        def stages[T](buffers: T, depth: int, writes: int, *kinds: AuxKind) -> Stages[T]:
            return Stages.allocate(buffers, depth, writes=writes + len(spec.aux.of(*kinds)), readers=self.consumers)

        def for_aux(depth: int, writes: int, *kinds: AuxKind) -> Stages[AuxBuffers]:
            return stages(self._aux_buffers(depth, *kinds), depth, writes, *kinds)

        resident: Tensors[Ref] = Tensors._make(
            tiles(x, depths.resident * spec.members, spec.grid.rows, swizzle)
            for x, swizzle in zip(spec.resident, swizzles, strict=True)
        )
        k_or_q = tiles(spec.streamed.k_or_q, depths.k_or_q, spec.grid.columns, swizzles.k_or_q)
        v_or_do = tiles(spec.streamed.v_or_do, depths.v_or_do, spec.grid.columns, swizzles.v_or_do)
        assert k_or_q is not None
        assert v_or_do is not None
        vectors = AuxKind.COLUMNS, AuxKind.BITS
        return SharedMemory(
            metadata=words(int(self.info_word(self.head_tile_depth - 1)) + self._info_size),
            head_tiles=for_aux(self.head_tile_depth, 1, AuxKind.ROWS),
            resident=stages(resident, depths.resident * spec.members, len(jax.tree.leaves(spec.resident))),
            k_or_q=stages(StepBuffers(self._aux_buffers(depths.k_or_q, *vectors), k_or_q), depths.k_or_q, 1, *vectors),
            v_or_do=stages(v_or_do, depths.v_or_do, 1),
            biases=for_aux(depths.biases, 0, *DENSE) if spec.aux.of(*DENSE) else None,
            landed=barriers() if self.cleans else None,
        )

    def _aux_buffers(self, depth: int, *kinds: AuxKind) -> AuxBuffers:
        aux, rows, columns = self.spec.aux, self.spec.grid.rows, self.spec.grid.columns

        def buffers(kind: AuxKind) -> Ref | tuple[Ref, ...] | None:
            if kind in DENSE:
                tile = (columns, rows) if kind is AuxKind.TILE and aux.grid.transposed else (rows, columns)
                return tuple(matrices((depth, *tile), x.dtype) for x in aux.of(kind))
            shape = {AuxKind.ROWS: (rows,), AuxKind.COLUMNS: (columns,), AuxKind.BITS: (columns // 32, rows)}[kind]
            return words(depth, len(aux.of(kind)), *shape) if aux.of(kind) else None

        return {kind.name: buffers(kind) for kind in kinds}

    def buffer(self, aux: AuxSpec, stage: AuxBuffers) -> Ref:
        buffers, position = stage[aux.kind.name], self.spec.aux.of(aux.kind).index(aux)
        assert buffers is not None
        return buffers[position] if isinstance(buffers, tuple) else buffers.at[position]
