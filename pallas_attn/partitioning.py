"""Splits a pass across the devices of a mesh: by `shard_map` on Explicit axes, by XLA's partitioner on Auto axes."""

import functools
import hashlib
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from pallas_attn import ring
from pallas_attn.layout import Layout
from pallas_attn.problem import Gradients, Problem

type Run = Callable[..., Any]


def _local(run: Run, layout: Layout, results: Any) -> Run:
    if isinstance(results, Gradients):
        return functools.partial(ring.backward, run, layout, results)
    return functools.partial(ring.forward, run, layout)


def explicit_layout(problem: Problem) -> tuple[Any, Layout] | None:
    shardings = [(x if isinstance(x, ShapedArray) else jax.typeof(x)).sharding for x in jax.tree.leaves(problem)]
    mesh = next((s.mesh for s in shardings if s.mesh.explicit_axes), None)
    return None if mesh is None else (mesh, Layout.of(problem, shardings[0].spec, shardings[1].spec, mesh.shape))


def aligned(problem: Problem) -> Problem:
    """Gives all of a problem's arrays the shardings that its passes use, so that they can be combined."""
    if not (found := explicit_layout(problem)):
        return problem
    return jax.reshard(problem, jax.tree.map(functools.partial(NamedSharding, found[0]), found[1].specs(problem)))


def left_to_xla(attend: Callable[[Problem], tuple[Array, Array]], problem: Problem) -> tuple[Array, Array]:
    """For plain JAX code that says nothing about the shardings of its intermediate results."""
    if not (found := explicit_layout(problem)):
        return attend(problem)
    mesh, out = found[0], found[1].by_query(problem.query)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(attend, axes=mesh.explicit_axes, out_sharding=(out, P(*out[:-1])))(problem)


def on_explicit_axes(run: Run, arguments: tuple[Any, ...], results: Any) -> Any:
    """`run(*arguments)` on each device's share. `results` has the shapes of what it returns."""
    found = explicit_layout(arguments[0])
    assert found
    mesh, layout = found
    in_specs = layout.specs(arguments)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(
            _local(run, layout, results),
            in_specs=in_specs,
            out_specs=layout.specs(results),
            axis_names=frozenset(mesh.explicit_axes),
            check_vma=False,
        )(*jax.reshard(arguments, in_specs))


def on_auto_axes(run: Run, arguments: tuple[Any, ...], results: Any, options: str) -> list[Array]:
    """The same where shardings are known only once XLA has propagated them. Returns the leaves of the results.

    JAX's persistent cache sees nothing of `run`, and would serve a causal program for a bidirectional call of the
    same shapes. So a digest of its static `options` and of this package goes along as an unused operand.
    """
    digest = np.frombuffer(hashlib.blake2b(options.encode(), digest_size=16, key=_source_digest()).digest(), np.uint32)
    leaves, tree = jax.tree.flatten(arguments)
    shapes = jax.tree.unflatten(tree, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves])

    def flat(function: Run) -> Run:
        return lambda *leaves: jax.tree.leaves(function(*jax.tree.unflatten(tree, leaves[:-1])))

    def partition(mesh: Any, given: Any, _: Any) -> Any:
        layout = Layout.of(shapes[0], given[0].sharding.spec, given[1].sharding.spec, mesh.shape)
        ins, outs = (
            [NamedSharding(mesh, spec) for spec in jax.tree.leaves(layout.specs(x))] for x in (shapes, results)
        )
        return mesh, flat(_local(run, layout, results)), outs, (*ins, NamedSharding(mesh, P()))

    partitioned = custom_partitioning(flat(run))
    partitioned.def_partition(partition, sharding_rule=_rule(shapes, results))
    return partitioned(*leaves, digest)


@functools.cache
def _source_digest() -> bytes:
    return hashlib.blake2b(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))).digest()


def _rule(arguments: tuple[Any, ...], results: Any) -> str:
    """Names the axes that correspond, in einsum's notation, for propagating shardings through a pass."""
    problem, unrelated = arguments[0], itertools.count()
    key_heads = ("h",) if problem.group == 1 else ("k",)
    names = Layout(tuple((f"b{i}",) for i in range(len(problem.batch))), ("h",), key_heads, ("t",), ("s",))

    def factors(spec: P) -> str:
        return " ".join(name or f"u{next(unrelated)}" for name in spec)

    ins, outs = (", ".join(map(factors, jax.tree.leaves(names.specs(side)))) for side in (arguments, results))
    return f"{ins}, digest -> {outs}"
