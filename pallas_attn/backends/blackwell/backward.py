"""The backward kernel. The names are those of keys as rows: for dQ on its own, K and V trade places with Q and dO.

All scorers have the same 128 rows, and each takes 64 columns. P overwrites its part of S, and dS its part of dP. In
the fused pass dS also goes to shared memory, to be transposed for dQ, which may then overwrite dP and dS.
"""

import copy
import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.algorithm.block_sparsity import TileGrid
from pallas_attn.backends.blackwell.roles import Worker, release_after_matmuls
from pallas_attn.backends.blackwell.tensor_memory import ROWS, QuadLayout
from pallas_attn.backends.mosaic.aux_inputs import AuxKind, AuxSpec
from pallas_attn.backends.mosaic.head_tile import HeadTile, RowGradients, each_head_tile
from pallas_attn.backends.mosaic.outputs import BackwardOutputs, Output, Sums
from pallas_attn.backends.mosaic.refs import Ref, Window, span
from pallas_attn.backends.mosaic.spec import Pass, Spec
from pallas_attn.backends.mosaic.step import Step
from pallas_attn.backends.tma import epilogue
from pallas_attn.backends.tma.stages import Stages
from pallas_attn.core.arrays import Index

LAYOUT = QuadLayout(staged=True)


class Handoffs(NamedTuple):
    scored: Ref  # S is ready.
    weighted: Ref  # P is.
    d_weighted: Ref  # dP is.
    d_scored: Ref  # dS is.
    summed: Ref  # The work tile's dK and dV are.
    dq_ready: Ref
    dq_taken: Ref


class Scratch(NamedTuple):
    scores: Iterable[Ref]  # S and P.
    d_scores: Iterable[Ref]  # dP or dQ, and dS.
    own_dq: Ref | None  # Where there is room for it. Then dP need not wait for the last dQ to leave.
    gradients: RowGradients[Ref]
    handoffs: Handoffs
    buffers: Iterable[Ref]  # The epilogue buffer of dK and dV, and in the fused pass dSᵀ. They may be aliases.
    dense_epilogue: Ref | None  # For the gradients of dense operands.
    dq_epilogue: Ref | None
    sums: Stages[Ref] | None  # The second scorer's part of each sum along the rows.

    @property
    def dq(self) -> Ref:
        d_weights, _ = self.d_scores
        assert self.gradients.dk_or_dq is not None
        return d_weights.at[:, : self.gradients.dk_or_dq.shape[1]] if self.own_dq is None else self.own_dq


def share_of(spec: Spec) -> int:
    """The columns of each scorer."""
    return min(spec.grid.columns, 64)


def scorers_of(spec: Spec) -> int:
    return spec.grid.columns // share_of(spec)


def dq_held(spec: Spec) -> int:
    """The columns of dQ that the storer takes at once. The scorers need its registers unless scores are plain."""
    size, settings = spec.problem.key.shape[-1], spec.problem.settings
    is_plain = not (settings.soft_cap or settings.dropout_rate or len(jax.tree.leaves(spec.outputs)) > 3)
    return size if size <= 64 or is_plain or scorers_of(spec) == 1 else math.gcd(size, 64)


