"""The backward kernel. Gradients that cross blocks are added in float32 by TMA."""

import dataclasses
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.backends.hopper.matmul import add_inner_products, add_weighted
from pallas_attn.backends.mosaic import bundles, compat
from pallas_attn.backends.mosaic.head_tile import HeadTile, RowGradients, each_bundle
from pallas_attn.backends.mosaic.outputs import BackwardOutputs, Output, OutputSpec, Sums
from pallas_attn.backends.mosaic.refs import Ref, Window, span
from pallas_attn.backends.mosaic.spec import Pass, Spec
from pallas_attn.backends.mosaic.step import Step
from pallas_attn.backends.tma import epilogue
from pallas_attn.backends.tma.consumer import Consumer
from pallas_attn.backends.tma.pipeline import Pipeline
from pallas_attn.backends.tma.stages import Stages
from pallas_attn.backends.tma.unpadded import for_matmuls
from pallas_attn.core.arrays import Index


class Scratch(NamedTuple):
    epilogue: Ref | None  # For results in the tensors' dtype. Without it they leave through a resident's buffer.
    wide_epilogue: Ref | None  # For float32.
    exchange: Stages[Ref] | None  # dSᵀ of both warpgroups, for dQ.
    bundle_sum: Ref | None  # A tile of a bias's gradient, while the members of a bundle add to it.


def summed_by_bundle(spec: Spec, outputs: BackwardOutputs[OutputSpec]) -> OutputSpec | None:
    """The gradient that goes through `Scratch.bundle_sum`."""
    shared = (
        x
        for x in outputs.dense.leaves()
        if spec.members > 1 and bundles.share(x.outer, spec.problem.batch, spec.members)
    )
    return next(shared, None)


