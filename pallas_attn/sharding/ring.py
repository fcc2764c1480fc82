"""One device's shard of a pass. A split sequence runs as ring attention on JAX's collectives."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.sharding import PartitionSpec as P

from pallas_attn.algorithm import remainder, softmax
from pallas_attn.algorithm.scores import Units
from pallas_attn.core.arrays import Index, fill_in, zeros_after
from pallas_attn.core.operands import Operands
from pallas_attn.core.passes import Arguments, Attended, Gradients, Results
from pallas_attn.core.problem import Problem
from pallas_attn.core.storage import Storage
from pallas_attn.core.tracing import usual_rules
from pallas_attn.sharding.mesh_axes import Axes, MeshAxes

type Run = Callable[[Arguments], Results[Array]]


def _index(axes: Axes) -> Index:
    return lax.axis_index(axes) if axes else 0


def _size(axes: Axes) -> int:
    return lax.axis_size(axes) if axes else 1


class KeyBlock(NamedTuple):
    """What goes round the ring."""

    key: Array
    value: Array
    key_storage: Storage
    value_storage: Storage
    operands: Operands[Array]  # Those along the keys alone.


@dataclasses.dataclass(frozen=True)
class Shard:
    """The arrays on one device, and the block of keys that it works on at each step."""

    problem: Problem
    axes: MeshAxes

    @property
    def steps(self) -> int:
        return _size(self.axes.keys) if self.axes.is_ring else 1

    def key_heads(self) -> Array | None:
        """Where devices share key heads: the one that each group of this device's query heads reads."""
        sharing = self.axes.heads[len(self.axes.key_heads) :]
        if not sharing or self.problem.key.shape[-2] == 1:
            return None
        heads = self.problem.heads
        group = heads * _size(sharing) // self.problem.key.shape[-2]
        return (_index(sharing) * heads + jnp.arange(0, heads, math.gcd(heads, group))) // group

    def travels(self, operand: Array) -> bool:
        return operand.shape[-1] == self.problem.keys

    def pass_on[T](self, tree: T) -> T:
        return lax.ppermute(tree, self.axes.keys, [(i, (i + 1) % self.steps) for i in range(self.steps)])

    def first_key(self, step: Index) -> Index:
        return (_index(self.axes.keys) - step) % _size(self.axes.keys) * self.problem.keys

    def own_keys(self) -> KeyBlock:
        problem, heads = self.problem, self.key_heads()

        def own(x: Array) -> Array:
            return x if heads is None or x.shape[-2] == 1 else x[..., heads, :]

        def with_own_scales(storage: Storage) -> Storage:
            return dataclasses.replace(storage, scales=jax.tree.map(own, storage.scales))

        return KeyBlock(
            key=own(problem.key),
            value=own(problem.value),
            key_storage=with_own_scales(problem.key_storage),
            value_storage=with_own_scales(problem.value_storage),
            operands=problem.operands.tiled.where(lambda x, _: self.travels(x)),
        )

    def block(self, step: Index = 0, keys: KeyBlock | None = None) -> Problem:
        """This device's queries against the keys that it holds at a step."""
        problem, keys = self.problem, keys or self.own_keys()
        first_query, first_key = _index(self.axes.queries) * problem.queries, self.first_key(step)

        def columns(x: Array) -> Array:
            return lax.dynamic_slice_in_dim(x, first_key, problem.keys, -1) if x.shape[-1] > problem.keys else x

        o = fill_in(keys.operands, problem.operands.map_tiled(columns))
        if self.axes.queries or self.axes.keys:
            offset = jnp.zeros((1,) * keys.key.ndim, jnp.int32) if o.offset is None else o.offset
            o = o.replace(
                offset=offset + first_query - first_key,
                query_lengths=jax.tree.map(lambda n: jnp.clip(n - first_query, 0, problem.queries), o.query_lengths),
                key_lengths=jax.tree.map(lambda n: jnp.clip(n - first_key, 0, problem.keys), o.key_lengths),
                sinks=None if self.axes.keys else o.sinks,  # They join once, when the parts are merged.
            )
        return dataclasses.replace(problem, **keys._replace(operands=o)._asdict())

    def around[C](self, body: Callable[[Index, Problem, C], C], carry: C) -> C:
        def step(i: Array, state: tuple[KeyBlock, C]) -> tuple[KeyBlock, C]:
            keys, carry = state
            # The transfer does not depend on the computation, so the two overlap.
            return self.pass_on(keys), body(i, self.block(i, keys), carry)

        keys, carry = lax.fori_loop(jnp.int32(0), jnp.int32(self.steps - 1), step, (self.own_keys(), carry))
        return body(self.steps - 1, self.block(self.steps - 1, keys), carry)


