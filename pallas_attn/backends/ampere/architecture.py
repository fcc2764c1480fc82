"""Ampere's tile sizes and buffering: choices that affect speed and nothing else."""

from collections.abc import Callable

from jax import lax

from pallas_attn.backends.ampere import backward, forward
from pallas_attn.backends.ampere.block import Block, SharedMemory, can_copy
from pallas_attn.backends.mosaic.architecture import Buffers, Kernel
from pallas_attn.backends.mosaic.layouts import MmaLayout, TileLayout
from pallas_attn.backends.mosaic.refs import size_of
from pallas_attn.backends.mosaic.spec import BackwardSpec, ForwardSpec, Pass, Spec
from pallas_attn.core.problem import Problem
from pallas_attn.core.target import Target
from pallas_attn.core.tuning import Tiles

LAYOUT: TileLayout = MmaLayout(staged=False)


def unsupported(problem: Problem, target: Target) -> str | None:
    return None if target.capability >= (8,) else f"the kernels need Ampere or later, and the device is {target.name}"


def _is_plain(problem: Problem) -> bool:
    return not (problem.operands.has_biases or problem.operands.table is not None or problem.settings.dropout_rate)


def forward_tiles(problem: Problem) -> list[tuple[int, int]]:
    """With 128 rows a warp uses each fragment of K and V twice, which keeps shared memory from being the limit."""
    size = max(problem.key.shape[-1], problem.value.shape[-1])
    if size > 128:
        return [(64, 32)]
    if problem.queries <= 64:
        return [(64, 64), (64, 32)]
    return [(128, 64 if size <= 64 and _is_plain(problem) else 32), (64, 32)]


def backward_tiles(problem: Problem, computes: Pass) -> list[tuple[int, int]]:
    return [(64, 64)] * (computes.accumulator_width(problem) < 128) + [(64, 32)]


def _kernel[Outputs](
    spec: Spec, target: Target, tuning: Tiles, compute: Callable[[Block, Outputs], None]
) -> Kernel | None:
    def body(buffers: Buffers[Outputs, SharedMemory]) -> None:
        spec.schedule.each_work_tile(
            lax.axis_index("block"),
            lambda work, _: compute(Block(buffers.inputs, buffers.scratch, work), buffers.outputs),
            None,
        )

    if spec.grid.rows not in (64, 128) or spec.grid.columns not in (32, 64, 128) or not can_copy(spec):
        return None
    for stages in (min(tuning.stages or 2, 2), 1):
        shared = SharedMemory.allocate(spec, stages, has_tma=target.capability >= (9,))
        if size_of(shared) <= target.shared_memory:
            return Kernel(body=body, scratch=shared, blocks=spec.schedule.work_ids)
    return None


def forward_kernel(spec: ForwardSpec, target: Target) -> Kernel | None:
    return _kernel(spec, target, spec.problem.settings.tuning.forward, forward.compute)


def backward_kernel(spec: BackwardSpec, target: Target) -> Kernel | None:
    if spec.computes is Pass.D_BIAS:
        return None
    return _kernel(spec, target, spec.problem.settings.tuning.backward, backward.compute)
