"""The forward and backward pass as a JAX primitive.

A primitive lets the back end be chosen when the platform is known, so that no other is ever traced,
and lets `vmap` become one more batch axis of a single launch.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax._src.dispatch import prim_requires_devices_during_lowering
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla
from jax.sharding import NamedSharding

from pallas_attn import dispatch, partitioning, reverse_only
from pallas_attn.problem import Gradients, Normaliser, Problem, Upstream, Wanted
from pallas_attn.tracing import usual_rules


@dataclasses.dataclass(frozen=True)
class Call:
    """The static half of a pass. Its arguments are `(problem,)` or `(problem, upstream, d_out)`."""

    arguments: Any  # Their tree structure.
    wanted: Wanted | None  # `None` in the forward pass.

    def results(self, leaves: Sequence[Any]) -> Any:
        """The shapes and dtypes of the results."""
        problem, wanted = self.arguments.unflatten(leaves)[0], self.wanted
        like = jax.ShapeDtypeStruct
        if wanted is None:
            statistic = like(problem.statistic_shape, problem.accumulator)
            return like(problem.out_shape, problem.query.dtype), Normaliser(statistic, statistic)

        def gradient(operand: Any, is_wanted: bool = True) -> Any:
            return like(wanted.shape_for(problem, operand), problem.accumulator) if is_wanted else None

        return Gradients(
            query=like(problem.query.shape, problem.query.dtype),
            key=like(problem.key.shape, problem.key.dtype),
            value=like(problem.value.shape, problem.value.dtype),
            biases=tuple(gradient(problem.operands.biases[i]) for i in wanted.biases),
            slopes=gradient(problem.operands.slopes, wanted.slopes),
            table=gradient(problem.table, wanted.table),
            scale=gradient(problem.operands.scale, wanted.scale),
        )

    def run(self, platform: str, *leaves: Array) -> list[Array]:
        arguments = self.arguments.unflatten(leaves)
        backend, target = dispatch.backend_for(arguments[0], platform)
        if self.wanted is None:
            return jax.tree.leaves(backend.forward(*arguments, target))
        return jax.tree.leaves(backend.backward(*arguments, self.wanted, target))


def forward(problem: Problem) -> tuple[Array, Normaliser]:
    return _on_mesh(None, problem)


def backward(problem: Problem, upstream: Upstream, d_out: Array, wanted: Wanted) -> Gradients:
    return _on_mesh(wanted, problem, upstream, d_out)


def varying_axes(x: Any) -> frozenset[str]:
    """The axes of an enclosing `shard_map` along which `x` differs."""
    return jax.typeof(x).manual_axis_type.varying


def _on_mesh(wanted: Wanted | None, *arguments: Any) -> Any:
    if partitioning.explicit_layout(arguments[0]):
        return _bind(explicit_p, wanted, *arguments)
    return _bind(share_p if jax.sharding.get_abstract_mesh().are_all_axes_manual else whole_p, wanted, *arguments)


def _bind(primitive: Primitive, wanted: Wanted | None, *arguments: Any) -> Any:
    leaves, tree = jax.tree.flatten(arguments)
    call = Call(tree, wanted)
    return jax.tree.unflatten(jax.tree.structure(call.results(leaves)), primitive.bind(*leaves, call=call))


def _result_types(*types: Any, call: Call) -> list[Any]:
    varying = frozenset().union(*(t.manual_axis_type.varying for t in types))
    like = types[0].update(weak_type=False, manual_axis_type=types[0].manual_axis_type.update(varying=varying))
    results = call.results(types)
    shardings = [like.sharding] * len(jax.tree.leaves(results))
    if found := partitioning.explicit_layout(call.arguments.unflatten(types)[0]):
        shardings = [NamedSharding(found[0], spec) for spec in jax.tree.leaves(found[1].specs(results))]
    each = zip(jax.tree.leaves(results), shardings, strict=True)
    return [like.update(shape=x.shape, dtype=x.dtype, sharding=sharding) for x, sharding in each]


def _batch(primitive: Primitive, leaves: Sequence[Array], axes: Sequence[int | None], *, call: Call) -> Any:
    size = next(x.shape[axis] for x, axis in zip(leaves, axes, strict=True) if axis is not None)
    leaves = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(leaves, axes, strict=True)]
    problem, *rest = call.arguments.unflatten(leaves)

    def full(x: Array) -> Array:
        return jnp.broadcast_to(x, (size, *x.shape[1:]))

    problem = dataclasses.replace(problem, query=full(problem.query), key=full(problem.key), value=full(problem.value))
    wanted = call.wanted and dataclasses.replace(call.wanted, mapped_axes=call.wanted.mapped_axes + 1)
    run = functools.partial(_bind, share_p) if primitive is share_p else _on_mesh  # The new axis may be sharded.
    results = jax.tree.leaves(run(wanted, problem, *jax.tree.map(full, rest)))
    return results, [0] * len(results)


@usual_rules()
def _lower_share(ctx: Any, *leaves: Any, call: Call) -> Any:
    (platform,) = ctx.platforms or ctx.module_context.platforms
    # A back end has no collectives, so it need not track which of its arrays vary across a `shard_map`.
    plain = [t.update(manual_axis_type=t.manual_axis_type.update(varying=frozenset())) for t in ctx.avals_in]
    return mlir.lower_fun(functools.partial(call.run, platform))(ctx.replace(avals_in=plain), *leaves)


def _explicit(*leaves: Array, call: Call) -> list[Array]:
    run = functools.partial(_on_mesh, call.wanted)
    return jax.tree.leaves(partitioning.on_explicit_axes(run, call.arguments.unflatten(leaves), call.results(leaves)))


def _lower_whole(ctx: Any, *leaves: Any, call: Call) -> Any:
    """`custom_partitioning` comes in this late because it has no rule for `vmap`. On one device it does nothing."""

    def partitioned(*leaves: Array) -> list[Array]:
        run = functools.partial(_bind, share_p, call.wanted)
        return partitioning.on_auto_axes(run, call.arguments.unflatten(leaves), call.results(leaves), repr(call))

    return mlir.lower_fun(partitioned)(ctx, *leaves)


def _primitive(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(_result_types)
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    batching.primitive_batchers[primitive] = functools.partial(_batch, primitive)
    ad.primitive_jvps[primitive] = reverse_only.refuse
    return primitive


share_p = _primitive("pallas_attn_share")  # On the arrays of one device.
for _platform in (None, "cpu", "cuda"):  # Named platforms get a branch each when several are exported at once.
    mlir.register_lowering(share_p, _lower_share, platform=_platform)

explicit_p = _primitive("pallas_attn_explicit")  # On arrays whose types say how they are split.
mlir.register_lowering(explicit_p, mlir.lower_fun(_explicit))

whole_p = _primitive("pallas_attn")  # On arrays that XLA may yet split.
mlir.register_lowering(whole_p, _lower_whole)
prim_requires_devices_during_lowering.add(whole_p)
