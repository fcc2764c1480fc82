"""Chooses the forward kernel's tiles, launches it and finishes its results."""

import dataclasses
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn import plan, softmax
from pallas_attn.backends.hopper import forward_kernel, memory, tiling
from pallas_attn.backends.hopper.feed import Feed, Inputs
from pallas_attn.backends.hopper.folding import Folding
from pallas_attn.backends.hopper.memory import ROWS
from pallas_attn.backends.hopper.pipeline import Depths, Pipeline, Tensor, flat_like
from pallas_attn.backends.hopper.worker import launch
from pallas_attn.problem import Normaliser, Problem, crop
from pallas_attn.relative import Strip
from pallas_attn.scores import Units
from pallas_attn.target import Target


def run(problem: Problem, target: Target) -> tuple[Array, Normaliser]:
    folding = Folding.of(problem, problem.settings.tuning.forward.rows or 2 * ROWS)
    pipeline, scratch = tiling.first_that_fits(_candidates(problem, folding, target))
    folded, splits, rows = pipeline.problem, pipeline.key_splits, pipeline.schedule.rows

    # The plan is made from the heads as given. Each of them has one row tile if they are folded.
    grid = dataclasses.replace(pipeline.grid, queries=problem.queries)
    kinds = _deal(folding.kinds(plan.classify(problem, grid, pipeline.strip)), splits)
    out = flat_like(jax.ShapeDtypeStruct((splits, *folded.out_shape), scratch.outbox.dtype))
    statistic = jax.ShapeDtypeStruct((splits * rows, folded.heads, grid.shape[0] * grid.rows), jnp.float32)
    name = "attention_decode" if splits > 1 or folding.heads > 1 else "attention_forward"
    out, normaliser = launch(name, pipeline, kinds, forward_kernel.compute, (out, Normaliser(statistic, statistic)), scratch)

    def unfold(x: Array) -> Array:
        """From `[splits * rows, heads, padded rows, n]`."""
        x = folding.unfold(x[:, :, : folded.queries])
        return x.reshape(splits, *problem.batch, *x.shape[1:])

    out, normaliser = unfold(out.swapaxes(1, 2)).swapaxes(-2, -3), jax.tree.map(lambda x: unfold(x[..., None]), normaliser)
    if splits == 1:
        return jax.tree.map(lambda x: x[0], (out, normaliser))
    units = Units.of(problem)
    out, normaliser = softmax.merge_stacked(out, normaliser, units)
    if problem.operands.sinks is not None:
        out, normaliser = softmax.merge((out, normaliser), (0, softmax.of_sink(problem.operands.sinks, units)), units)
    return out.astype(problem.query.dtype), normaliser


def _deal(kinds: plan.Kinds, splits: int) -> plan.Kinds:
    """Deals the tiles of each row out in turn, so that the shares are even however much of a cache is filled."""
    *outer, _, tiles = kinds.touched.shape
    mine = jnp.arange(tiles) % splits == jnp.arange(splits)[:, None]
    return plan.Kinds(*((x[..., None, :] & mine).reshape(*outer, -1, tiles) for x in kinds))


def _candidates(problem: Problem, folding: Folding, target: Target) -> Iterator[tuple[Pipeline, forward_kernel.Scratch]]:
    """From the fastest to the smallest."""
    folded, tuning, size = folding.problem(problem), problem.settings.tuning.forward, problem.value.shape[-1]
    tensors = [Tensor(x, memory.swizzle_for(x.shape[-1], x.dtype)) for x in (folded.query, folded.key, folded.value)]
    for rows, columns in tiling.forward_tiles(folded, must_hold=folded.queries if folding.heads > 1 else 0):
        grid = plan.Grid(folded.queries, folded.keys, rows, columns, transposed=False)
        splits = tuning.splits or tiling.key_splits(math.prod(folded.batch) * folded.heads, grid, target)
        strip = Strip.of(problem, problem.queries if folding.heads > 1 else rows, columns, ROWS, transposed=False)
        relative = strip and folding.operands(strip.build(problem.table, problem.operands.offset))
        # With split keys the sinks join once, when the parts are merged.
        operands = dataclasses.replace(folded.operands, sinks=None) if splits > 1 else folded.operands
        feed = Feed(Inputs(operands, relative), grid)
        schedule = tiling.schedule(feed, folded, folded.heads, grid.shape[0] * splits, folded.group, target)
        dtype = jnp.dtype(jnp.float32 if splits > 1 else problem.query.dtype)
        turns = plgpu.Barrier(num_barriers=rows // ROWS) if rows > ROWS and "turns" in tuning.x else None
        for depths, width in tiling.buffering(tuning, size, dtype, decoding=rows == ROWS):
            pipeline = Pipeline(
                folded, grid, feed, strip, (tensors[0],), (tensors[1], tensors[2]._replace(clean=True)), depths, schedule,
                peeled=True, key_splits=splits, folded_tokens=problem.queries if folding.heads > 1 else 0,
            )
            yield pipeline, forward_kernel.Scratch(memory.outbox(rows // ROWS, width, size, dtype), turns)
