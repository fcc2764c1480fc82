"""The forward kernel. A warpgroup multiplies the last tile's weights by their values during the softmax of the next."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.algorithm.softmax import Absorbed, OnlineSoftmax
from pallas_attn.backends.mosaic.head_tile import HeadTile
from pallas_attn.backends.mosaic.outputs import Output
from pallas_attn.backends.mosaic.refs import Ref
from pallas_attn.backends.mosaic.spec import Spec
from pallas_attn.backends.tma import epilogue
from pallas_attn.backends.tma.consumer import Consumer
from pallas_attn.core.passes import Attended

ONES = 8  # The least width of a matmul.


class Scratch(NamedTuple):
    epilogue: Ref
    turns: Ref | None  # If the warpgroups take turns to issue their matmuls: a barrier for each.
    ones: Ref | None  # If a matmul adds up each row's weights: its second factor, transposed, for each warpgroup.


class State(NamedTuple):
    acc: Array  # The sum of weighted values, without the last tile's.
    weights: Array  # The last tile's.
    softmax: OnlineSoftmax
    sums: Array | None  # The weights times `ones`, in step with `acc`.


def counts_late(spec: Spec) -> bool:
    """Whether weights join the row's sum a step later, as they multiply the values. They are rounded by then."""
    return not (spec.problem.settings.dropout_rate or spec.scales_values)


def compute(consumer: Consumer, outputs: Attended[Output], scratch: Scratch) -> None:
    if (turns := scratch.turns) is not None:
        pl.when(consumer.index == 0)(lambda: plgpu.barrier_arrive(turns.at[0]))
    if (ones := scratch.ones) is not None:
        ones = ones.at[consumer.index]
        ones[...] = plgpu.layout_cast(
            jnp.ones(ones.shape, ones.dtype),
            plgpu.Layout.TILED(
                plgpu.Tiling(((8, 32), (8, 8), (2,))), warp_dims=(-4,), lane_dims=(-3, -2), vector_dim=-1
            ),
        )
        plgpu.commit_smem()

    def run_work_tile(work: Array, steps: Array) -> Array:
        tile = consumer.take(work)
        loop = _Mainloop(consumer=consumer, tile=tile, work=work, first_step=steps, turns=turns, ones=ones)
        consumer.shared.resident.wait(work)
        acc, softmax = lax.cond(tile.info.steps > 0, loop.attend, loop.skip)
        store = functools.partial(epilogue.send, epilogue.panels_of(scratch.epilogue, consumer.index))
        tile.store_output(acc, tile.finish_softmax(softmax, outputs), outputs, store)
        return steps + tile.info.steps

    consumer.serve(run_work_tile)