def _early_columns(pipeline: Pipeline) -> int:
    """How much of P goes into dV before dS is made. It then takes registers in both precisions, beside dP."""
    spec, columns = pipeline.spec, pipeline.spec.grid.columns
    if Pass.DK not in spec.computes:
        return columns
    tiles = columns + spec.members * spec.computes.accumulator_width(spec.problem) // 2
    # What else the loop holds: addresses, barriers' phases, and a row's length.
    reserve = 48 if pipeline.cleans else 32
    spare = pipeline.registers.consumer - tiles - reserve - 8 * (compat.HOISTS_MORE and columns > 64)
    # wgmma contracts over whole swizzled rows of 64 elements, so only multiples of 128 can be halved.
    shares = (0, columns) if columns % 128 else (0, columns // 2, columns)
    return max(n for n in shares if n // 4 <= max(spare, 0))


def compute(consumer: Consumer, outputs: BackwardOutputs[Output], scratch: Scratch) -> None:
    spec, shared = consumer.spec, consumer.shared
    if scratch.exchange is not None:
        scratch.exchange.open()

    def run_work_tile(work: Array, gradients: list[RowGradients[Ref]], steps: Array) -> Array:
        def members_of(tiles: list[HeadTile]) -> list[_Member]:
            return [
                _Member(
                    consumer=consumer, outputs=outputs, scratch=scratch, work=work, tiles=tiles, index=i, gradients=x
                )
                for i, x in enumerate(gradients)
            ]

        def run_head(n: Array, steps: Array) -> tuple[list[HeadTile], Array]:
            head = work * spec.heads_per_tile + n
            pl.when(n > 0)(lambda: shared.head_tiles.wait(consumer.turn(head, 0)))
            tiles = consumer.take_bundle(head)

            def step(i: Array, sums: list[Sums[Array]], masked: bool) -> list[Sums[Array]]:
                each = zip(members_of(tiles), sums, strict=True)
                return [member.anchored(steps + i).step(steps + i, its_sums, masked) for member, its_sums in each]

            sums = spec.each_step(tiles[0].info, 0, step, [tile.start_sums(outputs.sums) for tile in tiles])
            for tile, its_sums in zip(tiles, sums, strict=True):
                tile.store_sums(its_sums, outputs.sums)
            return tiles, steps + tiles[0].info.steps

        tiles, steps = each_bundle(spec, consumer.row_offset, consumer.height, run_head, steps)
        for member in members_of(tiles):
            member.finish()
        return steps

    def with_accumulators(work: Array, steps: Array) -> Array:
        for member in range(spec.members):
            shared.resident.wait(consumer.turn(work, member))
        like = [RowGradients.among(outputs, spec)] * spec.members
        accumulators = jax.tree.map(lambda output: plgpu.ACC((consumer.height, output.spec.width)), like)
        return pl.run_scoped(lambda gradients: run_work_tile(work, gradients, steps), accumulators)

    consumer.serve(with_accumulators)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Member:
    """One batch index of a work tile."""

    consumer: Consumer
    outputs: BackwardOutputs[Output]
    scratch: Scratch
    work: Array
    tiles: list[HeadTile]  # Those of the whole bundle.
    index: int
    gradients: RowGradients[Ref]

    @property
    def resident(self) -> Array:
        return self.consumer.turn(self.work, self.index)

    def anchored(self, step: Array) -> "_Member":
        return dataclasses.replace(self, consumer=self.consumer.anchored(self.consumer.turn(step, self.index)))

    def finish(self) -> None:
        borrows_resident = self.scratch.epilogue is None and any(map(self._is_narrow, jax.tree.leaves(self.outputs)))
        if not borrows_resident:
            self.consumer.shared.resident.release(self.resident)
        self.tiles[self.index].store_row_gradients(self.gradients, self.outputs, self._store)
        if borrows_resident:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            self.consumer.shared.resident.release(self.resident)

    def step(self, count: Array, sums: Sums[Array], masked: bool) -> Sums[Array]:
        """The names are those of keys as rows. For dQ on its own, K and V trade places with Q and dO."""
        consumer, shared, exchange = self.consumer, self.consumer.shared, self.scratch.exchange
        n, (dk, dv) = consumer.turn(count, self.index), self.gradients
        query, d_out = shared.k_or_q.at(n).tensor, shared.v_or_do.at(n)
        shared.k_or_q.wait(n)
        shared.v_or_do.wait(n)
        if exchange is not None:
            # Early, because from JAX 0.12.2 a wait between making dS and storing it causes spills.
            exchange.acquire(n)
        step = consumer.step(self.tiles[self.index], count, masked, self.index)
        key, value = consumer.residents(self.resident)
        early, dtype = _early_columns(consumer.pipeline), consumer.spec.dtype

        def differentiate(products: Ref, d_weights: Ref | None) -> tuple[Array | None, Sums[Array]]:
            """The exponentials run under the matmul for dP, and dS under the one for dV."""
            add_inner_products(products, key, query)  # Sᵀ = K·Qᵀ
            in_flight = 0 if d_weights is None else add_inner_products(d_weights, value, d_out)  # dPᵀ = V·dOᵀ
            loaded = plgpu.wgmma_accumulator_load(products, wait_n=in_flight)
            scored = consumer.score(step, count, loaded, self.index)
            weights, in_flight = step.weights(scored), 0
            dropped = weights if dv is None else step.drop(weights, scored)
            if dv is not None and early:
                in_flight = add_weighted(dv, dropped[:, :early].astype(dtype), d_out.at[:early])  # dV += Pᵀ·dO
            if d_weights is None:
                return None, sums
            # A bundle's sum needs the registers that P has until dV is done.
            loaded = plgpu.wgmma_accumulator_load(d_weights, wait_n=0 if self.index else in_flight)
            if dv is None:
                shared.v_or_do.release(n)
            d_products, new_sums = step.differentiate(scored, weights, loaded, sums, self.outputs, self._store)
            if dv is not None and early < query.shape[0]:
                add_weighted(dv, dropped[:, early:].astype(dtype), d_out.at[early:])
            return d_products.astype(dtype), new_sums

        accumulator = plgpu.ACC((consumer.height, query.shape[0]))
        d_products, sums = pl.run_scoped(differentiate, accumulator, None if dk is None else accumulator)
        if exchange is not None:
            self._dk_and_dq(step, n, d_products, exchange)
        elif dk is not None:
            add_weighted(dk, d_products, query)  # dK += dSᵀ·Q
        plgpu.wgmma_wait(0)
        shared.k_or_q.release(n)
        if dv is not None and exchange is None:
            shared.v_or_do.release(n)
        return sums

    def _dk_and_dq(self, step: Step, n: Array, d_products: Array, exchange: Stages[Ref]) -> None:
        """This warpgroup's half of dQ, from the dSᵀ of both. It is stored under the matmul for dK."""
        consumer, shared, height, first_query = self.consumer, self.consumer.shared, self.consumer.height, step.column
        both = exchange.at(n)
        if exchange.depth == 1:  # A constant address's descriptors would be hoisted into registers and spill.
            both = exchange.buffers.at[lax.optimization_barrier((exchange.stage(n), n))[0]]
        both[span(consumer.row_offset, height)] = d_products
        plgpu.commit_smem()
        plgpu.barrier_arrive(exchange.full.at[exchange.stage(n)])
        query = shared.k_or_q.at(n).tensor
        (key,) = for_matmuls(shared.resident.at(consumer.varying(self.resident, n)).k_or_q)
        column: Index = 0
        if query.shape[0] == height:
            column = consumer.index * (key.shape[1] // 2)
            key = key.at[:, span(column, key.shape[1] // 2)]
        else:
            both, first_query = both.at[:, span(consumer.row_offset, height)], first_query + consumer.row_offset

        def multiply(dq: Ref) -> Array:
            plgpu.wgmma(dq, both.transpose((1, 0)), key)  # dQ += dS·K
            add_weighted(self.gradients.dk_or_dq, d_products, query)  # dK += dSᵀ·Q
            return plgpu.wgmma_accumulator_load(dq, wait_n=1)

        exchange.wait(n)
        dq = pl.run_scoped(multiply, plgpu.ACC((height, key.shape[1])))
        exchange.release(n)
        shared.v_or_do.release(n)
        assert self.outputs.dq is not None
        step.tile.store_dq(dq, self.outputs.dq, first_query, column, self._store)

    def _is_narrow(self, output: Output) -> bool:
        return output.spec.dtype == self.consumer.spec.dtype

    def _store(self, tile: Array, output: Output, index: Window, column: Index) -> None:
        consumer, spec, is_new = self.consumer, self.consumer.spec, self.consumer.is_new(self.tiles, self.index)
        if output.spec.accumulated and spec.problem.settings.reproducible:
            plgpu.wait_smem_to_gmem(0)  # Earlier sums into the same place finish first.
        summed = summed_by_bundle(spec, cast("BackwardOutputs[OutputSpec]", spec.outputs))
        if self.scratch.bundle_sum is not None and output.spec is summed:
            so_far = self.scratch.bundle_sum.at[span(consumer.row_offset, consumer.height)]
            tile = tile if is_new is True else tile * jnp.where(is_new, jnp.float32(1), jnp.float32(0))
            if self.index:
                tile = tile + spec.layout.load_tile(so_far)
            if self.index < spec.members - 1:
                so_far[...] = tile
                return
            is_new = True  # The last member sends the sum, even if it added nothing.
        if (buffer := self.scratch.epilogue if self._is_narrow(output) else self.scratch.wide_epilogue) is None:
            panels = [consumer.residents(self.resident).k_or_q]
        else:
            panels = epilogue.panels_of(buffer, consumer.index)
        pl.when(is_new)(lambda: epilogue.send(panels, tile, output, index, column))
