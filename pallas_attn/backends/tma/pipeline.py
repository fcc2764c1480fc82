"""The shared memory through which the producer warpgroup feeds the consumer warpgroups."""

import dataclasses
import math
from typing import NamedTuple

import jax
from jax import Array

from pallas_attn.backends.mosaic.aux_inputs import AuxKind, AuxSpec
from pallas_attn.backends.mosaic.caches import piece_size
from pallas_attn.backends.mosaic.outputs import DEPTH
from pallas_attn.backends.mosaic.refs import Ref, barriers, matrices, swizzle_for, words
from pallas_attn.backends.mosaic.spec import Pass, Spec, Tensors, TileInfo
from pallas_attn.backends.tma import unpadded
from pallas_attn.backends.tma.stages import Stages
from pallas_attn.core.arrays import Index, round_up
from pallas_attn.core.storage import Storage

RAW_DEPTH = 2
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


class Raw(NamedTuple):
    """Tiles of an 8-bit cache, which the producer converts before it passes them on."""

    tiles: Ref
    landed: Ref


class SharedMemory(NamedTuple):
    metadata: Ref  # Single words. `Pipeline` says which is where.
    head_tiles: Stages[AuxBuffers]
    resident: Stages[Tensors[Ref]]
    k_or_q: Stages[StepBuffers]
    v_or_do: Stages[Ref]
    biases: Stages[AuxBuffers] | None
    landed: Ref | None  # For copies that the producer cleans before it passes them on.
    raw: Tensors[Raw | None]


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
        # A matmul is at least as deep as its factors' swizzle, and P·V is only as deep as a tile is wide.
        width = math.gcd(self.spec.problem.value.shape[-1], self.spec.grid.columns)
        return Tensors(self.key_swizzle, swizzle_for(width, self.spec.dtype))

    @property
    def cleans(self) -> bool:
        """What lies past the key lengths must be zeroed: it may be NaN, and 0 * NaN is NaN."""
        return self.spec.problem.operands.key_lengths is not None

    @property
    def converts(self) -> bool:
        return any(x.dtype != self.spec.dtype for x in self.spec.streamed)

    @property
    def registers(self) -> Registers:
        if self.converts:
            return Registers(72, 216)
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
            if x is None:
                return None
            shape = depth, tokens, round_up(x.shape[-1], DEPTH)
            return unpadded.allocate(shape, spec.dtype) if spec.unpadded else matrices(shape, spec.dtype, swizzle)

        def pieces(storage: Storage) -> int:
            return spec.grid.columns // piece_size(storage, spec.grid.columns)

        def writes(x: Array, storage: Storage | None = None) -> int:
            """The arrivals that fill one tile."""
            if x.dtype != spec.dtype:
                return 1
            parts = len(unpadded.part_widths(round_up(x.shape[-1], DEPTH), x.dtype)) if spec.unpadded else 1
            return parts * (pieces(storage) if storage else 1)

        def raw(x: Array, storage: Storage) -> Raw | None:
            shape = RAW_DEPTH, spec.grid.columns, x.shape[-1]
            return (
                None
                if x.dtype == spec.dtype
                else Raw(matrices(shape, x.dtype), barriers(RAW_DEPTH, arrivals=pieces(storage)))
            )

        def stages[T](buffers: T, depth: int, arrivals: int, *kinds: AuxKind) -> Stages[T]:
            return Stages.allocate(buffers, depth, writes=arrivals + len(spec.aux.of(*kinds)), readers=self.consumers)

        def for_aux(depth: int, arrivals: int, *kinds: AuxKind) -> Stages[AuxBuffers]:
            return stages(self._aux_buffers(depth, *kinds), depth, arrivals, *kinds)

        resident: Tensors[Ref] = Tensors._make(
            tiles(x, depths.resident * spec.members, spec.grid.rows, swizzle)
            for x, swizzle in zip(spec.resident, swizzles, strict=True)
        )
        k_or_q = tiles(spec.streamed.k_or_q, depths.k_or_q, spec.grid.columns, swizzles.k_or_q)
        v_or_do = tiles(spec.streamed.v_or_do, depths.v_or_do, spec.grid.columns, swizzles.v_or_do)
        assert k_or_q is not None
        assert v_or_do is not None
        vectors = AuxKind.COLUMNS, AuxKind.BITS
        arrivals: Tensors[int] = Tensors._make(map(writes, spec.streamed, spec.storages))
        return SharedMemory(
            metadata=words(int(self.info_word(self.head_tile_depth - 1)) + self._info_size),
            head_tiles=for_aux(self.head_tile_depth, 1, AuxKind.ROWS),
            resident=stages(resident, depths.resident * spec.members, sum(map(writes, jax.tree.leaves(spec.resident)))),
            k_or_q=stages(
                StepBuffers(self._aux_buffers(depths.k_or_q, *vectors), k_or_q),
                depths.k_or_q,
                arrivals.k_or_q,
                *vectors,
            ),
            v_or_do=stages(v_or_do, depths.v_or_do, arrivals.v_or_do),
            biases=for_aux(depths.biases, 0, *DENSE) if spec.aux.of(*DENSE) else None,
            landed=barriers() if self.cleans else None,
            raw=Tensors._make(map(raw, spec.streamed, spec.storages)),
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
