"""Lays out the forward pass, launches it and finishes its results.

Decoding is the same kernel: the heads of a group are folded into rows, and the keys are split across blocks.
"""

import dataclasses
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import Array

from pallas_attn import plan, softmax
from pallas_attn.backends.kernels.feed import Feed, Inputs
from pallas_attn.backends.kernels.folding import Folding
from pallas_attn.backends.kernels.schedule import Schedule
from pallas_attn.backends.kernels.tiles import ROWS
from pallas_attn.backends.kernels.work import Architecture, Output, Work, first_that_fits, flat_shape, launch, required
from pallas_attn.problem import Normaliser, Problem
from pallas_attn.relative import Strip
from pallas_attn.scores import Units
from pallas_attn.target import Target

LEAST_KEYS_IN_A_SPLIT = 256


def run(architecture: Architecture, problem: Problem, target: Target) -> tuple[Array, Normaliser]:
    works = _candidates(architecture, problem, target)
    work, kernel = required(first_that_fits(works, lambda work: architecture.forward_kernel(work, target)))
    folding, splits = Folding.of(problem, work.grid.rows), work.key_splits
    # The plan is made from the heads as given. Each of them has one row tile if they are folded.
    kinds = plan.classify(problem, dataclasses.replace(work.grid, queries=problem.queries), work.strip)
    out, normaliser = launch(work, kernel, _deal(folding.kinds(kinds), splits))

    def unfold(x: Array) -> Array:
        """From `[splits * batch, heads, padded rows, n]`."""
        x = folding.unfold(x[:, :, : work.problem.queries])
        return x.reshape(splits, *problem.batch, *x.shape[1:])

    out, normaliser = (
        unfold(out.swapaxes(1, 2)).swapaxes(-2, -3),
        jax.tree.map(lambda x: unfold(x[..., None]), normaliser),
    )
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


def _key_splits(streams: int, grid: plan.Grid, target: Target) -> int:
    """Splits the keys where there are too few row tiles to keep the chip evenly busy."""
    items = streams * grid.shape[0]
    if grid.shape[0] > 1 and 2 * items > target.cores:
        return 1
    most = grid.keys // LEAST_KEYS_IN_A_SPLIT
    # Past one item for each multiprocessor, more splits only even out the end, and each must be worth its merge.
    return max(1, min(target.cores // items, most), min(4 * target.cores // items, most // 8))


def _candidates(architecture: Architecture, given: Problem, target: Target) -> Iterator[Work]:
    tuning = given.settings.tuning.forward
    for rows, columns in tuning.override(architecture.forward_tiles(Folding.of(given, 2 * ROWS).problem(given))):
        folding = Folding.of(given, rows)
        problem, is_folded = folding.problem(given), folding.heads > 1
        grid, batch = plan.Grid(problem.queries, problem.keys, rows, columns, transposed=False), math.prod(given.batch)
        splits = tuning.splits or _key_splits(batch * problem.heads, grid, target)
        strip = Strip.of(
            given, given.queries if is_folded else rows, columns, math.gcd(ROWS, columns), transposed=False
        )
        relative = folding.operands(strip.build(given.table, given.operands.offset)) if strip else None
        # With split keys the sinks join once, when the parts are merged.
        operands = dataclasses.replace(problem.operands, sinks=None) if splits > 1 else problem.operands
        feed = Feed(Inputs(operands, relative), grid, architecture.CLIPS)
        out = Output(
            flat_shape((splits, *problem.out_shape), feed.multiples[0]),
            jnp.float32 if splits > 1 else given.query.dtype,
        )
        statistic = Output((splits * batch, problem.heads, grid.shape[0] * rows), jnp.float32)
        yield Work(
            "attention_decode" if splits > 1 or is_folded else "attention_forward",
            problem, grid, feed, strip, (problem.query,), (problem.key, problem.value),
            Schedule.of(problem, feed, 1, grid.shape[0] * splits, target.cores),
            outputs=(out, Normaliser(statistic, statistic)),
            key_splits=splits,
            folded_tokens=given.queries if is_folded else 0,
        )  # fmt: skip
