"""The forward kernel. A warpgroup multiplies the last tile's weights by their values during the softmax of the next."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.algorithm.softmax import Absorbed, OnlineSoftmax
from pallas_attn.backends.hopper.matmul import add_inner_products, add_weighted
from pallas_attn.backends.mosaic.head_tile import HeadTile
from pallas_attn.backends.mosaic.outputs import Output
from pallas_attn.backends.mosaic.refs import Ref
from pallas_attn.backends.mosaic.spec import Spec, TileInfo
from pallas_attn.backends.tma import epilogue
from pallas_attn.backends.tma.consumer import Consumer
from pallas_attn.backends.tma.unpadded import for_matmuls
from pallas_attn.core.passes import Attended

ONES = 8  # The least width of a matmul.


class Scratch(NamedTuple):
    epilogue: Ref
    batons: Ref | None  # If the warpgroups take turns to issue their matmuls: a barrier for each.
    ones: Ref | None  # If a matmul adds up each row's weights: its second factor, transposed, for each warpgroup.


class Rows(NamedTuple):
    """What a warpgroup keeps for one member of a bundle."""

    acc: Array  # The sum of weighted values.
    softmax: OnlineSoftmax
    sums: Array | None  # The weights times `ones`, in step with `acc`.


class State(NamedTuple):
    members: list[Rows]
    weights: Array  # Those of the last turn, which have yet to multiply their values.


def compute(consumer: Consumer, outputs: Attended[Output], scratch: Scratch) -> None:
    if (batons := scratch.batons) is not None:
        pl.when(consumer.index == 0)(lambda: plgpu.barrier_arrive(batons.at[0]))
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
        tiles = consumer.take_bundle(work)
        loop = _Mainloop(consumer=consumer, tiles=tiles, work=work, first_step=steps, batons=batons, ones=ones)
        loop.each_resident(consumer.shared.resident.wait)
        results = lax.cond(loop.info.steps > 0, loop.attend, loop.skip)
        store = functools.partial(epilogue.send, epilogue.panels_of(scratch.epilogue, consumer.index))
        for member, (tile, (acc, softmax, sums)) in enumerate(zip(tiles, results, strict=True)):
            factor = tile.finish_softmax(softmax if sums is None else softmax.count(sums / ONES), outputs)
            pl.when(consumer.is_new(tiles, member))(functools.partial(tile.store_output, acc, factor, outputs, store))
        return steps + loop.info.steps

    consumer.serve(run_work_tile)


def _accumulators(*like: Array | None) -> tuple[Ref | None, ...]:
    return jax.tree.map(lambda x: plgpu.ACC(x.shape), like)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Mainloop:
    consumer: Consumer
    tiles: list[HeadTile]
    work: Array
    first_step: Array
    batons: Ref | None
    ones: Ref | None

    @property
    def spec(self) -> Spec:
        return self.consumer.spec

    @property
    def info(self) -> TileInfo:
        return self.tiles[0].info

    def each_resident(self, action: Callable[[Array], None]) -> None:
        for member in range(self.spec.members):
            action(self.consumer.turn(self.work, member))

    def skip(self) -> list[Rows]:
        self.each_resident(self.consumer.shared.resident.release)
        return list(map(self._start, self.tiles))

    def attend(self) -> list[Rows]:
        spec, shared, zero = self.spec, self.consumer.shared, jnp.int32(0)
        first, *others = map(self._start, self.tiles)
        shared.k_or_q.wait(self._count(zero, 0))
        self._take_baton()
        products = pl.run_scoped(self._first_products, plgpu.ACC((self.consumer.height, spec.grid.columns)))
        softmax, weights, _ = self._softmax(zero, 0, products, first.softmax, spec.has_masked_tiles)
        state = State([first._replace(softmax=softmax), *others], weights.astype(spec.problem.query.dtype))
        self._wait_for_next_keys(zero, 0)
        state = spec.each_step(self.info, 1, self._step, self._step(zero, state, spec.has_masked_tiles, first=1))
        self.each_resident(shared.resident.release)
        (*others, last), n = state.members, self._count(self.info.steps, 0) - 1

        def add_last(acc: Ref, sums: Ref | None) -> Rows:
            self._load(last, acc, sums)
            softmax = self._multiply_values(n, state.weights, last.softmax, acc, sums)
            return Rows(acc[...], softmax, None if sums is None else sums[...])

        shared.v_or_do.wait(n)
        last = pl.run_scoped(add_last, *_accumulators(last.acc, last.sums))
        shared.v_or_do.release(n)
        return [*others, last]

    def _step(self, i: Array, state: State, masked: bool, first: int = 0) -> State:
        for member in range(first, self.spec.members):
            state = self._overlap(i, member, state, masked)
        return state

    def _overlap(self, i: Array, member: int, state: State, masked: bool) -> State:
        """One member's softmax, under the matmul of the weights that came before with their values."""
        n, values, before = self._count(i, member), self.consumer.shared.v_or_do, state.members[member - 1]
        values.wait(n - 1)
        self._take_baton()

        def overlapped(products: Ref, acc: Ref, sums: Ref | None) -> tuple[Absorbed, Rows]:
            self._load(before, acc, sums)
            self._multiply_keys(i, member, products)  # S = Q·Kᵀ
            counted = self._multiply_values(n - 1, state.weights, before.softmax, acc, sums)  # O += P·V
            self._pass_baton()
            loaded = plgpu.wgmma_accumulator_load(products, wait_n=len(for_matmuls(values.at(n))) + (sums is not None))
            softmax = counted if self.spec.members == 1 else state.members[member].softmax
            absorbed = lax.optimization_barrier(self._softmax(i, member, loaded, softmax, masked))
            # Without a branch here, ptxas moves the wait for the values' matmul above the softmax.
            self._wait_for_next_keys(i, member)
            return absorbed, Rows(acc[...], counted, None if sums is None else sums[...])

        members = list(state.members)
        absorbed, members[member - 1] = pl.run_scoped(
            overlapped, *_accumulators(state.weights, before.acc, before.sums)
        )
        values.release(n - 1)
        acc, _, sums = members[member]
        acc, sums = jax.tree.map(lambda x: self.spec.layout.scale_rows(x, absorbed.rescale), (acc, sums))
        softmax = absorbed.softmax
        if sums is not None:  # Its own sum is still zero, and need take no registers.
            softmax = dataclasses.replace(softmax, row_sum=self.spec.layout.zeros(len(acc)))
        members[member] = Rows(acc, softmax, sums)
        return State(members, absorbed.weights.astype(state.weights.dtype))

    def _count(self, i: Array, member: int) -> Array:
        return self.consumer.turn(self.first_step + i, member)

    def _start(self, tile: HeadTile) -> Rows:
        zeros = functools.partial(self.spec.layout.zeros, tile.height)
        return Rows(
            zeros(self.spec.problem.value.shape[-1]), tile.start_softmax(), None if self.ones is None else zeros(ONES)
        )

    def _load(self, rows: Rows, acc: Ref, sums: Ref | None) -> None:
        acc[...] = rows.acc
        if sums is not None and rows.sums is not None:
            sums[...] = rows.sums

    def _multiply_keys(self, i: Array, member: int, products: Ref) -> None:
        n = self._count(i, member)
        query = self.consumer.anchored(n).residents(self.consumer.turn(self.work, member)).k_or_q
        add_inner_products(products, query, self.consumer.shared.k_or_q.at(n).tensor)

    def _multiply_values(
        self, n: Array, weights: Array, softmax: OnlineSoftmax, acc: Ref, sums: Ref | None
    ) -> OnlineSoftmax:
        """Starts the matmuls on a turn's weights. Returns the softmax, with them counted unless a matmul does that."""
        if self.ones is None and self.spec.counts_late:
            softmax = softmax.count(self.spec.layout.to_float32(weights))
        add_weighted(acc, weights, self.consumer.shared.v_or_do.at(n))
        if self.ones is not None:
            plgpu.wgmma(sums, weights, self.ones.transpose((1, 0)))
        return softmax

    def _first_products(self, products: Ref) -> Array:
        self._multiply_keys(jnp.int32(0), 0, products)
        self._pass_baton()
        return products[...]

    def _softmax(self, i: Array, member: int, products: Array, softmax: OnlineSoftmax, masked: bool) -> Absorbed:
        step = self.consumer.step(self.tiles[member], self.first_step + i, masked, member)
        scored = self.consumer.score(step, self.first_step + i, products, member)
        self.consumer.shared.k_or_q.release(self._count(i, member))
        return step.absorb(softmax, scored, count=not self.spec.counts_late)

    def _wait_for_next_keys(self, i: Array, member: int) -> None:
        n = self._count(i, member) + 1
        pl.when(n < self._count(self.info.steps, 0))(lambda: self.consumer.shared.k_or_q.wait(n))

    def _take_baton(self) -> None:
        if self.batons is not None:
            plgpu.barrier_wait(self.batons.at[self.consumer.index])

    def _pass_baton(self) -> None:
        if self.batons is not None:
            following = jnp.where(self.consumer.index + 1 < self.batons.shape[0], self.consumer.index + 1, 0)
            plgpu.barrier_arrive(self.batons.at[following])