def issue(issuer: Worker, _: BackwardOutputs[Output], scratch: Scratch) -> None:
    spec, shared, handoffs, (dk, dv) = issuer.spec, issuer.shared, scratch.handoffs, scratch.gradients
    (scores, weights), (d_weights, d_scores) = scratch.scores, scratch.d_scores
    is_fused, share = spec.computes is Pass.FUSED, share_of(spec)
    dq_overwrites_dp = is_fused and scratch.own_dq is None

    def wait_for_dq_to_leave(n: Array) -> None:
        pl.when(n > 0)(lambda: plgpu.barrier_wait(handoffs.dq_taken))

    def add_product(acc: Ref, left: Ref, right: Ref, accumulate: Array) -> None:
        for start in range(0, spec.grid.columns, share):
            part = left.at[:, pl.ds(2 * start, share)]
            plgpu.tcgen05_mma(acc, part, right.at[pl.ds(start, share)], accumulate=True if start else accumulate)

    def run_work_tile(work: Array, first_of_work: Array) -> Array:
        shared.resident.wait(work)
        key, value = shared.resident.at(work)

        def multiply_queries(n: Array) -> None:
            shared.k_or_q.wait(n)
            query = shared.k_or_q.at(n).tensor.transpose((1, 0))
            plgpu.tcgen05_mma(scores, key, query, handoffs.scored, accumulate=False)  # Sᵀ = K·Qᵀ

        def multiply_d_out(n: Array) -> None:
            d_out = shared.v_or_do.at(n)

            def for_dp() -> None:
                plgpu.tcgen05_mma(d_weights, value, d_out.transpose((1, 0)), handoffs.d_weighted, accumulate=False)

            shared.v_or_do.wait(n)
            if dk is not None and not dq_overwrites_dp:
                for_dp()  # dPᵀ = V·dOᵀ
            plgpu.barrier_wait(handoffs.weighted)
            if dv is not None:
                add_product(dv, weights, d_out, n > first_of_work)  # dV += Pᵀ·dO
            if dq_overwrites_dp:
                wait_for_dq_to_leave(n)  # It has been leaving under the matmul for dV.
                for_dp()
            release_after_matmuls(shared.v_or_do, n)

        def multiply_d_scores(n: Array) -> None:
            if dk is not None:
                plgpu.barrier_wait(handoffs.d_scored)
                add_product(dk, d_scores, shared.k_or_q.at(n).tensor, n > first_of_work)  # dK += dSᵀ·Q
            release_after_matmuls(shared.k_or_q, n)
            if is_fused:
                if not dq_overwrites_dp:
                    wait_for_dq_to_leave(n)
                (_, exchange), dq = scratch.buffers, scratch.dq
                plgpu.tcgen05_mma(dq, exchange.transpose((1, 0)), key, handoffs.dq_ready, accumulate=False)  # dS·K

        def run_head(head: Array, first: Array) -> Array:
            pl.when(head > 0)(lambda: shared.head_tiles.wait(work * spec.heads_per_tile + head))
            end = first + issuer.take_steps(work * spec.heads_per_tile + head)

            @pl.loop(first - 1, end)
            def _(n: Array) -> None:
                """dS is made under the matmul for the next S, and the next P under those that use dS."""
                pl.when(n >= first)(lambda: multiply_d_out(n))
                pl.when(n + 1 < end)(lambda: multiply_queries(n + 1))
                pl.when(n >= first)(lambda: multiply_d_scores(n))

            return end

        end = lax.fori_loop(jnp.int32(0), jnp.int32(spec.heads_per_tile), run_head, first_of_work)
        pl.when(end > first_of_work)(lambda: plgpu.tcgen05_commit_arrive(handoffs.summed))
        release_after_matmuls(shared.resident, work)
        return end

    issuer.serve(run_work_tile)


def _take(worker: Worker, work: Array, head: Array) -> HeadTile:
    n = work * worker.spec.heads_per_tile + head
    pl.when(head > 0)(lambda: worker.shared.head_tiles.wait(n))
    return worker.take(n)


def _load(source: Ref, start: Index, width: int) -> Array:
    if source.shape[0] < ROWS:  # Its columns are folded into the other rows, so it can only be loaded whole.
        return plgpu.async_load_tmem(source, layout=plgpu.Layout.WGMMA)
    return plgpu.async_load_tmem(source.at[:, span(start, width)], layout=LAYOUT.matrix)