@usual_rules()
def run_shard(run: Run, axes: MeshAxes, results: Results[ShapeDtypeStruct], arguments: Arguments) -> Results[Array]:
    """`run` is the pass on one device, and `results` has the global shapes and dtypes of what it gives."""
    shard = Shard(arguments.problem, axes)

    def on_block(block: Problem) -> Results[Array]:
        return run(arguments._replace(problem=block))

    if isinstance(results, Attended):
        return _forward(cast("Callable[[Problem], Attended[Array]]", on_block), shard)
    return _backward(cast("Callable[[Problem], Gradients[Array]]", on_block), shard, results, arguments)


def _forward(run: Callable[[Problem], Attended[Array]], shard: Shard) -> Attended[Array]:
    problem, units, sinks = shard.problem, Units.of(shard.problem), shard.problem.operands.sinks
    if not shard.axes.keys:
        return run(shard.block())

    def exact(block: Problem) -> Attended[Array]:
        return remainder.join(run(block), problem.accumulator)

    if shard.axes.is_ring:

        def add_block(_: Index, block: Problem, so_far: Attended[Array]) -> Attended[Array]:
            return softmax.merge(jax.tree.map(lambda *parts: jnp.stack(parts), so_far, exact(block)), units)

        sink = jnp.full(problem.stats_shape, -jnp.inf if sinks is None else sinks, problem.accumulator)
        zeros = zeros_after(problem.query, problem.out_shape, problem.accumulator)
        merged = shard.around(add_block, Attended(zeros, softmax.of_one_score(sink, units)))
    else:  # Every device has the same queries, as when decoding from a split cache, so no key needs to move.
        merged = softmax.merge(lax.all_gather(exact(shard.block()), shard.axes.keys), units, sinks)
    return remainder.split(merged, problem)


def _backward(
    run: Callable[[Problem], Gradients[Array]], shard: Shard, results: Gradients[ShapeDtypeStruct], arguments: Arguments
) -> Gradients[Array]:
    problem, axes = shard.problem, shard.axes
    gradients = _ring_backward(run, shard, arguments) if axes.is_ring else run(shard.block())
    if (heads := shard.key_heads()) is not None:

        def scatter(part: Array, like: Array) -> Array:
            chosen = heads[:, None] == jnp.arange(like.shape[-2])
            return jnp.where(chosen[..., None], part.astype(problem.accumulator)[..., None, :], 0).sum(-3)

        gradients = gradients._replace(
            key=scatter(gradients.key, problem.key), value=scatter(gradients.value, problem.value)
        )

    def total(part: Array, like: ShapeDtypeStruct, spec: P) -> Array:
        summed = axes.summed_over(spec)
        return (lax.psum(part.astype(problem.accumulator), summed) if summed else part).astype(like.dtype)

    return jax.tree.map(total, gradients, results, axes.of_results(results))


def _ring_backward(run: Callable[[Problem], Gradients[Array]], shard: Shard, arguments: Arguments) -> Gradients[Array]:
    """The gradients of what travels follow one step behind it, and arrive home after a last transfer."""

    def pass_on(g: Gradients[Array]) -> Gradients[Array]:
        operands = g.operands.map_tiled(lambda x: shard.pass_on(x) if shard.travels(x) else x)
        return g._replace(key=shard.pass_on(g.key), value=shard.pass_on(g.value), operands=operands)

    def add_block(step: Index, block: Problem, sums: Gradients[Array]) -> Gradients[Array]:
        def add(total: Array, part: Array) -> Array:
            if total.shape == part.shape:
                return total + part
            return lax.dynamic_update_slice_in_dim(total, part, shard.first_key(step), -1)

        return jax.tree.map(add, pass_on(sums), run(block))

    def with_whole_rows(x: ShapeDtypeStruct) -> ShapeDtypeStruct:
        return x.update(shape=(*x.shape[:-1], x.shape[-1] * shard.steps)) if min(x.shape[-2:]) > 1 else x

    shapes = jax.eval_shape(run, shard.block())
    shapes = shapes._replace(operands=shapes.operands.map_tiled(with_whole_rows))
    zeros = jax.tree.map(lambda x: zeros_after(arguments.cotangents, x.shape, shard.problem.accumulator), shapes)
    return pass_on(shard.around(add_block, zeros))
