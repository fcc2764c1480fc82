"""Hopper's tile sizes and buffering: choices that affect speed and nothing else."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_attn.backends.hopper import backward, bias_gradient, forward
from pallas_attn.backends.mosaic.architecture import Kernel
from pallas_attn.backends.mosaic.head_tile import RowGradients
from pallas_attn.backends.mosaic.layouts import MmaLayout, TileLayout
from pallas_attn.backends.mosaic.refs import Ref, barriers, matrices, size_of, swizzle_for
from pallas_attn.backends.mosaic.spec import BackwardSpec, ForwardSpec, Pass, Spec
from pallas_attn.backends.tma import epilogue, unpadded
from pallas_attn.backends.tma.consumer import kernel_for
from pallas_attn.backends.tma.pipeline import Depths, Pipeline
from pallas_attn.backends.tma.stages import Stages
from pallas_attn.core.arrays import is_dense
from pallas_attn.core.problem import Problem
from pallas_attn.core.target import Target
from pallas_attn.core.tuning import Tiles

LAYOUT: TileLayout = MmaLayout(staged=True, bundle_width=128, takes_odd_sizes=True)


def unsupported(problem: Problem, target: Target) -> str | None:
    return None if target.capability[:1] == (9,) else f"it needs an H100 or H200, and the device is {target.name}"


def _is_plain(problem: Problem, position_biases: int = 0) -> bool:
    """Whether the scores need no registers besides their own and those of so many position biases."""
    operands, settings = problem.operands, problem.settings
    given = len(operands.where(lambda _, declaration: declaration.positional).leaves())
    return given <= position_biases and not (operands.has_biases or settings.dropout_rate or settings.soft_cap)


def forward_tiles(problem: Problem) -> list[tuple[int, int]]:
    o, size = problem.operands, max(problem.key.shape[-1], problem.value.shape[-1])
    choices = [(64, 128), (64, 64)] if problem.queries <= LAYOUT.rows else [(128, 128), (128, 64), (64, 64)]
    if size > 256:
        return [(64, 32)]
    # Small heads leave the softmax as the limit, and a third warpgroup hides more of its latency.
    has_long_rows = problem.settings.left is None and o.query_segments is None and o.key_lengths is None
    has_registers = _is_plain(problem, position_biases=int(o.mask is None))
    has_registers &= o.value_outliers is None and not problem.has_caches and o.key_scales is o.value_scales is None
    if size <= 64 and problem.queries >= 2048 and has_long_rows and has_registers:
        choices.insert(0, (192, 128))
    return [(rows, columns) for rows, columns in choices if columns == 64 or problem.value.shape[-1] <= 128]


def backward_tiles(problem: Problem, computes: Pass) -> list[tuple[int, int]]:
    held = computes.accumulator_width(problem)
    wide = held <= (128 if _is_plain(problem) else 64) and not any(map(is_dense, problem.operands.biases))
    return [(128, 128)] * wide + [(128, 64), (64, 64)]


class Buffering(NamedTuple):
    depths: Depths
    epilogue_width: int  # 0: results leave through a resident tensor's buffer.


def _buffering(tuning: Tiles, size: int, dtype: DTypeLike) -> list[Buffering]:
    """From the fastest to the smallest.

    The forward kernel waits for the next keys before it frees its values, so fewer than two stages would deadlock.
    """
    stages, narrow = max(tuning.stages or 2, 2), min(size, 128 // jnp.dtype(dtype).itemsize)
    return [
        Buffering(Depths(resident=2, k_or_q=stages, v_or_do=stages, biases=stages), size),
        Buffering(Depths(resident=2, k_or_q=stages, v_or_do=stages, biases=2), narrow),
        Buffering(Depths(resident=1, k_or_q=stages, v_or_do=stages, biases=2), size),
        Buffering(Depths(resident=1, k_or_q=stages, v_or_do=stages, biases=2), narrow),
        Buffering(Depths(resident=1, k_or_q=2, v_or_do=2, biases=2), narrow),
        Buffering(Depths(resident=1, k_or_q=2, v_or_do=2, biases=1), narrow),
    ]


def _first_that_fits(spec: Spec, kernels: Iterator[Kernel], target: Target) -> Kernel | None:
    if spec.grid.rows not in (64, 128, 192) or spec.grid.columns not in (32, 64, 128, 192, 256):
        return None
    if spec.grid.columns == 32 and (spec.unpadded or spec.computes is not Pass.FORWARD):
        return None
    return next((kernel for kernel in kernels if size_of(kernel.scratch) <= target.shared_memory), None)


def forward_kernel(spec: ForwardSpec, target: Target) -> Kernel | None:
    out, key, consumers = spec.outputs.out, spec.problem.key, spec.grid.rows // LAYOUT.rows
    batons = barriers(consumers) if consumers > 2 else None  # Two run faster left to themselves.
    granule = math.gcd(*(x.width for x in (out, spec.outputs.remainder) if x))
    # So narrow a matmul wastes tensor cycles, which only small heads have to spare.
    by_matmul = spec.problem.settings.tuning.forward.sum_by_matmul
    by_matmul = (key.shape[-1] + out.width <= 128 if by_matmul is None else by_matmul) and spec.counts_late
    ones = matrices((consumers, forward.ONES, spec.grid.columns), spec.dtype) if by_matmul else None

    def build(depths: Depths, width: int) -> Kernel:
        scratch = forward.Scratch(epilogue=epilogue.allocate(spec, width, granule, out.dtype), batons=batons, ones=ones)
        return kernel_for(Pipeline(spec, depths, swizzle_for(key.shape[-1], spec.dtype)), forward.compute, scratch)

    choices = _buffering(spec.problem.settings.tuning.forward, out.width, out.dtype)
    return _first_that_fits(spec, itertools.starmap(build, choices), target)


def _bias_gradient_kernel(spec: BackwardSpec, target: Target) -> Kernel | None:
    (output,), key = spec.outputs.dense.leaves(), spec.problem.key

    def build(depths: Depths, width: int) -> Kernel:
        buffer = epilogue.allocate(spec, width, math.gcd(spec.grid.columns, output.shape[-1]), output.dtype)
        return kernel_for(Pipeline(spec, depths, swizzle_for(key.shape[-1], spec.dtype)), bias_gradient.compute, buffer)

    choices = _buffering(spec.problem.settings.tuning.backward, spec.grid.columns, output.dtype)
    return _first_that_fits(spec, itertools.starmap(build, choices), target)


def backward_kernel(spec: BackwardSpec, target: Target) -> Kernel | None:
    if spec.computes is Pass.D_BIAS:
        return _bias_gradient_kernel(spec, target)
    outputs, grid, size, dtype = spec.outputs, spec.grid, spec.problem.key.shape[-1], spec.dtype
    leaving = [(x.width, x.dtype) for x in RowGradients.among(outputs, spec) if x]
    summed = backward.summed_by_bundle(spec, outputs)
    leaving += [(grid.columns, x.dtype) for x in jax.tree.leaves((outputs.dense, outputs.d_strip))]
    swizzle, is_fused = swizzle_for(size, dtype), spec.computes is Pass.FUSED
    if is_fused and outputs.dq:
        # The two warpgroups share dQ by its queries, or else by halves of the head.
        share = size * grid.columns // (2 * LAYOUT.rows)
        if grid.rows != 2 * LAYOUT.rows or grid.columns > 2 * LAYOUT.rows or share % 16:
            return None
        if spec.unpadded and (share != size or len(unpadded.part_widths(size, dtype)) > 1):
            return None
        leaving.append((share, outputs.dq.dtype))
        swizzle = swizzle_for(share, dtype)

    def epilogue_for(dtype: DTypeLike, width: int) -> Ref | None:
        sizes = [n for n, its_dtype in leaving if its_dtype == dtype]
        return epilogue.allocate(spec, min(width, max(sizes)), math.gcd(*sizes), dtype) if sizes and width else None

    def build(depths: Depths, width: int) -> Kernel:
        exchange = matrices((depths.resident, grid.rows, grid.columns), dtype, swizzle)
        scratch = backward.Scratch(
            epilogue=epilogue_for(dtype, width),
            wide_epilogue=epilogue_for(jnp.float32, min(max(width, 32), 64)),
            exchange=Stages.allocate(exchange, depths.resident, writes=2, readers=2) if is_fused else None,
            bundle_sum=matrices((grid.rows, grid.columns), jnp.float32, 32) if summed else None,
        )
        return kernel_for(Pipeline(spec, depths, swizzle), backward.compute, scratch)

    choices = _buffering(spec.problem.settings.tuning.backward, max(n for n, _ in leaving), dtype)
    least = Depths(resident=1, k_or_q=2, v_or_do=1, biases=1)
    choices.append(Buffering(least, choices[-1].epilogue_width))
    if not (is_fused or spec.unpadded) and {n for n, its_dtype in leaving if its_dtype == dtype} == {size}:
        choices.append(Buffering(least, 0))
    return _first_that_fits(spec, itertools.starmap(build, choices), target)