def store_dq(storer: Worker, outputs: BackwardOutputs[Output], scratch: Scratch) -> None:
    """Frees the tensor memory of each step's dQ, and adds it into global memory at its own pace."""
    spec, queries, handoffs = storer.spec, storer.shared.k_or_q, scratch.handoffs
    assert scratch.dq_epilogue is not None
    store = functools.partial(epilogue.send, epilogue.panels_of(scratch.dq_epilogue, jnp.int32(0)))
    size, held = spec.problem.key.shape[-1], dq_held(spec)

    def run_head(work: Array, head: Array, first: Array) -> Array:
        tile = _take(storer, work, head)

        @pl.loop(first, first + tile.info.steps)
        def _(n: Array) -> None:
            assert outputs.dq is not None
            queries.wait(n)
            first_query = storer.step(tile, n, masked=False).column
            queries.release(n)
            plgpu.barrier_wait(handoffs.dq_ready)
            for start in range(0, size, held):
                part = _load(scratch.dq, start, held)
                plgpu.wait_load_tmem()
                if start + held == size:
                    plgpu.barrier_arrive(handoffs.dq_taken)
                tile.store_dq(part, outputs.dq, first_query, start, store)

        return first + tile.info.steps

    heads = jnp.int32(0), jnp.int32(spec.heads_per_tile)
    storer.serve(lambda work, first: lax.fori_loop(*heads, functools.partial(run_head, work), first))


@dataclasses.dataclass(frozen=True, kw_only=True)
class _StripeGrid(TileGrid):
    """Narrower tiles, which overhang wherever those of the whole grid do."""

    whole: TileGrid

    @property
    def ends(self) -> tuple[int | None, int | None]:
        return self.whole.ends


def _in_stripes(spec: Spec) -> Spec:
    """The launch as a scorer sees it: a few columns at a time, so that only P has to fit in its registers."""
    aux, columns = copy.copy(spec.aux), 32 if spec.grid.transposed else share_of(spec)
    aux.grid = dataclasses.replace(_StripeGrid(**vars(spec.grid), whole=spec.grid), columns=columns)
    return dataclasses.replace(spec, aux=aux)


