"""One warpgroup that loads for itself: the next tile is copied while this one is computed."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.algorithm.block_sparsity import Cursor, TileIterator
from pallas_attn.backends.ampere.matmul import Factor
from pallas_attn.backends.mosaic import caches, compat
from pallas_attn.backends.mosaic.aux_inputs import AuxKind, AuxSpec
from pallas_attn.backends.mosaic.caches import Source, piece_size
from pallas_attn.backends.mosaic.head_tile import HeadTile
from pallas_attn.backends.mosaic.inputs import Inputs
from pallas_attn.backends.mosaic.outputs import Output
from pallas_attn.backends.mosaic.refs import Ref, Window, barriers, matrices, span, swizzle_for, words, zero_from
from pallas_attn.backends.mosaic.schedule import WorkTile
from pallas_attn.backends.mosaic.spec import Pass, Spec, Tensors, TileInfo
from pallas_attn.backends.mosaic.step import Step
from pallas_attn.core.arrays import Index, round_up


class Landing(NamedTuple):
    """Shared memory for one side's tensors."""

    tiles: Tensors[Ref]
    barrier: Ref | None  # From Hopper on, Pallas copies by TMA, which needs one.

    def wait(self) -> None:
        if self.barrier is None:
            plgpu.wait_gmem_to_smem(0)
        else:
            plgpu.barrier_wait(self.barrier)

    def stage(self, step: Index) -> "Landing":
        return self._replace(tiles=Tensors._make(x.at[step & (x.shape[0] - 1)] for x in self.tiles))


def can_copy(spec: Spec) -> bool:
    """Pages of 16 tokens of a small 8-bit head have too few bytes to share among the warps."""
    pieces = (piece_size(storage, spec.grid.columns) for storage in spec.storages)
    return all(_swizzle(x, piece) >= 32 for x, piece in zip(spec.streamed, pieces, strict=True))


