"""The forward kernel. A warpgroup multiplies the last tile's weights by their values during the softmax of the next."""

import dataclasses
import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.algorithm.softmax import Absorbed, OnlineSoftmax
from pallas_attn.backends.hopper import epilogue
from pallas_attn.backends.hopper.consumer import Consumer
from pallas_attn.backends.mosaic.head_tile import HeadTile
from pallas_attn.backends.mosaic.outputs import Output
from pallas_attn.backends.mosaic.refs import Ref
from pallas_attn.core.passes import Attended


class Scratch(NamedTuple):
    epilogue: Ref
    turns: Ref | None  # If the warpgroups take turns to issue their matmuls: a barrier for each.


class State(NamedTuple):
    acc: Array  # The sum of weighted values, without the last tile's.
    weights: Array  # The last tile's.
    softmax: OnlineSoftmax


def compute(consumer: Consumer, outputs: Attended[Output], scratch: Scratch) -> None:
    if (turns := scratch.turns) is not None:
        pl.when(consumer.index == 0)(lambda: plgpu.barrier_arrive(turns.at[0]))

    def run_work_tile(work: Array, steps: Array) -> Array:
        tile = consumer.take(work)
        loop = _Mainloop(consumer=consumer, tile=tile, work=work, first_step=steps, turns=turns)
        consumer.shared.resident.wait(work)
        acc, softmax = lax.cond(tile.info.steps > 0, loop.attend, loop.skip)
        store = functools.partial(epilogue.send, epilogue.panels_of(scratch.epilogue, consumer.index))
        tile.store_output(acc, tile.finish_softmax(softmax, outputs), outputs, store)
        return steps + tile.info.steps

    consumer.serve(run_work_tile)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Mainloop:
    consumer: Consumer
    tile: HeadTile
    work: Array
    first_step: Array
    turns: Ref | None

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
        state = State(acc, weights.astype(spec.problem.value.dtype), softmax)
        self._wait_for_keys(jnp.int32(1))
        state = spec.each_step(info, 1, self._step, state)
        shared.resident.release(self.work)
        last = self.first_step + info.steps - 1

        def add_last(acc: Ref) -> Array:
            acc[...] = state.acc
            plgpu.wgmma(acc, state.weights, shared.v_or_do.at(last))
            return acc[...]

        shared.v_or_do.wait(last)
        acc = pl.run_scoped(add_last, plgpu.ACC(acc.shape))
        shared.v_or_do.release(last)
        return acc, state.softmax

    def _step(self, i: Array, state: State, masked: bool) -> State:
        n, values = self.first_step + i, self.consumer.shared.v_or_do
        values.wait(n - 1)
        self._take_turn()

        def overlapped(products: Ref, acc: Ref) -> tuple[Absorbed, Array]:
            acc[...] = state.acc
            self._multiply_keys(n, products)  # S = Q·Kᵀ
            plgpu.wgmma(acc, state.weights, values.at(n - 1))  # O += P·V
            self._pass_turn()
            absorbed = self._softmax(n, plgpu.wgmma_accumulator_load(products, wait_n=1), state.softmax, masked)
            absorbed = lax.optimization_barrier(absorbed)
            # Without a branch here, ptxas moves the wait for the values' matmul above the softmax.
            self._wait_for_keys(i + 1)
            return absorbed, acc[...]

        absorbed, acc = pl.run_scoped(overlapped, plgpu.ACC(state.weights.shape), plgpu.ACC(state.acc.shape))
        values.release(n - 1)
        acc = self.tile.spec.layout.scale_rows(acc, absorbed.rescale)
        return State(acc, absorbed.weights.astype(state.weights.dtype), absorbed.softmax)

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
        return step.absorb(softmax, scored)

    def _wait_for_keys(self, i: Array) -> None:
        pl.when(i < self.tile.info.steps)(lambda: self.consumer.shared.k_or_q.wait(self.first_step + i))

    def _take_turn(self) -> None:
        if self.turns is not None:
            plgpu.barrier_wait(self.turns.at[self.consumer.index])

    def _pass_turn(self) -> None:
        if self.turns is not None:
            following = jnp.where(self.consumer.index + 1 < self.turns.shape[0], self.consumer.index + 1, 0)
            plgpu.barrier_arrive(self.turns.at[following])