def _stripe(step: Step, start: Array, striped: Spec) -> Step:
    width = striped.grid.columns

    def buffer(aux: AuxSpec) -> Ref:
        whole = step.buffer(aux)
        if aux.kind is AuxKind.BITS:
            return whole.at[span(start >> 5, width // 32)]
        is_first_axis = aux.kind is AuxKind.COLUMNS or (aux.kind is AuxKind.TILE and striped.grid.transposed)
        return whole.at[span(start, width)] if is_first_axis else whole.at[:, span(start, width)]

    tile = dataclasses.replace(step.tile, spec=striped)
    return dataclasses.replace(step, tile=tile, column=step.column + start, buffer=buffer)


def score(scorer: Worker, outputs: BackwardOutputs[Output], scratch: Scratch) -> None:
    if scratch.sums is not None:
        pl.when(scorer.index == 0)(scratch.sums.open)
    loop = _Mainloop(scorer=scorer, outputs=outputs, scratch=scratch)
    scorer.serve(loop.run_work_tile)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Mainloop:
    scorer: Worker
    outputs: BackwardOutputs[Output]
    scratch: Scratch

    def run_work_tile(self, work: Array, first_of_work: Array) -> Array:
        scorer, spec = self.scorer, self.scorer.spec

        def run_head(head: Array, first: Array) -> tuple[HeadTile, Array]:
            tile = _take(scorer, work, head)
            start = tile.start_sums(self.outputs.sums)
            sums = spec.each_step(
                tile.info, 0, lambda i, sums, masked: self._step(tile, first + i, sums, masked), start
            )
            self._store_sums(tile, sums)
            return tile, first + tile.info.steps

        tile, end = each_head_tile(spec, 0, ROWS, run_head, first_of_work)
        self._store_row_gradients(tile, has_steps=end > first_of_work)
        return end

    def _step(self, tile: HeadTile, n: Array, sums: Sums[Array], masked: bool) -> Sums[Array]:
        scorer, scratch, handoffs = self.scorer.anchored(n), self.scratch, self.scratch.handoffs
        spec, shared, striped = scorer.spec, scorer.shared, _in_stripes(scorer.spec)
        (scores, weights), (d_weights, d_scores) = scratch.scores, scratch.d_scores
        mine, width = scorer.index * share_of(spec), striped.grid.columns
        shared.k_or_q.wait(n)
        whole, stripes = scorer.step(tile, n, masked), []
        if shared.biases is not None:
            shared.biases.wait(n)
        plgpu.barrier_wait(handoffs.scored)
        for start in range(0, share_of(spec), width):
            step = _stripe(whole, mine + start, striped)
            scored = step.score(_load(scores, mine + start, width))
            stripes.append((start, step, scored, p := step.weights(scored)))
            plgpu.wait_load_tmem()
            if scratch.gradients.dv is not None:
                kept = step.drop(p, scored).astype(weights.dtype)
                plgpu.async_store_tmem(weights.at[:, span(2 * mine + start, width)], kept)
        plgpu.commit_tmem()
        plgpu.barrier_arrive(handoffs.weighted)
        if shared.biases is not None:
            shared.biases.release(n)
        if scratch.gradients.dk_or_dq is None:
            return sums
        plgpu.barrier_wait(handoffs.d_weighted)
        rounded = []
        for start, step, scored, p in stripes:
            loaded = _load(d_weights, mine + start, width)
            d_products, sums = step.differentiate(scored, p, loaded, sums, self.outputs, self._store_dense)
            rounded.append(d_products.astype(d_scores.dtype))
            plgpu.wait_load_tmem()
            plgpu.async_store_tmem(d_scores.at[:, span(2 * mine + start, width)], rounded[-1])
        if spec.computes is Pass.FUSED:
            _, exchange = scratch.buffers
            exchange[:, span(mine, share_of(spec))] = jnp.concatenate(rounded, 1)
            plgpu.commit_smem()
        plgpu.commit_tmem()
        plgpu.barrier_arrive(handoffs.d_scored)
        return sums

    def _store_dense(self, tile: Array, output: Output, index: Window, column: Index) -> None:
        assert self.scratch.dense_epilogue is not None
        if self.scorer.spec.problem.settings.reproducible:
            plgpu.wait_smem_to_gmem(0)  # Earlier sums into the same place finish first.
        epilogue.send(epilogue.panels_of(self.scratch.dense_epilogue, self.scorer.index), tile, output, index, column)

    def _store_sums(self, tile: HeadTile, sums: Sums[Array]) -> None:
        if (relay := self.scratch.sums) is None:
            return tile.store_sums(sums, self.outputs.sums)
        vectors, tree = jax.tree.flatten(sums)

        def pass_on() -> None:
            buffer, full = relay.acquire(0)
            for i, vector in enumerate(vectors):
                buffer[i] = vector
            plgpu.barrier_arrive(full)

        def add_and_store() -> None:
            relay.wait(0)
            totals = [vector + LAYOUT.load_rows(relay.at(0).at[i]) for i, vector in enumerate(vectors)]
            relay.release(0)
            tile.store_sums(jax.tree.unflatten(tree, totals), self.outputs.sums)

        return lax.cond(self.scorer.index == 0, add_and_store, pass_on)

    def _store_row_gradients(self, tile: HeadTile, *, has_steps: Array) -> None:
        """The scorers take turns at panels of dK and dV. Without steps, tensor memory holds nothing of use."""
        (buffer, *_), (dk, dv) = self.scratch.buffers, self.scratch.gradients
        panels, width = epilogue.panels_of(buffer, self.scorer.index), buffer.shape[-1]

        def send(gradients: RowGradients[Ref], i: Array) -> None:
            def store(tile: Array, output: Output, index: Window, column: Index) -> None:
                epilogue.send(panels, tile, output, index, column + i * width)

            parts = [x if x is None else jnp.where(has_steps, _load(x, i * width, width), 0) for x in gradients]
            tile.store_row_gradients(RowGradients(*parts), self.outputs, store)

        pl.when(has_steps)(lambda: plgpu.barrier_wait(self.scratch.handoffs.summed))
        for acc, alone in ((dk, RowGradients(dk, None)), (dv, RowGradients(None, dv))):
            if acc is not None:
                turns = pl.loop(self.scorer.index, jnp.int32(acc.shape[1] // width), step=scorers_of(tile.spec))
                turns(functools.partial(send, alone))
        plgpu.wait_load_tmem()
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # dSᵀ may be about to overwrite the panels.
