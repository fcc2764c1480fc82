"""Hopper's tile sizes and buffering: choices that affect speed and nothing else."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.backends.hopper import backward, forward, memory
from pallas_attn.backends.hopper.memory import Ring
from pallas_attn.backends.hopper.pipeline import Depths, Pipeline
from pallas_attn.backends.hopper.worker import kernel_for
from pallas_attn.backends.kernels.tiles import ROWS, in_shared_memory, size_of, swizzle_for
from pallas_attn.backends.kernels.work import Kernel, Work
from pallas_attn.problem import Problem, Wanted, round_up
from pallas_attn.target import Target
from pallas_attn.tuning import Tiles

CLIPS = True


def unsupported(problem: Problem, target: Target) -> str | None:
    if target.capability[:1] != (9,):
        return f"it needs an H100 or H200, and the device is {target.name}"
    # The backward pass at its smallest: five tiles of tensors, one of each bias, and 30 KiB of outboxes and vectors.
    tensors = 2 * ROWS * (3 * round_up(problem.key.shape[-1], 16) + 2 * round_up(problem.value.shape[-1], 16))
    dense = [x for x in problem.operands.biases if x.shape[-1] > 1] + [problem.table] * (problem.table is not None)
    if tensors + ROWS * ROWS * sum(x.dtype.itemsize for x in dense) + 30 * 1024 > target.shared_memory:
        return f"tiles of {len(dense)} biases do not fit in shared memory at this head size"
    return None


def _is_plain(problem: Problem, position_biases: int = 0) -> bool:
    """Whether the scores need no registers besides their own and those of so many position biases."""
    o, settings = problem.operands, problem.settings
    given = (problem.table is not None) + (o.slopes is not None)
    return given <= position_biases and not (o.biases or settings.dropout_rate or settings.soft_cap)


def forward_tiles(problem: Problem) -> list[tuple[int, int]]:
    o, size = problem.operands, max(problem.key.shape[-1], problem.value.shape[-1])
    choices = [(64, 128), (64, 64)] if problem.queries <= ROWS else [(128, 128), (128, 64), (64, 64)]
    # Small heads leave the softmax as the limit, and a third warpgroup hides more of its latency.
    has_long_rows = problem.settings.left is None and o.query_segments is None and o.key_lengths is None
    has_registers = _is_plain(problem, position_biases=int(o.mask is None))
    if size <= 64 and problem.queries >= 2048 and has_long_rows and has_registers:
        choices.insert(0, (192, 128))
    return [(rows, columns) for rows, columns in choices if columns == 64 or problem.value.shape[-1] <= 128]


def backward_tiles(problem: Problem, wanted: Wanted, tensors: tuple[str, ...]) -> list[tuple[int, int]]:
    held = sum(getattr(problem, name).shape[-1] for name in tensors[:2])
    wide = held <= 64 or (held <= 128 and _is_plain(problem))
    return [(128, 128)] * wide + [(128, 64), (64, 64)]


def _buffering(tuning: Tiles, size: int, dtype: Any) -> list[tuple[Depths, int]]:
    """Ring depths and the width of the outbox, from the fastest to the smallest.

    The forward kernel waits for the next keys before it frees its values, so fewer than two stages would deadlock.
    """
    stages, narrow = max(tuning.stages or 2, 2), min(size, 128 // jnp.dtype(dtype).itemsize)
    return [
        (Depths(2, stages, stages, stages), size),
        (Depths(2, stages, stages, 2), narrow),
        (Depths(1, stages, stages, 2), size),
        (Depths(1, stages, stages, 2), narrow),
        (Depths(1, 2, 2, 2), narrow),
        (Depths(1, 2, 2, 1), narrow),
    ]


def _first_that_fits(work: Work, kernels: Iterator[Kernel], target: Target) -> Kernel | None:
    if work.grid.rows not in (64, 128, 192) or work.grid.columns not in (64, 128, 192, 256):
        return None
    return next((kernel for kernel in kernels if size_of(kernel.scratch) <= target.shared_memory), None)


def forward_kernel(work: Work, target: Target) -> Kernel | None:
    out, key, warpgroups = work.outputs[0], work.problem.key, work.grid.rows // ROWS
    turns = plgpu.Barrier(num_barriers=warpgroups) if warpgroups > 2 else None  # Two run faster left to themselves.

    def build(depths: Depths, width: int) -> Kernel:
        scratch = forward.Scratch(memory.outbox(warpgroups, width, out.shape[-1], out.dtype), turns)
        return kernel_for(Pipeline(work, depths, swizzle_for(key.shape[-1], key.dtype)), forward.compute, scratch)

    choices = _buffering(work.problem.settings.tuning.forward, out.shape[-1], out.dtype)
    return _first_that_fits(work, itertools.starmap(build, choices), target)


def backward_kernel(work: Work, target: Target) -> Kernel | None:
    outputs, grid, size, dtype = work.outputs, work.grid, work.problem.key.shape[-1], work.problem.key.dtype
    leaving = [(x.shape[-1], x.dtype) for x in outputs[:2] if x]
    leaving += [(grid.columns, jnp.float32)] * bool(outputs.biases or outputs.strip)
    swizzle = swizzle_for(size, dtype)
    if outputs.columns:
        # The two warpgroups share dQ by its queries, or else by halves of the head.
        share = size * grid.columns // (2 * ROWS)
        if grid.rows != 2 * ROWS or grid.columns > 2 * ROWS or share % 16:
            return None
        leaving.append((share, outputs.columns.dtype))
        swizzle = swizzle_for(share, dtype)

    def outbox(dtype: Any, width: int) -> Any:
        sizes = [n for n, its_dtype in leaving if its_dtype == dtype]
        if not (sizes and width):
            return None
        return memory.outbox(grid.rows // ROWS, min(width, max(sizes)), math.gcd(*sizes), dtype)

    def build(depths: Depths, width: int) -> Kernel:
        exchange = in_shared_memory((depths.resident, grid.rows, grid.columns), dtype, swizzle)
        ring = Ring.allocate(exchange, depths.resident, writes=2, readers=2) if outputs.columns else None
        scratch = backward.Scratch(outbox(dtype, width), outbox(jnp.float32, min(max(width, 32), 64)), ring)
        return kernel_for(Pipeline(work, depths, swizzle), backward.compute, scratch)

    choices = _buffering(work.problem.settings.tuning.backward, max(n for n, _ in leaving), dtype)
    choices.append((Depths(1, 2, 1, 1), choices[-1][1]))
    if not outputs.columns and {n for n, its_dtype in leaving if its_dtype == dtype} == {size}:
        choices.append((Depths(1, 2, 1, 1), 0))  # No outbox: results leave through the resident tensor's buffer.
    return _first_that_fits(work, itertools.starmap(build, choices), target)
