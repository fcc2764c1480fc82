"""The arrays on one device, and the blocks of scores that it computes from them."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from pallas_attn.core.arrays import Index, Shape, fill_in
from pallas_attn.core.passes import Arguments, Results
from pallas_attn.core.problem import Problem
from pallas_attn.sharding.mesh_axes import Axes, MeshAxes


def index_on(axes: Axes) -> Index:
    return lax.axis_index(axes) if axes else 0


def size_of(axes: Axes) -> int:
    return lax.axis_size(axes) if axes else 1


def map_tokens[T: Arguments | Results[Array]](f: Callable[..., Array | None], tree: T, *others: T) -> T:
    """Calls `f(names, leaf, *other leaves)`, where `names` has "t" for the axis of queries and "s" for that of keys."""
    batch = ((),) * (jax.tree.leaves(tree)[0].ndim - 3)
    axes = MeshAxes(batch=batch, heads=(), key_heads=(), queries=("t",), keys=("s",))
    return jax.tree.map(
        f, axes.of_arguments(tree) if isinstance(tree, Arguments) else axes.of_results(tree), tree, *others
    )


def travels(names: P) -> bool:
    """Whether an array goes round the ring. A dense operand stays with its queries, in whole rows."""
    return "s" in names and "t" not in names


class Tokens(NamedTuple):
    """Consecutive ones."""

    start: Index  # On this device.
    size: int
    position: Index  # In the whole sequence.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Block:
    """Some of this device's queries against some of the keys that it holds."""

    held: Arguments
    received: Arguments | None
    axes: MeshAxes
    queries: Tokens
    keys: Tokens

    def _window(self, names: P, shape: Shape) -> tuple[list[Array], list[int]]:
        has_whole_rows = self.axes.is_ring and "t" in names
        tokens = {"t": self.queries, "s": self.keys._replace(start=self.keys.position) if has_whole_rows else self.keys}
        cuts = [tokens.get(name, Tokens(0, n, 0)) for name, n in zip(names, shape, strict=True)]
        return [jnp.asarray(cut.start, jnp.int32) for cut in cuts], [cut.size for cut in cuts]

    def take[T: Arguments | Results[Array]](self, tree: T) -> T:
        return map_tokens(lambda names, x: lax.dynamic_slice(x, *self._window(names, x.shape)), tree)

    def put[T: Results[Array]](self, tree: T, part: T) -> T:
        return map_tokens(
            lambda names, x, y: lax.dynamic_update_slice(x, y, self._window(names, x.shape)[0]), tree, part
        )

    def _inputs(self) -> Arguments:
        if self.received is None:
            return self.take(self.held)

        def either(names: P, own: Array, received: Array) -> Array:
            return jnp.where(self.queries.start == 0, own, received) if "t" in names else own

        first = dataclasses.replace(self, queries=self.queries._replace(start=0))
        return map_tokens(either, first.take(self.held), first.take(self.received))

    def arguments(self) -> Arguments:
        if not (self.axes.queries or self.axes.keys):
            return self.held
        (problem, cotangents), queries, keys = self._inputs(), self.queries, self.keys
        o = problem.operands
        offset = jnp.zeros((1,) * problem.query.ndim, jnp.int32) if o.offset is None else o.offset
        problem = problem.with_settings(keys_are_split=bool(self.axes.keys)).with_operands(
            offset=offset + queries.position - keys.position,
            query_lengths=jax.tree.map(lambda n: jnp.clip(n - queries.position, 0, queries.size), o.query_lengths),
            key_lengths=jax.tree.map(lambda n: jnp.clip(n - keys.position, 0, keys.size), o.key_lengths),
            sinks=None if self.axes.keys else o.sinks,  # They join once, when the parts are merged.
        )
        if cotangents and cotangents.attended.out is None:  # Its term of delta is already part of d_lse.
            cotangents = cotangents._replace(
                attended=cotangents.attended._replace(out=jnp.zeros_like(cotangents.d_out))
            )
        return Arguments(problem, cotangents)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Shard:
    arguments: Arguments
    axes: MeshAxes
    # In a ring that `balance` has swapped, what takes the place of the second half of each array along the queries.
    # Joining the two would cost a copy. Keys are joined already, since they travel.
    received: Arguments | None = None

    @property
    def problem(self) -> Problem:
        return self.arguments.problem

    def _tokens(self, axes: Axes, length: int, step: Index, half: Index) -> Tokens:
        devices = size_of(axes)
        device = (index_on(axes) - step) % devices
        if self.received is None:
            return Tokens(0, length, device * length)
        start = half * (length // 2)
        return Tokens(start, length // 2, jnp.where(half, devices - 1 - device, device) * length + start)

    def block(self, step: Index = 0, held: Arguments | None = None, quarter: Index = 0) -> Block:
        return Block(
            held=held or self.arguments,
            received=self.received,
            axes=self.axes,
            queries=self._tokens(self.axes.queries, self.problem.queries, 0, quarter // 2),
            keys=self._tokens(self.axes.keys, self.problem.keys, step, quarter % 2),
        )

    def each_block[C](self, step: Index, held: Arguments, body: Callable[[Block, C], C], carry: C) -> C:
        """A step is one block, or once swapped, those of its four quarters that are not wholly in the future."""
        if self.received is None:
            return body(self.block(step, held), carry)
        quarters, offset = self.block(step, held, jnp.arange(4, dtype=jnp.int32)), self.problem.operands.offset
        reach = quarters.queries.size + (self.problem.settings.right or 0) + (0 if offset is None else offset.max())
        is_seen = jnp.less(quarters.keys.position, quarters.queries.position + reach)
        (seen,), count = jnp.nonzero(is_seen, size=4), is_seen.sum(dtype=jnp.int32)
        carry = body(self.block(step, held, seen[0]), carry)  # Outside the loop, it runs while the carry is in transit.
        return lax.fori_loop(jnp.int32(1), count, lambda i, c: body(self.block(step, held, seen[i]), c), carry)

    def pass_on[T](self, tree: T) -> T:
        devices = size_of(self.axes.keys)
        return lax.ppermute(tree, self.axes.keys, [(i, (i + 1) % devices) for i in range(devices)])

    def around[C](self, body: Callable[[Index, Arguments, C], C], carry: C) -> C:
        """Calls `body` at each step of the ring with what this device then holds."""

        def step(i: Array, state: tuple[Arguments, C]) -> tuple[Arguments, C]:
            keys, carry = state
            # The transfer does not depend on the computation, so the two overlap.
            return self.pass_on(keys), body(i, fill_in(keys, self.arguments), carry)

        keys = map_tokens(lambda names, x: x if travels(names) else None, self.arguments)
        last = size_of(self.axes.keys) - 1
        keys, carry = lax.fori_loop(jnp.int32(0), jnp.int32(last), step, (keys, carry))
        return body(last, fill_in(keys, self.arguments), carry)
