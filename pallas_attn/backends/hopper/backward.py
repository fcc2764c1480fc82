"""The backward kernel. Gradients that cross blocks are added in float32 by TMA."""

import dataclasses
from typing import NamedTuple

import jax
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.backends.mosaic.head_tile import HeadTile, RowGradients, each_head_tile
from pallas_attn.backends.mosaic.outputs import BackwardOutputs, Output, Sums
from pallas_attn.backends.mosaic.refs import Ref, Window, span
from pallas_attn.backends.mosaic.step import Step
from pallas_attn.backends.tma import epilogue
from pallas_attn.backends.tma.consumer import Consumer
from pallas_attn.backends.tma.stages import Stages
from pallas_attn.core.arrays import Index


class Scratch(NamedTuple):
    epilogue: Ref | None  # For results in the tensors' dtype. Without it they leave through a resident's buffer.
    wide_epilogue: Ref | None  # For float32.
    exchange: Stages[Ref] | None  # dSᵀ of both warpgroups, for dQ.


def compute(consumer: Consumer, outputs: BackwardOutputs[Output], scratch: Scratch) -> None:
    if scratch.exchange is not None:
        scratch.exchange.open()

    def run_work_tile(work: Array, steps: Array) -> Array:
        def run(gradients: RowGradients[Ref]) -> Array:
            loop = _Mainloop(consumer=consumer, outputs=outputs, scratch=scratch, work=work, gradients=gradients)
            return loop.run(steps)

        accumulators = jax.tree.map(
            lambda output: plgpu.ACC((consumer.height, output.spec.shape[-1])),
            RowGradients.among(outputs, consumer.spec),
        )
        consumer.shared.resident.wait(work)
        return pl.run_scoped(run, accumulators)

    consumer.serve(run_work_tile)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Mainloop:
    consumer: Consumer
    outputs: BackwardOutputs[Output]
    scratch: Scratch
    work: Array
    gradients: RowGradients[Ref]

    def run(self, steps: Array) -> Array:
        consumer, spec = self.consumer, self.consumer.spec

        def run_head(n: Array, steps: Array) -> tuple[HeadTile, Array]:
            pl.when(n > 0)(lambda: consumer.shared.head_tiles.wait(self.work * spec.heads_per_tile + n))
            tile = consumer.take(self.work * spec.heads_per_tile + n)

            def step(i: Array, sums: Sums[Array], masked: bool) -> Sums[Array]:
                anchored = dataclasses.replace(self, consumer=consumer.anchored(steps + i))
                return anchored._step(tile, steps + i, sums, masked)

            tile.store_sums(spec.each_step(tile.info, 0, step, tile.start_sums(self.outputs.sums)), self.outputs.sums)
            return tile, steps + tile.info.steps

        tile, steps = each_head_tile(spec, consumer.row_offset, consumer.height, run_head, steps)
        borrows_resident = self.scratch.epilogue is None and any(map(self._is_narrow, jax.tree.leaves(self.outputs)))
        if not borrows_resident:
            consumer.shared.resident.release(self.work)
        tile.store_row_gradients(self.gradients, self.outputs, self._store)
        if borrows_resident:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            consumer.shared.resident.release(self.work)
        return steps

    def _step(self, tile: HeadTile, n: Array, sums: Sums[Array], masked: bool) -> Sums[Array]:
        """The names are those of keys as rows. For dQ on its own, K and V trade places with Q and dO."""
        consumer, shared, exchange, (dk, dv) = (
            self.consumer,
            self.consumer.shared,
            self.scratch.exchange,
            self.gradients,
        )
        query, d_out = shared.k_or_q.at(n).tensor, shared.v_or_do.at(n)
        shared.k_or_q.wait(n)
        shared.v_or_do.wait(n)
        if exchange is not None:
            # Early, because from JAX 0.12.2 a wait between making dS and storing it causes spills.
            exchange.acquire(n)
        step, (key, value) = consumer.step(tile, n, masked), consumer.residents(self.work)

        def differentiate(products: Ref, d_weights: Ref | None) -> tuple[Array | None, Sums[Array]]:
            """The exponentials run under the matmul for dP, and dS under the one for dV."""
            plgpu.wgmma(products, key, query.transpose((1, 0)))  # Sᵀ = K·Qᵀ
            if d_weights is not None:
                plgpu.wgmma(d_weights, value, d_out.transpose((1, 0)))  # dPᵀ = V·dOᵀ
            scored = consumer.score(step, n, plgpu.wgmma_accumulator_load(products, wait_n=int(d_weights is not None)))
            weights = step.weights(scored)
            if dv is not None:
                plgpu.wgmma(dv, step.drop(weights, scored).astype(d_out.dtype), d_out)  # dV += Pᵀ·dO
            if d_weights is None:
                return None, sums
            loaded = plgpu.wgmma_accumulator_load(d_weights, wait_n=int(dv is not None))
            if dv is None:
                shared.v_or_do.release(n)
            d_products, new_sums = step.differentiate(scored, weights, loaded, sums, self.outputs, self._store)
            return d_products.astype(query.dtype), new_sums

        accumulator = plgpu.ACC((consumer.height, query.shape[0]))
        d_products, sums = pl.run_scoped(differentiate, accumulator, None if dk is None else accumulator)
        if exchange is not None:
            self._dk_and_dq(step, n, d_products, exchange)
        elif dk is not None:
            plgpu.wgmma(dk, d_products, query)  # dK += dSᵀ·Q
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
        query, key = shared.k_or_q.at(n).tensor, shared.resident.at(self.work).k_or_q
        column: Index = 0
        if query.shape[0] == height:
            column = consumer.index * (key.shape[1] // 2)
            key = key.at[:, span(column, key.shape[1] // 2)]
        else:
            both, first_query = both.at[:, span(consumer.row_offset, height)], first_query + consumer.row_offset

        def multiply(dq: Ref) -> Array:
            plgpu.wgmma(dq, both.transpose((1, 0)), key)  # dQ += dS·K
            plgpu.wgmma(self.gradients.dk_or_dq, d_products, query)  # dK += dSᵀ·Q
            return plgpu.wgmma_accumulator_load(dq, wait_n=1)

        exchange.wait(n)
        dq = pl.run_scoped(multiply, plgpu.ACC((height, key.shape[1])))
        exchange.release(n)
        shared.v_or_do.release(n)
        assert self.outputs.dq is not None
        step.tile.store_dq(dq, self.outputs.dq, first_query, column, self._store)

    def _is_narrow(self, output: Output) -> bool:
        return output.spec.dtype == self.consumer.spec.problem.key.dtype

    def _store(self, tile: Array, output: Output, index: Window, column: Index) -> None:
        consumer = self.consumer
        if output.spec.accumulated and consumer.spec.problem.settings.reproducible:
            plgpu.wait_smem_to_gmem(0)  # Earlier sums into the same place finish first.
        if (buffer := self.scratch.epilogue if self._is_narrow(output) else self.scratch.wide_epilogue) is None:
            panels = [consumer.residents(self.work).k_or_q]
        else:
            panels = epilogue.panels_of(buffer, consumer.index)
        epilogue.send(panels, tile, output, index, column)
