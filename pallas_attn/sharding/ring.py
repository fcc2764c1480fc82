"""One device's shard of a pass. A split sequence runs as ring attention on JAX's collectives."""

import dataclasses
import math
from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.sharding import PartitionSpec as P

from pallas_attn.algorithm import remainder, softmax
from pallas_attn.algorithm.scores import Units, backward_stats
from pallas_attn.core.arrays import Index, zeros_after
from pallas_attn.core.passes import Arguments, Attended, Cotangents, Gradients, Results
from pallas_attn.core.problem import Problem
from pallas_attn.core.storage import Storage
from pallas_attn.core.tracing import usual_rules
from pallas_attn.sharding import balance
from pallas_attn.sharding.mesh_axes import MeshAxes
from pallas_attn.sharding.shard import Block, Shard, index_on, map_tokens, size_of, travels

type Run = Callable[[Arguments], Results[Array]]


@usual_rules()
def run_shard(run: Run, axes: MeshAxes, results: Results[ShapeDtypeStruct], arguments: Arguments) -> Results[Array]:
    """`run` is the pass on one device, and `results` has the global shapes and dtypes of what it gives."""
    problem = arguments.problem
    heads = _shared_key_heads(problem, axes)

    def on_shard(shard: Shard) -> Results[Array]:
        if isinstance(results, Attended):
            return _forward(cast("Callable[[Arguments], Attended[Array]]", run), shard)
        backward = cast("Callable[[Arguments], Gradients[Array]]", run)
        gradients = _ring_backward(backward, shard) if axes.is_ring else backward(shard.block().arguments())
        gradients = gradients if heads is None else _scatter_key_heads(gradients, problem, heads)
        return jax.tree.map(total, gradients, results, axes.of_results(results))

    def total(part: Array, like: ShapeDtypeStruct, spec: P) -> Array:
        summed = axes.summed_over(spec)
        return (lax.psum(part.astype(problem.accumulator), summed) if summed else part).astype(like.dtype)

    own = problem if heads is None else _select_key_heads(problem, heads)
    cotangents = arguments.cotangents
    if cotangents and axes.is_ring and problem.query.dtype.itemsize == 2:
        cotangents = _without_output(problem, cotangents)
    return balance.run_balanced(on_shard, Arguments(own, cotangents), axes)


def _without_output(problem: Problem, cotangents: Cotangents[Array]) -> Cotangents[Array]:
    """Folds the output's term of delta into d_lse, so that the output is not swapped, nor read at every step.

    That does not suit float32, whose delta must use dO as the back end rounds it.
    """
    attended = cotangents.attended._replace(out=None, remainder=None)  # type: ignore[arg-type]
    return cotangents._replace(attended=attended, d_lse=-backward_stats(problem, cotangents).delta)


def _shared_key_heads(problem: Problem, axes: MeshAxes) -> Array | None:
    """Where devices share several key heads: the one that each group of this device's query heads reads."""
    sharing, heads, key_heads = axes.heads[len(axes.key_heads) :], problem.heads, problem.key.shape[-2]
    if not sharing or key_heads == 1:
        return None
    group = heads * size_of(sharing) // key_heads
    return (index_on(sharing) * heads + jnp.arange(0, heads, math.gcd(heads, group))) // group


def _select_key_heads(problem: Problem, heads: Array) -> Problem:
    def own(x: Array) -> Array:
        return x if x.shape[-2] == 1 else x[..., heads, :]

    def with_own_scales(storage: Storage) -> Storage:
        return dataclasses.replace(storage, scales=jax.tree.map(own, storage.scales))

    return dataclasses.replace(
        problem,
        key=own(problem.key),
        value=own(problem.value),
        key_storage=with_own_scales(problem.key_storage),
        value_storage=with_own_scales(problem.value_storage),
    )


def _scatter_key_heads(gradients: Gradients[Array], problem: Problem, heads: Array) -> Gradients[Array]:
    chosen = heads[:, None, None] == jnp.arange(problem.key.shape[-2])[:, None]
    parts = (x.astype(problem.accumulator)[..., None, :] for x in (gradients.key, gradients.value))
    key, value = (jnp.where(chosen, part, 0).sum(-3) for part in parts)
    return gradients._replace(key=key, value=value)


def _forward(run: Callable[[Arguments], Attended[Array]], shard: Shard) -> Attended[Array]:
    problem, units, sinks = shard.problem, Units.of(shard.problem), shard.problem.operands.sinks
    if not shard.axes.keys:
        return run(shard.block().arguments())

    def exact(block: Block) -> Attended[Array]:
        return remainder.join(run(block.arguments()), problem.accumulator)

    def add_block(block: Block, so_far: Attended[Array]) -> Attended[Array]:
        both = jax.tree.map(lambda *parts: jnp.stack(parts), block.take(so_far), exact(block))
        return block.put(so_far, softmax.merge(both, units))

    if shard.axes.is_ring:
        sink = jnp.full(problem.stats_shape, -jnp.inf if sinks is None else sinks, problem.accumulator)
        zeros = zeros_after(problem.query, problem.out_shape, problem.accumulator)
        start = Attended(zeros, softmax.of_one_score(sink, units))
        merged = shard.around(lambda step, held, so_far: shard.each_block(step, held, add_block, so_far), start)
    else:  # Every device has the same queries, as when decoding from a split cache, so no key needs to move.
        merged = softmax.merge(lax.all_gather(exact(shard.block()), shard.axes.keys), units, sinks)
    return remainder.split(merged, problem)


def _ring_backward(run: Callable[[Arguments], Gradients[Array]], shard: Shard) -> Gradients[Array]:
    """The gradients of what travels follow one step behind it, and arrive home after a last transfer."""

    def add_block(block: Block, sums: Gradients[Array]) -> Gradients[Array]:
        return block.put(sums, jax.tree.map(jnp.add, block.take(sums), run(block.arguments())))

    def pass_on(sums: Gradients[Array]) -> Gradients[Array]:
        return map_tokens(lambda names, x: shard.pass_on(x) if travels(names) else x, sums)

    def add_step(step: Index, held: Arguments, sums: Gradients[Array]) -> Gradients[Array]:
        return shard.each_block(step, held, add_block, pass_on(sums))

    def zeros(names: P, part: ShapeDtypeStruct) -> Array:
        problem = shard.problem
        lengths = {"t": problem.queries, "s": problem.keys * (1 if travels(names) else size_of(shard.axes.keys))}
        shape = [lengths.get(name, n) for name, n in zip(names, part.shape, strict=True)]
        return zeros_after(shard.arguments.cotangents, shape, problem.accumulator)

    return pass_on(shard.around(add_step, map_tokens(zeros, jax.eval_shape(run, shard.block().arguments()))))
