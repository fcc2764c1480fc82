"""Divides the gradients among backward launches and finishes their results.

With keys as rows, the transposed weights and score gradients feed dV and dK straight from registers,
and one pass of five matmuls gives everything:

    Sᵀ = K·Qᵀ    dPᵀ = V·dOᵀ    dV += Pᵀ·dO    dK += dSᵀ·Q    dQ += dS·K

dQ crosses blocks, so it is added up in float32 in global memory, in no fixed order. A launch can also
leave gradients out, and with queries as rows the same kernel gives dQ without any such sums.
"""

import contextlib
import dataclasses
import functools
import math
from typing import cast

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from pallas_attn.algorithm import block_sparsity, dropout, scores
from pallas_attn.backends.mosaic import bundles
from pallas_attn.backends.mosaic.architecture import Kernel, NoTilesFit
from pallas_attn.backends.mosaic.backward_specs import Backward, is_by_query
from pallas_attn.backends.mosaic.launch import launch
from pallas_attn.backends.mosaic.outputs import BackwardOutputs, OutputSpec
from pallas_attn.backends.mosaic.padding import paddings
from pallas_attn.backends.mosaic.spec import BackwardSpec, Pass
from pallas_attn.core.arrays import Scalar, fill_in, is_dense, map_present, per_token, sum_to
from pallas_attn.core.operands import Operands
from pallas_attn.core.passes import Gradients
from pallas_attn.core.problem import Problem

MOST_SHORT_KEYS = 512  # Up to here, a pass over a tensor outside the kernels takes longer than two more matmuls.
MOST_SPARSE_SHARERS = 24  # Of one bias. About a quarter of them visit each tile.


def run(backward: Backward) -> Gradients[Array]:
    parts = (_run(backward, spec, kernel) for spec, kernel in choose(backward))
    return cast("Gradients[Array]", functools.reduce(fill_in, parts))


def choose(backward: Backward) -> list[tuple[BackwardSpec, Kernel]]:
    apart, rest = [], backward.wanted
    for gradient in backward.wanted.tiled.leaves():
        if is_dense(gradient) and _prefers_own_pass(backward.problem, gradient):
            alone, others = _single_out(gradient, rest)
            with contextlib.suppress(NoTilesFit):
                apart.append(dataclasses.replace(backward, wanted=alone).launch_for(Pass.D_BIAS))
                rest = others
    return _for_tensors(dataclasses.replace(backward, wanted=rest)) + apart


def _single_out[T](leaf: T, operands: Operands[T]) -> tuple[Operands[T], Operands[T]]:
    return operands.where(lambda x, _: x is leaf), operands.where(lambda x, _: x is not leaf)


def _prefers_own_pass(problem: Problem, gradient: ShapeDtypeStruct) -> bool:
    """That repeats two matmuls, but spares clearing, transposing and rounding a float32 copy of the gradient."""
    if (asked := problem.settings.tuning.backward.bias_pass) is not None:
        return asked
    sharers = math.prod(problem.batch) * problem.heads // math.prod(gradient.shape[:-2])
    return problem.settings.reproducible or sharers <= (MOST_SPARSE_SHARERS if bundles.has_sparse_rows(problem) else 1)


def _for_tensors(backward: Backward) -> list[tuple[BackwardSpec, Kernel]]:
    # A warpgroup has registers for dK and dV together only at the smaller head sizes.
    if Pass.FUSED.accumulator_width(backward.problem) > 256:
        return [backward.launch_for(computes) for computes in (Pass.DK, Pass.DV, Pass.DQ)]
    if fused := _fused(backward):
        return [fused]
    return [backward.launch_for(computes) for computes in (Pass.DK | Pass.DV, Pass.DQ)]


