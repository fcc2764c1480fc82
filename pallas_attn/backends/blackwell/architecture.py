"""Blackwell's tile sizes and buffering: choices that affect speed and nothing else."""

import copy
import dataclasses
import math
from collections.abc import Iterator
from typing import cast

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_attn.backends.blackwell import backward, forward, tensor_memory
from pallas_attn.backends.blackwell.roles import ISSUER_REGISTERS, Role, kernel_for
from pallas_attn.backends.blackwell.tensor_memory import COLUMNS, ROWS, handoffs
from pallas_attn.backends.mosaic import compat
from pallas_attn.backends.mosaic.architecture import Kernel
from pallas_attn.backends.mosaic.head_tile import RowGradients
from pallas_attn.backends.mosaic.layouts import TileLayout
from pallas_attn.backends.mosaic.refs import Ref, matrices, size_of, swizzle_for
from pallas_attn.backends.mosaic.spec import BackwardSpec, ForwardSpec, Pass, Spec
from pallas_attn.backends.tma.pipeline import Depths, Pipeline
from pallas_attn.backends.tma.stages import Stages
from pallas_attn.core.problem import Problem
from pallas_attn.core.target import Target

LAYOUT: TileLayout = forward.LAYOUT


def unsupported(problem: Problem, target: Target) -> str | None:
    return None if target.capability[:1] == (10,) else f"it needs a B200 or B300, and the device is {target.name}"


def forward_tiles(problem: Problem) -> list[tuple[int, int]]:
    """Two scorers visit the same tiles, which wastes work where a row sees few."""
    rules, left = problem.operands.where(lambda _, declaration: declaration.hides).leaves(), problem.settings.left
    has_long_rows = all(x.shape[-2] == 1 for x in rules) and (left is None or left >= 1024)
    return [(256, 128), (256, 64)] * (problem.queries > ROWS and has_long_rows) + [(128, 128), (128, 64), (128, 32)]


def backward_tiles(problem: Problem, computes: Pass) -> list[tuple[int, int]]:
    if computes is Pass.D_BIAS:  # A bias's gradient comes from the pass for dK.
        return []
    if computes is Pass.FUSED:  # A step's queries are the rows of the matmul for dQ.
        return [(128, 128), (128, 64)] if problem.key.shape[-1] == 128 else [(128, 128)]
    return [(128, 128), (128, 64), (128, 32)]


def _pipelines(spec: Spec, choices: list[Depths], stages: int | None) -> Iterator[Pipeline]:
    if stages:
        choices = [choices[0]._replace(k_or_q=max(stages, 2), v_or_do=stages), *choices]
    # A matmul is at least as deep as its factors' swizzle, and dSᵀ·Q is only as deep as a tile is wide.
    swizzle = swizzle_for(math.gcd(spec.problem.key.shape[-1], spec.grid.columns), spec.dtype)
    return (Pipeline(spec, depths, swizzle) for depths in choices)


