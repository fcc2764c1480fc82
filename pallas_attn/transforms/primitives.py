"""The forward and backward pass as a JAX primitive.

A primitive lets the back end be chosen when the platform is known, so that no other is ever traced,
and lets `vmap` become one more batch axis of a single launch.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla
from jax.sharding import NamedSharding
from jax.tree_util import PyTreeDef

from pallas_attn.backends import dispatch
from pallas_attn.core import compat
from pallas_attn.core.passes import Arguments, Attended, Cotangents, Gradients, Results, Wanted, forward_shapes
from pallas_attn.core.problem import Problem
from pallas_attn.core.tracing import usual_rules
from pallas_attn.sharding import partitioning
from pallas_attn.transforms import reverse_only


@dataclasses.dataclass(frozen=True)
class Call:
    """The static half of a pass."""

    tree: PyTreeDef  # Of its `Arguments`.
    wanted: Wanted

    def arguments(self, leaves: Sequence[Array | ShapedArray]) -> Arguments:
        return self.tree.unflatten(leaves)

    def results(self, leaves: Sequence[Array | ShapedArray]) -> Results[ShapeDtypeStruct]:
        """The shapes and dtypes of the results."""
        problem, cotangents = self.arguments(leaves)
        if cotangents is None:
            return forward_shapes(problem)
        return Gradients(
            query=ShapeDtypeStruct(problem.query.shape, problem.dq_dtype),
            key=ShapeDtypeStruct(problem.key.shape, problem.key.dtype),
            value=ShapeDtypeStruct(problem.value.shape, problem.value.dtype),
            operands=self.wanted.shapes(problem),
        )

    def run(self, platform: str, *leaves: Array) -> list[Array]:
        problem, cotangents = self.arguments(leaves)
        backend, target = dispatch.backend_for(problem, platform)
        if cotangents is None:
            return jax.tree.leaves(backend.forward(problem, target))
        return jax.tree.leaves(backend.backward(problem, cotangents, self.wanted, target))


def forward(problem: Problem) -> Attended[Array]:
    return cast("Attended[Array]", _on_mesh(Wanted(), Arguments(problem)))


def backward(problem: Problem, cotangents: Cotangents[Array], wanted: Wanted) -> Gradients[Array]:
    return cast("Gradients[Array]", _on_mesh(wanted, Arguments(problem, cotangents)))


def varying_axes(x: Array) -> frozenset[str]:
    """The axes of an enclosing `shard_map` along which `x` differs."""
    return jax.typeof(x).manual_axis_type.varying


def _on_mesh(wanted: Wanted, arguments: Arguments) -> Results[Array]:
    if partitioning.known_split(arguments.problem):
        return _bind(shard_map_p, wanted, arguments)
    if jax.sharding.get_abstract_mesh().are_all_axes_manual:
        return _bind(local_p, wanted, arguments)
    compat.lower_with_devices(auto_p)
    return _bind(auto_p, wanted, arguments)


def _bind(primitive: Primitive, wanted: Wanted, arguments: Arguments) -> Results[Array]:
    leaves, tree = jax.tree.flatten(arguments)
    call = Call(tree, wanted)
    return jax.tree.unflatten(jax.tree.structure(call.results(leaves)), primitive.bind(*leaves, call=call))


def _result_types(*types: ShapedArray, call: Call) -> list[ShapedArray]:
    varying = frozenset().union(*(t.manual_axis_type.varying for t in types))
    like = types[0].update(weak_type=False, manual_axis_type=types[0].manual_axis_type.update(varying=varying))
    results = call.results(types)
    shardings = [like.sharding] * len(jax.tree.leaves(results))
    if found := partitioning.on_explicit_mesh(call.arguments(types).problem):
        shardings = [NamedSharding(found.mesh, spec) for spec in jax.tree.leaves(found.axes.of_results(results))]
    each = zip(jax.tree.leaves(results), shardings, strict=True)
    return [like.update(shape=x.shape, dtype=x.dtype, sharding=sharding) for x, sharding in each]


def _batch(
    primitive: Primitive, leaves: Sequence[Array], axes: Sequence[int | None], *, call: Call
) -> tuple[list[Array], list[int]]:
    size = next(x.shape[axis] for x, axis in zip(leaves, axes, strict=True) if axis is not None)
    leaves = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(leaves, axes, strict=True)]
    problem, cotangents = call.arguments(leaves)

    def full(x: Array) -> Array:
        return jnp.broadcast_to(x, (size, *x.shape[1:]))

    problem = dataclasses.replace(problem, query=full(problem.query))
    if problem.settings.training:  # Otherwise keys that are not mapped stay shared.
        problem = problem.without_caches()
    wanted = dataclasses.replace(call.wanted, mapped_axes=call.wanted.mapped_axes + 1)
    run = functools.partial(_bind, local_p) if primitive is local_p else _on_mesh  # The new axis may be sharded.
    results = jax.tree.leaves(run(wanted, Arguments(problem, jax.tree.map(full, cotangents))))
    return results, [0] * len(results)


@usual_rules()
def _lower_local(ctx: mlir.LoweringRuleContext, *leaves: mlir.ir.Value, call: Call) -> Sequence[mlir.ir.Value]:
    (platform,) = ctx.platforms or ctx.module_context.platforms
    # A back end has no collectives, so it need not track which of its arrays vary across a `shard_map`.
    types = cast("Sequence[ShapedArray]", ctx.avals_in)
    plain = [t.update(manual_axis_type=t.manual_axis_type.update(varying=frozenset())) for t in types]
    call = Call(call.tree, dataclasses.replace(call.wanted, is_final=compat.is_on_one_device(ctx.module_context)))
    # Mosaic GPU and `Target` read the card off the default device, which need not be where the arrays are.
    cards = [device for device in compat.devices_lowered_for(ctx.module_context) if device.platform == "gpu"]
    with jax.default_device(cards[0]) if cards else contextlib.nullcontext():
        return mlir.lower_fun(functools.partial(call.run, platform))(ctx.replace(avals_in=plain), *leaves)


def _shard_map(*leaves: Array, call: Call) -> list[Array]:
    run = functools.partial(_on_mesh, call.wanted)
    return jax.tree.leaves(partitioning.by_shard_map(run, call.arguments(leaves), call.results(leaves)))


def _auto(*leaves: Array, call: Call) -> list[Array]:
    """`custom_partitioning` comes in this late because it has no rule for `vmap`. On one device it does nothing."""
    run = functools.partial(_bind, local_p, call.wanted)
    return partitioning.by_xla(run, call.arguments(leaves), call.results(leaves), repr(call))


def _primitive(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(_result_types)
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    batching.primitive_batchers[primitive] = functools.partial(_batch, primitive)
    ad.primitive_jvps[primitive] = reverse_only.refuse
    return primitive


local_p = _primitive("pallas_attn_local")  # On the arrays of one device.
for _platform in (None, "cpu", "cuda"):  # Named platforms get a branch each when several are exported at once.
    mlir.register_lowering(local_p, _lower_local, platform=_platform)

shard_map_p = _primitive("pallas_attn_shard_map")  # On arrays whose split is known while tracing.
mlir.register_lowering(shard_map_p, mlir.lower_fun(_shard_map))

auto_p = _primitive("pallas_attn")  # On arrays that XLA may yet split.
mlir.register_lowering(auto_p, mlir.lower_fun(_auto))
