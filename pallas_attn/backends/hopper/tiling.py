"""Tile sizes, buffering and scheduling: every choice that affects speed and nothing else."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp

from pallas_attn import plan
from pallas_attn.backends.hopper import memory
from pallas_attn.backends.hopper.feed import Feed, Kind
from pallas_attn.backends.hopper.memory import ROWS
from pallas_attn.backends.hopper.pipeline import Depths, Pipeline
from pallas_attn.backends.hopper.schedule import Schedule
from pallas_attn.problem import Problem, Shape, Wanted
from pallas_attn.target import Target
from pallas_attn.tuning import Tiles


def fits(candidate: tuple[Pipeline, Any]) -> bool:
    return memory.size_of((candidate[0].shared(), candidate[1])) <= memory.CAPACITY


def first_that_fits[S](candidates: Iterable[tuple[Pipeline, S]]) -> tuple[Pipeline, S]:
    if (found := next(filter(fits, candidates), None)) is None:
        raise ValueError("The tiles that `tuning` asks for are not possible here, or do not fit in shared memory.")
    return found


def _overridden(tuning: Tiles, choices: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    return list(dict.fromkeys((tuning.rows or rows, tuning.columns or columns) for rows, columns in choices))


def forward_tiles(problem: Problem, must_hold: int) -> list[tuple[int, int]]:
    size = problem.value.shape[-1]
    choices = [(128, 128), (128, 64), (64, 64)]
    if problem.queries <= ROWS:
        choices = [(64, 128), (64, 64)]
    if size > 128:
        choices = [choice for choice in choices if choice[1] == 64]
    return [choice for choice in _overridden(problem.settings.tuning.forward, choices) if choice[0] >= must_hold]


def key_splits(streams: int, grid: plan.Grid, target: Target) -> int:
    """Splits the keys where there are too few row tiles to keep the chip evenly busy."""
    items, tiles = streams * grid.shape[0], grid.shape[1]
    if grid.shape[0] > 1 and 2 * items > target.cores:
        return 1
    return max(1, min(4 * target.cores // items, tiles // 2 if items < 8 else tiles // 4))


def prefers_one_pass(problem: Problem) -> bool:
    if problem.settings.reproducible or problem.key.shape[-1] + problem.value.shape[-1] > 256:
        return False
    return problem.settings.tuning.backward.fused is not False


def backward_tiles(problem: Problem, wanted: Wanted, tensors: tuple[str, ...]) -> list[tuple[int, int]]:
    size = problem.key.shape[-1]
    held = sum(getattr(problem, name).shape[-1] for name in tensors[:2])
    choices = [(128, 64), (64, 64)]
    o = problem.operands
    light = not (o.biases or problem.table is not None or o.slopes is not None or problem.settings.dropout_rate or problem.settings.soft_cap)
    if held <= 64 or (held <= 128 and light):
        choices.insert(0, (128, 128))
    choices = _overridden(problem.settings.tuning.backward, choices)
    if len(tensors) == 3:  # Two warpgroups share dQ, by queries or by halves of the head.
        return [(rows, columns) for rows, columns in choices if rows == 128 and (columns == 128 or size % 32 == 0)]
    return choices


def heads_per_item(problem: Problem, grid: plan.Grid, target: Target) -> int:
    """A block sums dK and dV over a whole group, unless that would leave too few items to fill the chip."""
    if not grid.transposed:
        return 1
    if problem.settings.reproducible:
        return problem.group
    items = math.prod(problem.batch) * problem.key.shape[-2] * grid.shape[0]
    splits = problem.settings.tuning.backward.splits or -(-2 * target.cores // items)
    return max(n for n in range(1, problem.group + 1) if problem.group % n == 0 and (n == 1 or problem.group // n >= splits))


def buffering(tuning: Tiles, size: int, dtype: Any, decoding: bool = False, in_place: bool = False) -> Iterator[tuple[Depths, int]]:
    """Ring depths and the width of the outbox, from the fastest to the smallest. Width 0 is no outbox."""
    narrow = min(size, 128 // jnp.dtype(dtype).itemsize)
    stages = tuning.stages or (3 if decoding else 2)
    if "res1" not in tuning.x:
        yield Depths(2, stages, stages, stages), size
        yield Depths(2, stages, stages, 2), narrow
    yield Depths(1, stages, stages, 2), size
    yield Depths(1, stages, stages, 2), narrow
    yield Depths(1, 2, 2, 2), narrow
    yield Depths(1, 2, 2, 1), narrow
    yield Depths(1, 2, 1, 1), narrow
    if in_place:
        yield Depths(1, 2, 1, 1), 0


def schedule(
    feed: Feed, problem: Problem, heads: int, tiles: int, sharing: int, target: Target, added: Sequence[Shape] = ()
) -> Schedule:
    """`sharing` neighbouring heads read the same keys. `added` has the axes of each gradient that is added in place."""
    rows = math.prod(problem.batch)
    tuning = problem.settings.tuning.backward if feed.grid.transposed else problem.settings.tuning.forward
    tail = next((x for x in tuning.x if isinstance(x, int)), 2)
    if problem.settings.reproducible and added:
        by_rows = any(math.prod(outer[:-1]) < rows for outer in added)
        by_heads = any(outer[-1] == 1 for outer in added)
        return Schedule(rows, heads, tiles, target.cores, by_rows, 1, rows**by_rows * heads**by_heads)
    if any(math.prod(source.outer[:-1]) < rows and source.outer[-1] > 1 for source in feed.of(Kind.TILE)):
        return Schedule(rows, heads, tiles, target.cores, rows_first=True, abreast=min(rows, 16), tail=tail)
    return Schedule(rows, heads, tiles, target.cores, rows_first=False, abreast=sharing, tail=tail)
