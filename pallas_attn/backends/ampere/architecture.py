"""Ampere's tile sizes and buffering: choices that affect speed and nothing else."""

from collections.abc import Callable
from typing import Any

from jax import lax

from pallas_attn.backends.ampere import backward, forward
from pallas_attn.backends.ampere.block import Block, Shared
from pallas_attn.backends.kernels.tiles import size_of
from pallas_attn.backends.kernels.work import Global, Kernel, Work
from pallas_attn.problem import Problem, Wanted
from pallas_attn.target import Target
from pallas_attn.tuning import Tiles

CLIPS = False


def unsupported(problem: Problem, target: Target) -> str | None:
    return None if target.capability >= (8,) else f"the kernels need Ampere or later, and the device is {target.name}"


def _is_plain(problem: Problem) -> bool:
    return not (problem.operands.biases or problem.table is not None or problem.settings.dropout_rate)


def forward_tiles(problem: Problem) -> list[tuple[int, int]]:
    """With 128 rows a warp uses each fragment of K and V twice, which keeps shared memory from being the limit."""
    size = max(problem.key.shape[-1], problem.value.shape[-1])
    if size > 128:
        return [(64, 32)]
    if problem.queries <= 64:
        return [(64, 64), (64, 32)]
    return [(128, 64 if size <= 64 and _is_plain(problem) else 32), (64, 32)]


def backward_tiles(problem: Problem, wanted: Wanted, tensors: tuple[str, ...]) -> list[tuple[int, int]]:
    held = sum(getattr(problem, name).shape[-1] for name in tensors[:2])
    return [(64, 64)] * (held < 128) + [(64, 32)]


def _kernel(
    work: Work, target: Target, tuning: Tiles, compute: Callable[[Block, Any], None], exchanges: bool
) -> Kernel | None:
    def body(inputs: Global, outputs: Any, shared: Shared) -> None:
        work.schedule.each_item(
            lax.axis_index("block"), lambda item, _: compute(Block(inputs, shared, item), outputs[0]), None
        )

    if work.grid.rows not in (64, 128) or work.grid.columns not in (32, 64, 128):
        return None
    for stages in (min(tuning.stages or 2, 2), 1):
        shared = Shared.allocate(work, stages, exchanges, has_tma=target.capability >= (9,))
        if size_of(shared) <= target.shared_memory:
            return Kernel(body, shared, blocks=work.schedule.units)
    return None


def forward_kernel(work: Work, target: Target) -> Kernel | None:
    return _kernel(work, target, work.problem.settings.tuning.forward, forward.compute, exchanges=False)


def backward_kernel(work: Work, target: Target) -> Kernel | None:
    return _kernel(work, target, work.problem.settings.tuning.backward, backward.compute, bool(work.outputs.columns))
