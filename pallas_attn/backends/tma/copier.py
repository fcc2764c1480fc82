"""How the producer brings one tile of a tensor into shared memory."""

import dataclasses
import functools

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.backends.mosaic import caches
from pallas_attn.backends.mosaic.caches import Source
from pallas_attn.backends.mosaic.inputs import Inputs
from pallas_attn.backends.mosaic.refs import Ref, span, swizzle_for, zero_from
from pallas_attn.backends.mosaic.spec import TileInfo
from pallas_attn.backends.tma import unpadded
from pallas_attn.backends.tma.pipeline import RAW_DEPTH, Raw
from pallas_attn.core.arrays import Index, round_up


@dataclasses.dataclass(frozen=True)
class Copier:
    """With `clean`, what lies past the key lengths arrives as zeros: it may be NaN, and 0 * NaN is NaN."""

    inputs: Inputs
    info: TileInfo
    landed: Ref | None

    def copy(self, source: Source, tile: Ref, full: Ref, start: Array, *, swizzle: int, clean: bool) -> None:
        spec, length = self.inputs.spec, self._length() if clean or source.table is not None else None

        def copy_piece(row: Index, piece: Ref) -> None:
            first, tokens = start + row, piece.shape[0]
            window = self._window(source, first, tokens, length)
            views = zip(
                unpadded.first_columns(piece), unpadded.for_copies(piece), unpadded.for_matmuls(piece), strict=True
            )
            for column, target, part in views:
                columns = window.at[:, span(column, part.shape[1])] if spec.unpadded else window
                plain = functools.partial(plgpu.copy_gmem_to_smem, columns, target, full)
                if length is None or not clean:
                    plain()
                    continue
                its_swizzle = swizzle_for(part.shape[1], part.dtype) if spec.unpadded else swizzle
                cleaned = functools.partial(
                    self._copy_and_clean, columns, target, part, full, length - first, its_swizzle
                )
                lax.cond((first < length) & (length < jnp.minimum(first + tokens, spec.problem.keys)), cleaned, plain)

        source.each_piece(tile, copy_piece)

    def start_raw(self, source: Source, raw: Raw, n: Array, start: Array) -> None:
        """Starts the copies of an 8-bit tile, unless `start` is negative."""
        stage = n & (RAW_DEPTH - 1)

        def copy_piece(row: Index, piece: Ref) -> None:
            window = self._window(source, start + row, piece.shape[0], self._length())
            plgpu.copy_gmem_to_smem(window, piece, raw.landed.at[stage])

        pl.when(start >= 0)(lambda: source.each_piece(raw.tiles.at[stage], copy_piece))

    def convert(self, raw: Raw, n: Array, tile: Ref, full: Ref, start: Array, *, swizzle: int, clean: bool) -> None:
        stage = n & (RAW_DEPTH - 1)
        plgpu.barrier_wait(raw.landed.at[stage])
        caches.convert(raw.tiles.at[stage], tile)
        if clean and (length := self._length()) is not None and raw.tiles.dtype != jnp.int8:

            @pl.when(length < start + tile.shape[0])
            def _() -> None:
                plgpu.commit_smem()  # Other threads wrote these rows.
                zero_from(tile, jnp.maximum(length - start, 0), swizzle)

        plgpu.commit_smem()
        plgpu.barrier_arrive(full)

    def _length(self) -> Array | None:
        lengths = self.inputs.spec.aux.tree.operands.key_lengths
        return None if lengths is None else self.inputs.scalar(lengths, self.info)

    def _window(self, source: Source, first: Array, tokens: int, length: Array | None) -> Ref:
        row, token = source.locate(self.info.batch, first)
        if length is not None or source.table is not None:  # From past the array's end, TMA brings zeros.
            in_use = first < (self.inputs.spec.problem.keys if length is None else length)
            token = jnp.where(in_use, token, round_up(source.ref.shape[1], tokens))
        return source.ref.at[row, span(token, tokens), self.inputs.spec.head_among(source.ref.shape[-2], self.info)]

    def _copy_and_clean(self, window: Ref, target: Ref, part: Ref, full: Ref, rows: Array, swizzle: int) -> None:
        plgpu.copy_gmem_to_smem(window, target, self.landed)
        plgpu.barrier_wait(self.landed)
        zero_from(part, rows, swizzle)
        plgpu.commit_smem()
        plgpu.barrier_arrive(full)
