"""Evens out the work of a causal ring, in which the last device would do nearly twice the mean.

Of n devices, i and n - 1 - i swap the second halves of their tokens. A step then pairs two runs of queries with two
runs of keys. Between devices i and j, first half sees first half if j < i, and second sees second if not; and of the
two mixed pairs, exactly one looks back. So every device computes half a block at every step.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from pallas_attn.core.passes import Arguments, Results
from pallas_attn.core.problem import Problem
from pallas_attn.sharding.mesh_axes import MeshAxes
from pallas_attn.sharding.shard import Shard, map_tokens, size_of, travels


def run_balanced(run: Callable[[Shard], Results[Array]], arguments: Arguments, axes: MeshAxes) -> Results[Array]:
    """Swaps only where queries see half way round the ring. Shorter windows and documents are better left in order."""

    def in_order() -> Results[Array]:
        return run(Shard(arguments=arguments, axes=axes))

    def swapped() -> Results[Array]:
        received = _receive(arguments, axes)
        own = map_tokens(lambda names, x, y: _join(names, x, y) if travels(names) else x, arguments, received)
        results = run(Shard(arguments=own, axes=axes, received=received))
        return map_tokens(_join, results, _receive(results, axes))

    problem = arguments.problem
    if not (axes.is_ring and _looks_far_back(problem, axes)):
        return in_order()
    query_ids, key_ids = problem.operands.query_segments, problem.operands.key_segments
    if query_ids is None or key_ids is None:
        return swapped()
    return lax.cond(_has_long_document(query_ids, key_ids, axes), swapped, in_order)


def _looks_far_back(problem: Problem, axes: MeshAxes) -> bool:
    left, right, half_way = problem.settings.left, problem.settings.right, size_of(axes.keys) * problem.keys // 2
    # A half of one token would look like an axis that is broadcast.
    has_halves = all(n % 2 == 0 and n > 2 for n in (problem.queries, problem.keys))
    return has_halves and right is not None and right < half_way and (left is None or left >= half_way)


def _has_long_document(query_ids: Array, key_ids: Array, axes: MeshAxes) -> Array:
    """All devices must agree, since each branch has collectives."""
    devices, mesh = size_of(axes.keys), jax.sharding.get_abstract_mesh()
    far_ids = lax.ppermute(key_ids[..., :1], axes.keys, [(i, (i + devices // 2) % devices) for i in range(devices)])
    everywhere = axes.all_axes.union(name for name in mesh.manual_axes if mesh.shape[name] > 1)
    return lax.pmax((query_ids[..., :1, :] == far_ids).any().astype(jnp.int32), tuple(sorted(everywhere))) > 0


def _token_axis(names: P) -> int:
    return tuple(names).index("t" if "t" in names else "s")


def _receive[T: Arguments | Results[Array]](tree: T, axes: MeshAxes) -> T:
    """The opposite device's second half of each array along the tokens."""
    opposites = list(enumerate(reversed(range(size_of(axes.keys)))))

    def receive(names: P, x: Array) -> Array:
        return lax.ppermute(jnp.split(x, 2, _token_axis(names))[1], axes.keys, opposites) if any(names) else x

    return map_tokens(receive, tree)


def _join(names: P, own: Array, received: Array) -> Array:
    if not any(names):
        return own
    return jnp.concatenate([jnp.split(own, 2, _token_axis(names))[0], received], _token_axis(names))
