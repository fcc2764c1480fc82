"""Results leave through an epilogue buffer in shared memory, from which TMA stores or adds them."""

import itertools
import math

from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_attn.backends.mosaic.outputs import Output
from pallas_attn.backends.mosaic.refs import Ref, Window, matrices, span
from pallas_attn.backends.mosaic.spec import Spec
from pallas_attn.backends.tma import unpadded
from pallas_attn.core.arrays import Index


def allocate(spec: Spec, width: int, granule: int, dtype: DTypeLike) -> Ref:
    """Panels, `width` wide in all for each warpgroup, for sending tiles whose widths are multiples of `granule`."""
    panel, rows = math.gcd(width, granule), spec.layout.rows
    if spec.unpadded:
        panel = max(unpadded.part_widths(panel & -panel, dtype))
        return unpadded.allocate((spec.grid.rows // rows, width // panel, rows, panel), dtype)
    return matrices((spec.grid.rows // rows, width // panel, rows, panel), dtype)


def panels_of(buffer: Ref, warpgroup: Array) -> list[Ref]:
    return [buffer.at[warpgroup, i] for i in range(buffer.shape[1])]


def send(panels: list[Ref], tile: Array, output: Output, index: Window, column: Index) -> None:
    """A `Store`, once given its panels. It sends as many at a time as there are."""
    width = panels[0].shape[1]
    for starts in itertools.batched(range(0, tile.shape[1], width), len(panels)):
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        for panel, start in zip(panels, starts, strict=False):
            (target,) = unpadded.for_matmuls(panel)
            target[...] = tile[:, start : start + width].astype(target.dtype)
        plgpu.commit_smem()
        for panel, start in zip(panels, starts, strict=False):
            window = output.ref.at[*index, span(column + start, width)]
            plgpu.copy_smem_to_gmem(
                *unpadded.for_copies(panel),
                window,
                commit_group=start == starts[-1],
                reduction_op="add" if output.spec.accumulated else None,
            )