def _accumulators(*like: Array | None) -> tuple[Ref | None, ...]:
    return jax.tree.map(lambda x: plgpu.ACC(x.shape), like)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Mainloop:
    consumer: Consumer
    tile: HeadTile
    work: Array
    first_step: Array
    turns: Ref | None
    ones: Ref | None

    def skip(self) -> tuple[Array, OnlineSoftmax]:
        self.consumer.shared.resident.release(self.work)
        return self._start()

    def attend(self) -> tuple[Array, OnlineSoftmax]:
        spec, shared, info = self.tile.spec, self.consumer.shared, self.tile.info
        acc, softmax = self._start()
        shared.k_or_q.wait(self.first_step)
        self._take_turn()
        products = pl.run_scoped(self._first_products, plgpu.ACC((self.tile.height, spec.grid.columns)))
        softmax, weights, _ = self._softmax(self.first_step, products, softmax, spec.has_masked_tiles)
        sums = None if self.ones is None else spec.layout.zeros(self.tile.height, ONES)
        state = State(acc=acc, weights=weights.astype(spec.problem.query.dtype), softmax=softmax, sums=sums)
        self._wait_for_keys(jnp.int32(1))
        state = spec.each_step(info, 1, self._step, state)
        shared.resident.release(self.work)
        last = self.first_step + info.steps - 1

        def add_last(acc: Ref, sums: Ref | None) -> tuple[Array, OnlineSoftmax]:
            self._load(state, acc, sums)
            softmax = self._multiply_values(last, state, acc, sums)
            return acc[...], softmax if sums is None else softmax.count(sums[...] / ONES)

        shared.v_or_do.wait(last)
        results = pl.run_scoped(add_last, *_accumulators(state.acc, state.sums))
        shared.v_or_do.release(last)
        return results

    def _step(self, i: Array, state: State, masked: bool) -> State:
        n, values = self.first_step + i, self.consumer.shared.v_or_do
        values.wait(n - 1)
        self._take_turn()

        def overlapped(products: Ref, acc: Ref, sums: Ref | None) -> tuple[Absorbed, Array, Array | None]:
            self._load(state, acc, sums)
            self._multiply_keys(n, products)  # S = Q·Kᵀ
            softmax = self._multiply_values(n - 1, state, acc, sums)  # O += P·V
            self._pass_turn()
            loaded = plgpu.wgmma_accumulator_load(products, wait_n=1 if sums is None else 2)
            absorbed = lax.optimization_barrier(self._softmax(n, loaded, softmax, masked))
            # Without a branch here, ptxas moves the wait for the values' matmul above the softmax.
            self._wait_for_keys(i + 1)
            return absorbed, acc[...], None if sums is None else sums[...]

        absorbed, acc, sums = pl.run_scoped(overlapped, *_accumulators(state.weights, state.acc, state.sums))
        values.release(n - 1)
        acc, sums = jax.tree.map(lambda x: self.tile.spec.layout.scale_rows(x, absorbed.rescale), (acc, sums))
        return State(acc=acc, weights=absorbed.weights.astype(state.weights.dtype), softmax=absorbed.softmax, sums=sums)

    def _load(self, state: State, acc: Ref, sums: Ref | None) -> None:
        acc[...] = state.acc
        if sums is not None and state.sums is not None:
            sums[...] = state.sums

    def _multiply_values(self, n: Array, state: State, acc: Ref, sums: Ref | None) -> OnlineSoftmax:
        """Starts the matmuls on a step's weights. Returns the softmax, with them counted unless a matmul does that."""
        softmax = state.softmax
        if self.ones is None and counts_late(self.tile.spec):
            softmax = softmax.count(self.tile.spec.layout.to_float32(state.weights))
        plgpu.wgmma(acc, state.weights, self.consumer.shared.v_or_do.at(n))
        if self.ones is not None:
            plgpu.wgmma(sums, state.weights, self.ones.transpose((1, 0)))
        return softmax

    def _start(self) -> tuple[Array, OnlineSoftmax]:
        spec = self.tile.spec
        return spec.layout.zeros(self.tile.height, spec.problem.value.shape[-1]), self.tile.start_softmax()

    def _multiply_keys(self, n: Array, products: Ref) -> None:
        query = self.consumer.anchored(n).residents(self.work).k_or_q
        plgpu.wgmma(products, query, self.consumer.shared.k_or_q.at(n).tensor.transpose((1, 0)))

    def _first_products(self, products: Ref) -> Array:
        self._multiply_keys(self.first_step, products)
        self._pass_turn()
        return products[...]

    def _softmax(self, n: Array, products: Array, softmax: OnlineSoftmax, masked: bool) -> Absorbed:
        step = self.consumer.step(self.tile, n, masked)
        scored = self.consumer.score(step, n, products)
        self.consumer.shared.k_or_q.release(n)
        return step.absorb(softmax, scored, count=not counts_late(self.tile.spec))

    def _wait_for_keys(self, i: Array) -> None:
        pl.when(i < self.tile.info.steps)(lambda: self.consumer.shared.k_or_q.wait(self.first_step + i))

    def _take_turn(self) -> None:
        if self.turns is not None:
            plgpu.barrier_wait(self.turns.at[self.consumer.index])

    def _pass_turn(self) -> None:
        if self.turns is not None:
            following = jnp.where(self.consumer.index + 1 < self.turns.shape[0], self.consumer.index + 1, 0)
            plgpu.barrier_arrive(self.turns.at[following])