def _fused(backward: Backward) -> tuple[BackwardSpec, Kernel] | None:
    """The launch of five matmuls, where it is possible and better."""
    problem, settings, asked = (
        backward.problem,
        backward.problem.settings,
        backward.problem.settings.tuning.backward.fused,
    )
    if asked is False or settings.reproducible or any(map(is_by_query, backward.wanted.leaves())):
        return None
    try:
        spec, kernel = backward.launch_for(Pass.FUSED)
    except NoTilesFit:
        return None
    if asked or problem.keys > MOST_SHORT_KEYS:
        return spec, kernel
    needs_padding = True in paddings(problem, backward.given, spec.layout) and not spec.unpadded
    # A second launch would repeat the hashing for dropout, and read a dense bias again.
    is_cheap_to_repeat = not (settings.dropout_rate or any(map(is_dense, problem.operands.biases)))
    sums_dq = problem.keys > 128 and problem.key.shape[-1] <= 64 and is_cheap_to_repeat
    return None if needs_padding or sums_dq else (spec, kernel)


def _run(backward: Backward, spec: BackwardSpec, kernel: Kernel) -> Gradients[Array | None]:
    """The gradients that one launch computes, and `None` for the others."""
    problem, specs, gains = backward.given, spec.outputs, backward.inputs.gains
    block_mask = block_sparsity.classify(backward.problem, spec.grid, spec.strip)
    if spec.computes is Pass.FUSED and specs.dq and not specs.dq.accumulated:  # Every tile must be written.
        block_mask = block_mask._replace(nonempty=jnp.ones_like(block_mask.nonempty))
    outputs = launch(spec, kernel, block_mask)

    def restore(
        x: Array | None, output: OutputSpec | None, like: Array, gain: Array | None, factor: Scalar | None
    ) -> Array | None:
        """Without a factor, a gradient that the kernel has not scaled stays in float32."""
        if x is None or output is None:
            return None
        x = x[:, : like.shape[-3], :, : like.shape[-1]].reshape(like.shape)
        if not output.scaled and gain is not None:
            x *= per_token(gain[..., :: problem.heads // like.shape[-2], :, :])
        return x if output.scaled or factor is None else (x * factor).astype(like.dtype)

    scale = scores.scale_of(problem.operands, problem.settings)
    dropout_gain = dropout.gain(problem.settings.dropout_rate)
    dq, d_scale = restore(outputs.dq, specs.dq, problem.query, gains.dq if gains else None, None), None
    if dq is not None and specs.dq and not specs.dq.scaled:
        dq, d_scale = scores.query_gradients(problem, dq, backward.wanted.scale)
    return Gradients(
        query=dq,
        key=restore(outputs.dk, specs.dk, problem.key, gains.dk if gains else None, scale),
        value=restore(outputs.dv, specs.dv, problem.value, gains.dv if gains else None, dropout_gain),
        operands=_operand_gradients(backward, spec, outputs).replace(scale=d_scale),
    )


def _operand_gradients(
    backward: Backward, spec: BackwardSpec, outputs: BackwardOutputs[Array]
) -> Operands[Array | None]:
    problem, wanted = backward.problem, backward.wanted

    def from_rows(x: Array) -> Array:
        return spec.grid.orient(x[..., : spec.grid.extent[0]].reshape(*problem.batch, problem.heads, -1, 1))

    def from_dense(x: Array, like: ShapeDtypeStruct) -> Array:
        rows, columns = spec.grid.extent
        return spec.grid.orient(x[:, :rows, :columns]).reshape(like.shape).astype(like.dtype)

    sums = jax.tree.map(from_rows, outputs.sums)
    gradients = fill_in(
        map_present(from_dense, outputs.dense, wanted),
        map_present(lambda x, like: sum_to(x, like.shape), sums.operands, wanted),
    )
    if spec.strip and wanted.table and spec.outputs.d_strip and outputs.d_strip is not None:
        d_strip = outputs.d_strip.sum(1).reshape(*spec.outputs.d_strip.outer, *outputs.d_strip.shape[-2:])
        d_table = spec.strip.fold(sums.relative._replace(strip=d_strip), wanted.table.shape, problem.operands.offset)
        return gradients.replace(table=d_table)
    return gradients