def _swizzle(x: Array, rows: int) -> int:
    """A copy of so many rows must give each of four warps a part that is 8 rows high and a swizzle wide."""
    return swizzle_for(x.shape[-1] // (1 if rows % 32 == 0 else 2), x.dtype)


def _staged_scales(spec: Spec) -> list[AuxSpec]:
    operands = spec.aux.tree.operands
    by_token = [x for x in (operands.key_scales, operands.value_scales) if x and x.kind is AuxKind.COLUMNS]
    return [] if spec.grid.columns % spec.layout.rows else by_token


class SharedMemory(NamedTuple):
    resident: Landing
    streamed: Landing
    converted: Tensors[Ref | None]  # The current tile of an 8-bit cache, in 16 bits.
    scales: Ref | None  # A cache's for the current tile. Read from global memory, each would be loaded 32 times.
    exchange: Ref | None  # dSᵀ, on its way to being transposed for dQ.

    @staticmethod
    def allocate(spec: Spec, stages: int, has_tma: bool) -> "SharedMemory":
        rows, columns, dtype = spec.grid.rows, spec.grid.columns, spec.problem.query.dtype

        def tile(x: Array, piece: int, *shape: int) -> Ref:
            return matrices((*shape, x.shape[-1]), x.dtype, _swizzle(x, piece))

        def landing(tiles: Tensors[Ref], copies: int) -> Landing:
            return Landing(tiles, barriers(arrivals=copies) if has_tma else None)

        resident = jax.tree.map(lambda x: tile(x, rows, rows), spec.resident)
        pieces = [piece_size(storage, columns) for storage in spec.storages]
        streamed = [tile(x, piece, stages, columns) for x, piece in zip(spec.streamed, pieces, strict=True)]
        return SharedMemory(
            resident=landing(resident, len(jax.tree.leaves(resident))),
            streamed=landing(Tensors._make(streamed), sum(columns // piece for piece in pieces)),
            converted=Tensors._make(
                None if x.dtype == dtype else matrices((columns, x.shape[-1]), dtype) for x in spec.streamed
            ),
            scales=words(len(scales), columns) if (scales := _staged_scales(spec)) else None,
            exchange=matrices((rows, columns), dtype) if spec.computes is Pass.FUSED else None,
        )


class Factors(NamedTuple):
    resident: Tensors[Factor]
    streamed: Tensors[Factor]


class Position(NamedTuple):
    column: Array  # The first of the tile that was fetched last.
    cursor: Cursor


@dataclasses.dataclass(frozen=True)
class Block:
    inputs: Inputs
    shared: SharedMemory
    work: WorkTile

    @property
    def spec(self) -> Spec:
        return self.inputs.spec

    def start(self, n: Index) -> "Mainloop":
        """Starts the copies for the work tile's `n`th head tile."""
        spec, resident, (info, column_tiles) = self.spec, self.shared.resident, self.inputs.head_tile(self.work, n)
        first_row = spec.first_row(info)
        pl.when(n == 0)(lambda: self._copy(self.inputs.resident, _rows_in_use(spec, resident), info, first_row))
        position = self.fetch(info, column_tiles, jnp.int32(0), Position(jnp.int32(0), column_tiles.start()))
        held = {aux: aux.decode(self.inputs.scalar(aux, info)) for aux in spec.aux.of(AuxKind.SCALAR)}
        for aux in spec.aux.of(AuxKind.ROWS):
            held[aux] = spec.aux.read(aux, self.inputs.window(aux, info, 0), 0, spec.grid.rows)
        tile = HeadTile(spec=spec, info=info, held=held, row_offset=0, height=spec.grid.rows)
        pl.when(n == 0)(resident.wait)
        if spec.computes.keys_are_rows:
            pl.when(n == 0)(lambda: _clean(tile, resident, first_row))
        return Mainloop(block=self, tile=tile, column_tiles=column_tiles, position=position)

    def fetch(self, info: TileInfo, column_tiles: TileIterator, step: Array, position: Position) -> Position:
        """Starts the copies of a step, if there is one."""

        def fetch() -> Position:
            tile, cursor = column_tiles.advance(step, position.cursor)
            self._copy(self.inputs.streamed, self.shared.streamed.stage(step), info, tile * self.spec.grid.columns)
            return Position(tile * self.spec.grid.columns, cursor)

        return lax.cond(step < column_tiles.steps, fetch, lambda: position)

    def _copy(self, sources: Tensors[Source], landing: Landing, info: TileInfo, start: Index) -> None:
        if landing.barrier is not None:
            plgpu.commit_smem()  # Orders earlier reads before TMA's writes.

        def copy_piece(source: Source, first_row: Index, piece: Ref) -> None:
            tokens, size = piece.shape
            row, token = source.locate(info.batch, start + first_row)
            head = self.spec.head_among(source.ref.shape[-1] // size, info)
            window = source.ref.at[row, span(token, tokens), span(head * size, size)]
            plgpu.copy_gmem_to_smem(window, piece, landing.barrier, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)

        for source, tile in zip(sources, landing.tiles, strict=True):
            if source is not None:
                source.each_piece(tile, functools.partial(copy_piece, source))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mainloop:
    """The steps of a head tile whose first copies have started."""

    block: Block
    tile: HeadTile
    column_tiles: TileIterator
    position: Position

    def run[C](self, body: Callable[[Step, Factors, C], C], carry: C) -> C:
        block, spec, info, streamed = self.block, self.block.spec, self.tile.info, self.block.shared.streamed
        prefetches = streamed.tiles.k_or_q.shape[0] > 1

        def run_step(i: Array, state: tuple[C, Position], masked: bool) -> tuple[C, Position]:
            carry, position = state
            column = position.column
            window = functools.partial(block.inputs.window, info=info, column=column)
            scales = {aux: spec.layout.load_rows(window(aux)) for aux in _staged_scales(spec)}
            streamed.wait()
            if prefetches:
                position = block.fetch(info, self.column_tiles, i + 1, position)
            current = _in_16_bits(streamed.stage(i), block.shared.converted)
            staged = _staged(scales, block.shared.scales)
            step = Step(
                tile=self.tile, column=column, masked=masked, buffer=lambda x: staged[x] if x in staged else window(x)
            )
            if masked and not spec.computes.keys_are_rows:
                _clean(self.tile, current, column)
            factors = Factors(_factors(block.shared.resident), _factors(current))
            carry = body(step, factors, carry)
            return carry, position if prefetches else block.fetch(info, self.column_tiles, i + 1, position)

        carry, _ = spec.each_step(info, 0, run_step, (carry, self.position))
        return carry


def _staged(vectors: dict[AuxSpec, Array], buffer: Ref | None) -> dict[AuxSpec, Ref]:
    staged = {} if buffer is None else {aux: buffer.at[i] for i, aux in enumerate(vectors)}
    for aux, ref in staged.items():
        ref[...] = vectors[aux]
    return staged


def _in_16_bits(landing: Landing, converted: Tensors[Ref | None]) -> Landing:
    for raw, tile in zip(landing.tiles, converted, strict=True):
        if tile is not None:
            caches.convert(raw, tile, from_hopper_on=landing.barrier is not None)
    return landing._replace(
        tiles=Tensors._make(b if a is None else a for a, b in zip(converted, landing.tiles, strict=True))
    )


def _rows_in_use(spec: Spec, resident: Landing) -> Landing:
    """Going forward, rows past the last query affect no others."""
    query = resident.tiles.k_or_q
    rows = round_up(spec.problem.queries, 16 if query.shape[1] % 128 == 0 else 32)  # See `_swizzle`.
    if spec.computes is not Pass.FORWARD or rows >= spec.grid.rows:
        return resident
    return resident._replace(tiles=resident.tiles._replace(k_or_q=query.at[:rows]))


def _factors(landing: Landing) -> Tensors[Factor]:
    return Tensors._make(map(Factor, landing.tiles))


def _clean(tile: HeadTile, landing: Landing, first_key: Array) -> None:
    """Zeroes what lies past the key lengths: it may be NaN, and 0 * NaN is NaN."""
    if (length := tile.scalars.key_lengths) is not None:
        is_read = (first_key < length) | (tile.info.steps > 0)

        @pl.when(is_read & (length < first_key + landing.tiles.k_or_q.shape[0]))
        def _() -> None:
            for ref in landing.tiles:
                if ref is not None:
                    zero_from(ref, jnp.maximum(length - first_key, 0), swizzle_for(ref.shape[1], ref.dtype))


def store(tile: Array, output: Output, index: Window, column: Index) -> None:
    window = output.ref.at[*index, span(column, tile.shape[1], 16)]
    compat.store_from_registers(window, tile.astype(output.spec.dtype), add=output.spec.accumulated)
