"""The forward kernel. Tensor memory has two slots for scores, so a softmax in one overlaps the matmuls of the other.

With 256 rows, each slot belongs to one scorer. With 128, the only scorer's steps alternate between them.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_attn.algorithm.softmax import OnlineSoftmax, polynomial_exp2
from pallas_attn.backends.blackwell.roles import Worker, release_after_matmuls
from pallas_attn.backends.blackwell.tensor_memory import ROWS, RowLayout
from pallas_attn.backends.mosaic import compat
from pallas_attn.backends.mosaic.head_tile import HeadTile
from pallas_attn.backends.mosaic.outputs import Output
from pallas_attn.backends.mosaic.refs import Ref, Window, span
from pallas_attn.backends.mosaic.spec import Spec
from pallas_attn.backends.tma import epilogue
from pallas_attn.core.arrays import Index
from pallas_attn.core.passes import Attended

LAYOUT = RowLayout(staged=True)
SLOTS = 2


class Scratch(NamedTuple):
    slots: Iterable[Ref]  # S, and the P that overwrites it.
    acc: Ref  # O, of each scorer.
    scored: Ref  # For each slot: S is ready.
    weighted: Ref  # For each slot: P is ready, and O is rescaled.
    added: Ref  # For each scorer: P·V has joined O.
    epilogue: Ref


class _Slot(NamedTuple):
    """One scorer's part of the scratch at one step."""

    scores: Ref
    weights: Ref
    scored: Ref
    weighted: Ref

    @staticmethod
    def of(scratch: Scratch, spec: Spec, scorer: Index, n: Array) -> "_Slot":
        slot, columns = scorer if spec.grid.rows > ROWS else n & 1, spec.grid.columns
        scores, weights = scratch.slots
        return _Slot(
            scores=scores.at[:, pl.ds(slot * columns, columns)],
            weights=weights.at[:, pl.ds(slot * 2 * columns, columns)],
            scored=scratch.scored.at[slot],
            weighted=scratch.weighted.at[slot],
        )


def _acc_of(scratch: Scratch, spec: Spec, scorer: Index) -> Ref:
    size = spec.problem.value.shape[-1]
    return scratch.acc.at[:, pl.ds(scorer * size, size)]


