"""Lays out the forward pass, launches it and finishes its results.

Each step takes two matmuls, with the online softmax between them:

    S = Q·Kᵀ    P = exp(S - row_max)    O = O * rescale + P·V

Decoding is the same kernel: the heads of a group are folded into rows, and the keys are split across blocks.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_attn.algorithm import block_sparsity, remainder, softmax
from pallas_attn.algorithm.block_sparsity import BlockMask, TileGrid
from pallas_attn.algorithm.relative_bias import Strip, as_dense_bias
from pallas_attn.algorithm.scores import Units
from pallas_attn.backends.mosaic import bundles, float16
from pallas_attn.backends.mosaic.architecture import Architecture, Kernel, first_that_fits
from pallas_attn.backends.mosaic.aux_inputs import AuxInputs, AuxTree
from pallas_attn.backends.mosaic.folding import Folding
from pallas_attn.backends.mosaic.launch import launch
from pallas_attn.backends.mosaic.outputs import OutputSpec, flat_shape
from pallas_attn.backends.mosaic.padding import paddings, unpad, widened
from pallas_attn.backends.mosaic.schedule import Schedule
from pallas_attn.backends.mosaic.spec import ForwardSpec, LaunchSpec, Pass, Tensors
from pallas_attn.core.passes import Attended, SoftmaxStats, remainder_width
from pallas_attn.core.problem import Problem
from pallas_attn.core.target import Target

LEAST_KEYS_IN_A_SPLIT = 256
MOST_FOLDED_ROWS = 128
SCORES_IN_A_STRIP = 4096  # At the least: 8 rows of about 512.


def choose(architecture: Architecture, given: Problem, target: Target) -> tuple[Problem, ForwardSpec, Kernel]:
    """The problem as the kernel takes it, before any folding, and the launch."""
    problem = widened(float16.for_forward(given))
    table, offset = problem.operands.table, problem.operands.offset
    has_strips_by_row = table is not None and offset is not None and offset.size > 1
    if has_strips_by_row and problem.queries * problem.keys <= SCORES_IN_A_STRIP:
        problem = as_dense_bias(problem)
    specs = _candidates(architecture, problem, given, target)
    return problem, *first_that_fits(specs, lambda spec: architecture.forward_kernel(spec, target))


def run(architecture: Architecture, given: Problem, target: Target) -> Attended[Array]:
    problem, spec, kernel = choose(architecture, given, target)
    folding, splits = Folding.of(problem, spec.grid.rows), spec.key_splits
    # The block mask is made from the heads as given. Each of them has one row tile if they are folded.
    block_mask = block_sparsity.classify(problem, dataclasses.replace(spec.grid, queries=problem.queries), spec.strip)
    out, stats, words = launch(spec, kernel, _deal(folding.block_mask(block_mask), splits))

    def unfold(x: Array) -> Array:
        """From `[splits * batch, heads, padded rows, n]`."""
        x = folding.unfold(x[:, :, : spec.problem.queries])
        return x.reshape(splits, *problem.batch, *x.shape[1:])

    def unfold_tokens(x: Array) -> Array:
        return unfold(x.swapaxes(1, 2)).swapaxes(-2, -3)

    parts = Attended(
        out=unfold_tokens(out)[..., : given.value.shape[-1]],
        stats=jax.tree.map(lambda x: unfold(x[..., None]), stats),
        remainder=None if words is None else lax.bitcast_convert_type(unfold_tokens(words), jnp.int16),
    )
    if splits == 1:
        return jax.tree.map(lambda x: x[0], parts)
    return remainder.split(softmax.merge(parts, Units.of(problem), problem.operands.sinks), given)


def _deal(block_mask: BlockMask, splits: int) -> BlockMask:
    """Deals the tiles of each row out in turn, so that the shares are even however much of a cache is filled."""
    *outer, _, tiles = block_mask.nonempty.shape
    mine = jnp.arange(tiles) % splits == jnp.arange(splits)[:, None]
    return jax.tree.map(lambda x: (x[..., None, :] & mine).reshape(*outer, -1, tiles), block_mask)


def _key_splits(sequences: int, grid: TileGrid, target: Target) -> int:
    """Splits the keys where there are too few row tiles to keep the chip evenly busy."""
    work_tiles = sequences * grid.shape[0]
    if grid.shape[0] > 1 and 2 * work_tiles > target.cores:
        return 1
    most = grid.keys // LEAST_KEYS_IN_A_SPLIT
    # Past one for each multiprocessor, more work tiles only even out the end, and each must be worth its merge.
    return max(1, min(target.cores // work_tiles, most), min(4 * target.cores // work_tiles, most // 8))


def _candidates(architecture: Architecture, whole: Problem, given: Problem, target: Target) -> Iterator[ForwardSpec]:
    """`whole` is in 16 bits and not yet folded. Its results are to be those of `given`."""
    tuning, layout, batch_size = whole.settings.tuning.forward, architecture.LAYOUT, math.prod(whole.batch)
    for rows, columns in tuning.override(
        architecture.forward_tiles(Folding.of(whole, MOST_FOLDED_ROWS).problem(whole))
    ):
        folding = Folding.of(whole, rows)
        problem, is_folded = folding.problem(whole), folding.heads > 1
        grid = TileGrid(queries=problem.queries, keys=problem.keys, rows=rows, columns=columns)
        splits = tuning.splits or _key_splits(batch_size * problem.heads, grid, target)
        strip_rows, granule = min(whole.queries, rows), math.gcd(layout.rows, columns)
        strip = Strip.of(whole, rows=strip_rows, columns=columns, granule=granule, transposed=False)
        relative = folding.operands(strip.build(whole.operands.table, whole.operands.offset)) if strip else None
        # With split keys the sinks join once, when the parts are merged.
        operands = problem.operands.tiled.replace(sinks=None) if splits > 1 else problem.operands.tiled
        aux, row_tiles = AuxInputs(AuxTree(operands, relative), grid, layout), grid.shape[0] * splits
        most = layout.bundle_width // problem.value.shape[-1] if splits == 1 and not problem.has_caches else 1
        work_tiles = batch_size * problem.heads * row_tiles
        sizes = bundles.sizes(problem, aux, most=most, asked=tuning.bundle, work_tiles=work_tiles, cores=target.cores)
        for members, unpadded in itertools.product(sizes, paddings(problem, given, layout)):
            query, key, value = problem.query, problem.key, problem.value
            if unpadded:
                query, key, value = unpad(query, given.query), unpad(key, given.key), unpad(value, given.value)
            out = OutputSpec(
                shape=flat_shape((splits, *query.shape[:-1], value.shape[-1]), 1 if unpadded else aux.row_multiple),
                dtype=jnp.float32 if splits > 1 else given.query.dtype,
                unpadded=unpadded,
            )
            yield LaunchSpec(
                name="attention_decode" if splits > 1 or is_folded else "attention_forward",
                computes=Pass.FORWARD,
                problem=problem,
                aux=aux,
                strip=strip,
                resident=Tensors(query, None),
                streamed=Tensors(key, value),
                schedule=Schedule.of(
                    problem, aux, heads=problem.heads, row_tiles=row_tiles, cores=target.cores, members=members
                ),
                outputs=_outputs(out, grid, has_remainder=given.keeps_remainder and splits == 1),
                unpadded=unpadded,
                members=members,
                key_splits=splits,
                folded_tokens=whole.queries if is_folded else 0,
            )


def _outputs(out: OutputSpec, grid: TileGrid, *, has_remainder: bool) -> Attended[OutputSpec]:
    batch_size, _, heads, size = out.shape
    statistic = OutputSpec(shape=(batch_size, heads, grid.shape[0] * grid.rows), dtype=jnp.float32)
    # The remainder has the output's dtype until it has left the kernel.
    words = dataclasses.replace(out, shape=(*out.shape[:-1], remainder_width(size)))
    return Attended(out, SoftmaxStats(row_max=statistic, log_sum=statistic), words if has_remainder else None)