def _epilogue(warpgroups: int, row_bytes: int, size: int, dtype: DTypeLike, rows: int = ROWS) -> Ref:
    """A panel for each warpgroup, for tiles whose width is a multiple of `size`."""
    return matrices((warpgroups, 1, rows, math.gcd(size, row_bytes // jnp.dtype(dtype).itemsize)), dtype)


def _first_that_fits(kernels: Iterator[Kernel], target: Target) -> Kernel | None:
    return next((kernel for kernel in kernels if size_of(kernel.scratch) <= target.shared_memory), None)


def forward_kernel(spec: ForwardSpec, target: Target) -> Kernel | None:
    out, columns, scorers = spec.outputs.out, spec.grid.columns, spec.grid.rows // ROWS
    if spec.grid.rows not in (128, 256) or columns not in (32, 64, 128):
        return None
    if forward.SLOTS * columns + scorers * out.shape[-1] > COLUMNS:
        return None
    size = math.gcd(*(x.shape[-1] for x in (out, spec.outputs.remainder) if x))

    def build(pipeline: Pipeline, row_bytes: int) -> Kernel:
        scratch = forward.Scratch(
            slots=tensor_memory.overwritten(forward.SLOTS * columns, spec.dtype),
            acc=tensor_memory.accumulator(scorers * out.shape[-1]),
            scored=handoffs(forward.SLOTS),
            weighted=handoffs(forward.SLOTS),
            added=handoffs(scorers),
            epilogue=_epilogue(scorers, row_bytes, size, out.dtype),
        )
        return kernel_for(
            pipeline,
            scratch,
            scorers=Role(forward.score, releases=("k_or_q", "biases"), warpgroups=scorers),
            issuer=Role(forward.issue, releases=("resident", "v_or_do"), registers=ISSUER_REGISTERS),
        )

    choices = [
        Depths(resident=2, k_or_q=4, v_or_do=4, biases=2),
        Depths(resident=1, k_or_q=3, v_or_do=2, biases=2),
        Depths(resident=1, k_or_q=2, v_or_do=2, biases=2),
    ]
    if scorers == 1:  # Two would wait for each other at a single stage.
        choices += [Depths(resident=1, k_or_q=2, v_or_do=n, biases=1) for n in (2, 1)]
    if columns == 32:
        choices += [Depths(resident=1, k_or_q=1, v_or_do=1, biases=1)]
    pipelines = _pipelines(spec, choices, spec.problem.settings.tuning.forward.stages)
    return _first_that_fits((build(pipeline, n) for pipeline in pipelines for n in (128, 64)), target)


def backward_kernel(spec: BackwardSpec, target: Target) -> Kernel | None:
    problem, outputs, columns, scorers = spec.problem, spec.outputs, spec.grid.columns, backward.scorers_of(spec)
    is_fused, size, dtype = spec.computes is Pass.FUSED, problem.key.shape[-1], spec.dtype
    columns_used = 2 * columns + spec.computes.accumulator_width(problem)
    has_own_dq = is_fused and columns_used + size <= COLUMNS
    if (spec.grid.rows, columns) not in backward_tiles(problem, spec.computes):
        return None
    if columns_used > COLUMNS or (is_fused and not has_own_dq and size > columns):
        return None
    if problem.settings.reproducible and outputs.d_strip and scorers > 1:  # Both would add to the ends of the strip.
        return None
    spec = dataclasses.replace(spec, aux=copy.copy(spec.aux))
    spec.aux.layout = backward.LAYOUT
    kept = RowGradients.among(outputs, spec)
    leaving, sums = jax.tree.leaves(kept), len(jax.tree.leaves(outputs.sums))

    def build(pipeline: Pipeline, row_bytes: int) -> Kernel:
        panels = _epilogue(
            scorers, 128 if is_fused else row_bytes, math.gcd(*(x.shape[-1] for x in leaving)), leaving[0].dtype
        )
        exchange = [matrices((ROWS, columns), dtype, pipeline.swizzles.k_or_q)] if is_fused else []
        relayed = cast(Ref, plgpu.SMEM((1, sums, ROWS), jnp.float32))
        has_dense, dq = jax.tree.leaves((outputs.dense, outputs.d_strip)), outputs.dq if is_fused else None
        scratch = backward.Scratch(
            scores=tensor_memory.overwritten(columns, dtype),
            d_scores=tensor_memory.overwritten(columns, dtype),
            own_dq=tensor_memory.accumulator(size, rows=columns) if has_own_dq else None,
            gradients=jax.tree.map(lambda x: tensor_memory.accumulator(x.shape[-1]), kept),
            handoffs=backward.Handoffs(
                scored=handoffs(),
                weighted=handoffs(arrivals=scorers),
                d_weighted=handoffs(),
                d_scored=handoffs(arrivals=scorers),
                summed=handoffs(),
                dq_ready=handoffs(),
                dq_taken=handoffs(),
            ),
            buffers=(panels, *exchange) if has_own_dq else compat.aliased(panels, *exchange),
            dense_epilogue=_epilogue(scorers, row_bytes, 32, jnp.float32) if has_dense else None,
            dq_epilogue=_epilogue(1, row_bytes, backward.dq_held(spec), dq.dtype, columns) if dq else None,
            sums=Stages.allocate(relayed, 1, writes=1, readers=1) if sums and scorers > 1 else None,
        )
        storer = Role(backward.store_dq, releases=("k_or_q",), registers=backward.dq_held(spec) * columns // ROWS + 24)
        return kernel_for(
            pipeline,
            scratch,
            scorers=Role(backward.score, releases=("biases",), warpgroups=scorers),
            issuer=Role(backward.issue, releases=("resident", "k_or_q", "v_or_do"), registers=ISSUER_REGISTERS),
            others=[storer] if is_fused else [],
        )

    choices = [
        Depths(resident=2, k_or_q=3, v_or_do=2, biases=2),
        Depths(resident=1, k_or_q=2, v_or_do=2, biases=2),
        Depths(resident=1, k_or_q=2, v_or_do=1, biases=2),
        Depths(resident=1, k_or_q=2, v_or_do=1, biases=1),
    ]
    pipelines = _pipelines(spec, choices, problem.settings.tuning.backward.stages)
    return _first_that_fits((build(pipeline, n) for pipeline in pipelines for n in (128, 64)), target)