def issue(issuer: Worker, _: Attended[Output], scratch: Scratch) -> None:
    spec, shared, scorers = issuer.spec, issuer.shared, issuer.pipeline.consumers
    ahead = min(SLOTS // scorers, shared.k_or_q.depth)  # By so many steps S runs ahead of P·V.

    def run_work_tile(work: Array, first: Array) -> Array:
        end = first + issuer.take_steps(work)
        shared.resident.wait(work)
        pl.when(end == first)(lambda: release_after_matmuls(shared.resident, work))

        def multiply_keys(n: Array, scorer: int) -> None:
            slot, query = _Slot.of(scratch, spec, scorer, n), shared.resident.at(work).k_or_q
            if scorer == 0:
                shared.k_or_q.wait(n)
            key = shared.k_or_q.at(n).tensor.transpose((1, 0))
            plgpu.tcgen05_mma(slot.scores, query.at[pl.ds(scorer * ROWS, ROWS)], key, slot.scored, accumulate=False)
            if scorer == scorers - 1:
                pl.when(n == end - 1)(lambda: release_after_matmuls(shared.resident, work))

        def multiply_values(n: Array, scorer: int) -> None:
            slot, acc = _Slot.of(scratch, spec, scorer, n), _acc_of(scratch, spec, scorer)
            if scorer == 0:
                shared.v_or_do.wait(n)
            plgpu.barrier_wait(slot.weighted)
            plgpu.tcgen05_mma(acc, slot.weights, shared.v_or_do.at(n), scratch.added.at[scorer], accumulate=n > first)
            if scorer == scorers - 1:
                release_after_matmuls(shared.v_or_do, n)

        @pl.loop(first - ahead, end)
        def _(n: Array) -> None:
            for scorer in range(scorers):  # Matmuls run in order, so S may overwrite the P of the one before it.
                pl.when(n >= first)(functools.partial(multiply_values, n, scorer))
                pl.when(n + ahead < end)(functools.partial(multiply_keys, n + ahead, scorer))

        return end

    issuer.serve(run_work_tile)


def _exp2(x: Array, dtype: DTypeLike) -> Array:
    """Exponentials alone would take as long as the matmuls, so a quarter of them go to the multiply-add units."""
    parts = [
        (polynomial_exp2(x[:, i : i + 4], dtype), jnp.exp2(x[:, i + 4 : i + 16])) for i in range(0, x.shape[1], 16)
    ]
    return jnp.concatenate(list(itertools.chain.from_iterable(parts)), 1)


def score(scorer: Worker, outputs: Attended[Output], scratch: Scratch) -> None:
    spec, dtype = scorer.spec, scorer.spec.dtype
    acc, added = _acc_of(scratch, spec, scorer.index), scratch.added.at[scorer.index]

    def each_part_of_acc(action: Callable[[Ref], None]) -> None:
        width = math.gcd(acc.shape[1], 32)
        pl.loop(jnp.int32(0), jnp.int32(acc.shape[1] // width))(lambda i: action(acc.at[:, span(i * width, width)]))

    def rescale(factors: Array) -> None:
        def scale(part: Ref) -> None:
            plgpu.async_store_tmem(part, LAYOUT.scale_rows(_load(part), factors))

        plgpu.barrier_wait(added)
        pl.when(compat.any_row(factors != 1, LAYOUT.matrix.reduce(1)))(lambda: each_part_of_acc(scale))

    def clear() -> None:
        each_part_of_acc(lambda part: plgpu.async_store_tmem(part, LAYOUT.zeros(*part.shape)))
        plgpu.commit_tmem()

    def run_work_tile(work: Array, first: Array) -> Array:
        tile = scorer.take(work)

        def run_step(i: Array, softmax: OnlineSoftmax, masked: bool) -> OnlineSoftmax:
            n = first + i
            slot = _Slot.of(scratch, spec, scorer.index, n)
            scorer.shared.k_or_q.wait(n)
            step = scorer.anchored(n).step(tile, n, masked)
            plgpu.barrier_wait(slot.scored)
            scored = scorer.score(step, n, _load(slot.scores))
            scorer.shared.k_or_q.release(n)
            # Two scorers have only a few masked steps, which come first. They hold the diagonal, and so most sharp
            # rows' greatest weight, which an eager softmax makes exact.
            is_eager = masked and spec.grid.rows > ROWS
            before = dataclasses.replace(softmax, stale_max=None, exp2=jnp.exp2) if is_eager else softmax
            after, weights, factors = step.absorb(before, scored, count=not spec.counts_late)
            softmax = after.lazy(softmax.exp2) if is_eager else after
            weights = weights.astype(dtype)
            plgpu.async_store_tmem(slot.weights, weights)
            pl.when(i > 0)(lambda: rescale(factors))
            plgpu.commit_tmem()
            plgpu.barrier_arrive(slot.weighted)
            return softmax.count(LAYOUT.to_float32(weights)) if spec.counts_late else softmax

        # Biases and dropout already keep the multiply-add units busier than the one for exponentials.
        is_lean = tile.units.bounded and not spec.problem.settings.dropout_rate
        softmax = tile.start_softmax().lazy(functools.partial(_exp2, dtype=dtype) if is_lean else jnp.exp2)
        factor = tile.finish_softmax(spec.each_step(tile.info, 0, run_step, softmax), outputs)
        lax.cond(tile.info.steps > 0, lambda: plgpu.barrier_wait(added), clear)
        _store_output(tile, acc, factor, outputs, epilogue.panels_of(scratch.epilogue, scorer.anchored(work).index))
        return first + tile.info.steps

    scorer.serve(run_work_tile)


def _store_output(tile: HeadTile, acc: Ref, factor: Array, outputs: Attended[Output], panels: list[Ref]) -> None:
    """Rounds the output and its remainder before it sends either, which frees the registers of the exact one."""
    sends = []

    def defer(tile: Array, output: Output, index: Window, column: Index) -> None:
        rounded = plgpu.layout_cast(tile.astype(output.spec.dtype), LAYOUT.for_shared_memory(output.spec.dtype))
        sends.append(functools.partial(epilogue.send, panels, rounded, output, index, column))

    tile.store_output(plgpu.async_load_tmem(acc, layout=LAYOUT.matrix), factor, outputs, defer)
    plgpu.wait_load_tmem()
    for send in sends:
        send()


def _load(source: Ref) -> Array:
    tile = plgpu.async_load_tmem(source, layout=LAYOUT.matrix)
    plgpu.wait_load_tmem()
    return tile
