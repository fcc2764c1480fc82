"""Splits a pass across the devices of a mesh: by `shard_map` on Explicit axes, by XLA's partitioner on Auto axes."""

import functools
import hashlib
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.core import ShapedArray
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from pallas_attn.core.passes import Arguments, Results
from pallas_attn.core.problem import Problem
from pallas_attn.sharding import ring
from pallas_attn.sharding.mesh_axes import MeshAxes
from pallas_attn.sharding.ring import Run

type FlatRun = Callable[..., list[Array]]


class Split(NamedTuple):
    mesh: AbstractMesh
    axes: MeshAxes


def on_explicit_mesh(problem: Problem) -> Split | None:
    """How a problem is split, if the types of its arrays say so."""

    def sharding_of(x: Array | ShapedArray) -> NamedSharding:
        return (x if isinstance(x, ShapedArray) else jax.typeof(x)).sharding

    meshes = (sharding_of(x).mesh.abstract_mesh for x in jax.tree.leaves(problem))
    if (mesh := next((mesh for mesh in meshes if mesh.explicit_axes), None)) is None:
        return None
    return Split(mesh, MeshAxes.of(problem, sharding_of(problem.query).spec, sharding_of(problem.key).spec, mesh.shape))


def known_split(problem: Problem) -> Split | None:
    """How a problem is split, unless that is left until XLA has propagated shardings.

    It cannot be left in a `shard_map` that keeps some axes Auto, where `custom_partitioning` fails. Those split the
    batch, or else the heads. The last of several is usually the model's axis, so it tries the heads first.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if (found := on_explicit_mesh(problem)) or not (mesh.manual_axes and mesh.auto_axes):
        return found
    batch_axes = range(len(problem.batch))
    sizes, heads = [*problem.batch, problem.heads], len(batch_axes)
    split: list[tuple[str, ...]] = [()] * len(sizes)
    names = [name for name in mesh.auto_axes if mesh.shape[name] > 1]
    for name in names:
        order = (heads, *batch_axes) if name == names[-1] != names[0] else (*batch_axes, heads)
        if (axis := next((axis for axis in order if sizes[axis] % mesh.shape[name] == 0), None)) is not None:
            sizes[axis] //= mesh.shape[name]
            split[axis] += (name,)
    return Split(mesh, MeshAxes.of(problem, P(*split[:heads], None, split[heads]), P(), mesh.shape))


def aligned(problem: Problem) -> Problem:
    """Gives all of a problem's arrays the shardings that its passes use, so that they can be combined."""
    if not (found := on_explicit_mesh(problem)):
        return problem
    specs = found.axes.of_arguments(Arguments(problem)).problem
    return jax.reshard(problem, jax.tree.map(functools.partial(NamedSharding, found.mesh), specs))


def left_to_xla(attend: Callable[[Problem], tuple[Array, Array]], problem: Problem) -> tuple[Array, Array]:
    """For plain JAX code that says nothing about the shardings of its intermediate results."""
    if not (found := on_explicit_mesh(problem)):
        return attend(problem)
    mesh, out = found.mesh, found.axes.by_query(problem.query)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(attend, axes=mesh.explicit_axes, out_sharding=(out, P(*out[:-1])))(problem)


def by_shard_map(run: Run, arguments: Arguments, results: Results[ShapeDtypeStruct]) -> Results[Array]:
    """`run(arguments)` on each device's share. `results` has the shapes of what it returns."""
    found = known_split(arguments.problem)
    assert found
    mesh, axes = found
    in_specs, is_explicit = axes.of_arguments(arguments), bool(on_explicit_mesh(arguments.problem))
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(
            functools.partial(ring.run_shard, run, axes, results),
            in_specs=(in_specs,),
            out_specs=axes.of_results(results),
            axis_names=frozenset(mesh.explicit_axes if is_explicit else mesh.auto_axes),
            check_vma=False,
        )(jax.reshard(arguments, in_specs) if is_explicit else arguments)


def by_xla(run: Run, arguments: Arguments, results: Results[ShapeDtypeStruct], options: str) -> list[Array]:
    """The same where shardings are known only once XLA has propagated them. Returns the leaves of the results.

    JAX's persistent cache sees nothing of `run`, and would serve a causal program for a bidirectional call of the
    same shapes. So a digest of its static `options` and of this package goes along as an unused operand.
    """
    digest = np.frombuffer(hashlib.blake2b(options.encode(), digest_size=16, key=_source_digest()).digest(), np.uint32)
    leaves, tree = jax.tree.flatten(arguments)
    shapes = jax.tree.unflatten(tree, [ShapeDtypeStruct(x.shape, x.dtype) for x in leaves])

    def flat(function: Run) -> FlatRun:
        return lambda *leaves: jax.tree.leaves(function(jax.tree.unflatten(tree, leaves[:-1])))

    def partition(
        mesh: Mesh, given: Sequence[ShapeDtypeStruct], _: object
    ) -> tuple[Mesh, FlatRun, list[NamedSharding], tuple[NamedSharding, ...]]:
        problem = jax.tree.unflatten(tree, given[:-1]).problem
        axes = MeshAxes.of(problem, problem.query.sharding.spec, problem.key.sharding.spec, mesh.shape)
        specs = axes.of_arguments(shapes), axes.of_results(results)
        ins, outs = ([NamedSharding(mesh, spec) for spec in jax.tree.leaves(side)] for side in specs)
        return mesh, flat(functools.partial(ring.run_shard, run, axes, results)), outs, (*ins, NamedSharding(mesh, P()))

    partitioned = custom_partitioning(flat(run))
    partitioned.def_partition(partition, sharding_rule=_rule(shapes, results))
    return partitioned(*leaves, digest)


@functools.cache
def _source_digest() -> bytes:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.blake2b(b"".join(path.read_bytes() for path in sources)).digest()


def _rule(arguments: Arguments, results: Results[ShapeDtypeStruct]) -> str:
    """Names the axes that correspond, in einsum's notation, for propagating shardings through a pass."""
    problem, unrelated = arguments.problem, itertools.count()
    key_heads = ("h",) if problem.group == 1 else ("k",)
    batch = tuple((f"b{i}",) for i in range(len(problem.batch)))
    names = MeshAxes(batch=batch, heads=("h",), key_heads=key_heads, queries=("t",), keys=("s",))

    def factors(spec: P) -> str:
        return " ".join(name or f"u{next(unrelated)}" for name in spec)

    specs = names.of_arguments(arguments), names.of_results(results)
    ins, outs = (", ".join(map(factors, jax.tree.leaves(side))) for side in specs)
    return f"{ins}, digest -> {outs}"
