"""A kernel for the gradient of one dense operand. A block keeps a tile of it while the heads that share it go by."""

from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.backends.hopper.matmul import add_inner_products
from pallas_attn.backends.mosaic.aux_inputs import outer_index
from pallas_attn.backends.mosaic.outputs import BackwardOutputs, Output
from pallas_attn.backends.mosaic.refs import Ref
from pallas_attn.backends.tma import epilogue
from pallas_attn.backends.tma.consumer import Consumer


def compute(consumer: Consumer, outputs: BackwardOutputs[Output], buffer: Ref) -> None:
    spec, (output,) = consumer.spec, outputs.dense.leaves()

    def run_work_tile(work: Array, steps: Array) -> Array:
        first = consumer.pipeline.first_head_tile(work, steps)
        tile = consumer.take(first)

        def step(i: Array, so_far: Array, masked: bool) -> Array:
            return so_far + _term(consumer.anchored(steps + i), outputs, first + 1 + i, steps + i, masked)

        gradient = spec.each_step(tile.info, 0, step, spec.layout.zeros(tile.height, spec.grid.columns))
        index = outer_index(output.spec.outer, spec.problem.batch, tile.info.batch, tile.info.head), tile.rows
        epilogue.send(epilogue.panels_of(buffer, consumer.index), gradient, output, index, spec.only_column(tile.info))
        return steps + tile.info.steps

    consumer.serve(run_work_tile)


def _term(consumer: Consumer, outputs: BackwardOutputs[Output], head_tile: Array, n: Array, masked: bool) -> Array:
    """One head's share of the gradient."""
    shared, terms = consumer.shared, list[Array]()
    shared.head_tiles.wait(head_tile)
    tile = consumer.take(head_tile)
    for stages in (shared.resident, shared.k_or_q, shared.v_or_do):
        stages.wait(n)
    step, (query, d_out) = consumer.step(tile, n, masked), consumer.residents(n)

    def differentiate(products: Ref, d_weights: Ref) -> Array:
        add_inner_products(products, query, shared.k_or_q.at(n).tensor)  # S = Q·Kᵀ
        in_flight = add_inner_products(d_weights, d_out, shared.v_or_do.at(n))  # dP = dO·Vᵀ
        scored = consumer.score(step, n, plgpu.wgmma_accumulator_load(products, wait_n=in_flight))
        weights, loaded = step.weights(scored), d_weights[...]
        for stages in (shared.resident, shared.k_or_q, shared.v_or_do):
            stages.release(n)
        sums = tile.start_sums(outputs.sums)
        step.differentiate(scored, weights, loaded, sums, outputs, lambda tile, *_, **__: terms.append(tile))
        return terms.pop()

    accumulator = plgpu.ACC((tile.height, tile.spec.grid.columns))
    return pl.run_scoped(differentiate, accumulator, accumulator)
