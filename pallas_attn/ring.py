"""One device's share of a sharded pass. A split sequence runs as ring attention on JAX's collectives."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_attn import softmax
from pallas_attn.layout import Axes, Layout
from pallas_attn.problem import Gradients, Index, Normaliser, Problem, Upstream, zeros_after
from pallas_attn.scores import Units
from pallas_attn.tracing import usual_rules

type Result = tuple[Array, Normaliser]


def _index(axes: Axes) -> Index:
    return lax.axis_index(axes) if axes else 0


def _size(axes: Axes) -> int:
    return lax.axis_size(axes) if axes else 1


def _widened(tree: Any, problem: Problem) -> Any:
    return jax.tree.map(lambda x: x.astype(problem.accumulator), tree)


@dataclasses.dataclass(frozen=True)
class Share:
    """The arrays on one device, and the block of keys that it works on at each step."""

    problem: Problem
    layout: Layout

    @property
    def steps(self) -> int:
        return _size(self.layout.keys) if self.layout.is_ring else 1

    def key_heads(self) -> Array | None:
        """Where devices share key heads: the one that each group of this device's query heads reads."""
        sharing = self.layout.heads[len(self.layout.key_heads) :]
        if not sharing:
            return None
        heads = self.problem.heads
        group = heads * _size(sharing) // self.problem.key.shape[-2]
        return (_index(sharing) * heads + jnp.arange(0, heads, math.gcd(heads, group))) // group

    def travels(self, operand: Array) -> bool:
        return operand.shape[-1] == self.problem.keys

    def stays_whole(self, operand: Array) -> bool:
        return operand.shape[-1] > self.problem.keys

    def pass_on(self, x: Array) -> Array:
        return lax.ppermute(x, self.layout.keys, [(i, (i + 1) % self.steps) for i in range(self.steps)])

    def first_key(self, step: Index) -> Index:
        return (_index(self.layout.keys) - step) % _size(self.layout.keys) * self.problem.keys

    def cargo(self) -> list[Array]:
        """What goes round the ring."""
        key, value, heads = self.problem.key, self.problem.value, self.key_heads()
        tensors = [key, value] if heads is None else [key[..., heads, :], value[..., heads, :]]
        return tensors + list(filter(self.travels, jax.tree.leaves(self.problem.operands)))

    def block(self, step: Index, cargo: list[Array]) -> Problem:
        problem, (key, value, *vectors) = self.problem, cargo
        first_query, first_key = _index(self.layout.queries) * problem.queries, self.first_key(step)

        def local(x: Array) -> Array:
            if self.stays_whole(x):
                return lax.dynamic_slice_in_dim(x, first_key, problem.keys, -1)
            return vectors.pop(0) if self.travels(x) else x

        block = dataclasses.replace(problem, key=key, value=value, operands=jax.tree.map(local, problem.operands))
        if not (self.layout.queries or self.layout.keys):
            return block
        o = block.operands
        return block.with_operands(
            offset=(jnp.zeros((1,) * key.ndim, jnp.int32) if o.offset is None else o.offset) + first_query - first_key,
            query_lengths=jax.tree.map(lambda n: jnp.clip(n - first_query, 0, problem.queries), o.query_lengths),
            key_lengths=jax.tree.map(lambda n: jnp.clip(n - first_key, 0, problem.keys), o.key_lengths),
            sinks=None if self.layout.keys else o.sinks,  # They join once, after the parts are merged.
        )

    def around[C](self, body: Callable[[Index, Problem, C], C], carry: C) -> C:
        def step(i: Array, state: tuple[list[Array], C]) -> tuple[list[Array], C]:
            # The transfer does not depend on the computation, so the two overlap.
            return list(map(self.pass_on, state[0])), body(i, self.block(i, state[0]), state[1])

        cargo, carry = lax.fori_loop(jnp.int32(0), jnp.int32(self.steps - 1), step, (self.cargo(), carry))
        return body(self.steps - 1, self.block(self.steps - 1, cargo), carry)


@usual_rules()
def forward(run: Callable[[Problem], Result], layout: Layout, problem: Problem) -> Result:
    share, units, sinks = Share(problem, layout), Units.of(problem), problem.operands.sinks
    if not layout.keys:
        return run(share.block(0, share.cargo()))
    sink = softmax.of_sink(
        jnp.full(problem.statistic_shape, -jnp.inf if sinks is None else sinks, problem.accumulator), units
    )
    result = zeros_after(problem.query, problem.out_shape, problem.accumulator), sink
    if layout.is_ring:
        result = share.around(lambda _, block, result: softmax.merge(result, run(block), units), result)
    else:  # Every device has the same queries, as when decoding from a split cache, so no key needs to move.
        outs, parts = lax.all_gather(run(share.block(0, share.cargo())), layout.keys)
        result = softmax.merge(result, softmax.merge_stacked(outs, parts, units), units)
    return result[0].astype(problem.query.dtype), result[1]


@usual_rules()
def backward(
    run: Callable[[Problem, Upstream, Array], Gradients],
    layout: Layout,
    results: Gradients,
    problem: Problem,
    *rest: Any,
) -> Gradients:
    """`results` has the global shapes and dtypes of the gradients."""
    share = Share(problem, layout)
    gradients = _ring_backward(run, share, *rest) if layout.is_ring else run(share.block(0, share.cargo()), *rest)
    if (heads := share.key_heads()) is not None:

        def scatter(part: Array, like: Array) -> Array:
            chosen = heads[:, None] == jnp.arange(like.shape[-2])
            return jnp.where(chosen[..., None], _widened(part, problem)[..., None, :], 0).sum(-3)

        gradients = gradients._replace(
            key=scatter(gradients.key, problem.key), value=scatter(gradients.value, problem.value)
        )

    def total(part: Array, like: Any, spec: Any) -> Array:
        axes = layout.summed_over(spec)
        return (lax.psum(_widened(part, problem), axes) if axes else part).astype(like.dtype)

    return jax.tree.map(total, gradients, results, layout.specs(results))


def _ring_backward(run: Callable[..., Gradients], share: Share, upstream: Upstream, d_out: Array) -> Gradients:
    """The gradients of what travels follow one step behind it, and arrive home after a last transfer."""
    problem = share.problem

    def with_travellers(f: Callable[[Array], Array], g: Gradients) -> Gradients:
        return g._replace(
            key=f(g.key), value=f(g.value), biases=tuple(f(x) if share.travels(x) else x for x in g.biases)
        )

    def accumulate(step: Index, block: Problem, sums: Gradients) -> Gradients:
        def add(total: Array, part: Array) -> Array:
            if total.shape == part.shape:
                return total + part
            return lax.dynamic_update_slice_in_dim(total, part, share.first_key(step), -1)

        return jax.tree.map(add, with_travellers(share.pass_on, sums), run(block, upstream, d_out))

    def zeros(like: Any, repeats: int = 1) -> Array:
        return zeros_after(d_out, (*like.shape[:-1], like.shape[-1] * repeats), problem.accumulator)

    shapes = jax.eval_shape(run, share.block(0, share.cargo()), upstream, d_out)
    biases = tuple(zeros(x, share.steps if x.shape[-2] > 1 else 1) for x in shapes.biases)
    return with_travellers(share.pass_on, share.around(accumulate, jax.tree.map(zeros, shapes)._replace(biases=biases)))
