"""The one `custom_vjp`, and the gradients that need no pass over the scores."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero

from pallas_attn import partitioning, passes, reverse_only, softmax
from pallas_attn.backends import reference
from pallas_attn.problem import (
    Normaliser,
    Operands,
    Problem,
    Upstream,
    Wanted,
    accumulator_for,
    is_empty,
    per_query,
    per_token,
    sum_to,
)
from pallas_attn.scores import Units
from pallas_attn.tracing import usual_rules

RESIDUAL_NAME = "pallas_attn"


@functools.partial(jax.jit, static_argnums=1)
def attend(problem: Problem, with_lse: bool) -> tuple[Array, Any]:
    """The output, and the log-sum-exp or `None`."""
    problem = partitioning.aligned(problem)
    if problem.settings.implementation == "reference" or is_empty(problem):
        return partitioning.left_to_xla(reference.attend, problem)
    return _attend(jax.tree.map(reverse_only.guard, problem), with_lse)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _attend(problem: Problem, with_lse: bool) -> tuple[Array, Any]:
    out, normaliser = passes.forward(problem)
    return out, _lse(problem, normaliser) if with_lse else None


def _lse(problem: Problem, normaliser: Normaliser) -> Array:
    return per_token(softmax.log_sum_exp(normaliser, Units.of(problem)))[..., 0].astype(jnp.float32)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Perturbed:
    biases: tuple[int, ...]
    names: frozenset[str]


@usual_rules()
def _forward(primals: Any, with_lse: bool) -> tuple[tuple[Array, Any], Any]:
    problem = jax.custom_derivatives.custom_vjp_primal_tree_values(primals)
    operands = primals.operands
    named = {"slopes": operands.slopes, "sinks": operands.sinks, "scale": operands.scale, "table": primals.table}
    perturbed = _Perturbed(
        tuple(i for i, bias in enumerate(operands.biases) if bias.perturbed),
        frozenset(name for name, x in named.items() if x is not None and x.perturbed),
    )
    out, normaliser = jax.tree.map(lambda x: checkpoint_name(x, RESIDUAL_NAME), passes.forward(problem))
    return (out, _lse(problem, normaliser) if with_lse else None), (problem, out, normaliser, perturbed)


@usual_rules()
def _backward(_: bool, saved: Any, cotangents: Any) -> tuple[Problem]:
    problem, out, normaliser, perturbed = saved
    operands, accumulator = problem.operands, problem.accumulator
    d_out, d_lse = (None if isinstance(x, SymbolicZero) else x for x in cotangents)
    d_out = jnp.zeros_like(out) if d_out is None else d_out
    sees = normaliser.log_total > -jnp.inf
    d_lse = 0 if d_lse is None else jnp.where(sees, per_query(d_lse), 0)
    delta = per_query((out.astype(accumulator) * d_out.astype(accumulator)).sum(-1)) - d_lse
    upstream = Upstream(jnp.where(sees, normaliser.top, 0), jnp.where(sees, normaliser.log_total, jnp.inf), delta)

    by_key = tuple(i for i in perturbed.biases if operands.biases[i].shape[-1] > 1)
    wanted = Wanted(by_key, *(name in perturbed.names for name in ("slopes", "table", "scale")))
    gradients = passes.backward(problem, upstream, d_out, wanted)

    d_sinks = jnp.zeros_like(delta)
    if operands.sinks is not None:
        units = Units.of(problem)
        sink = softmax.of_sink(operands.sinks, units)
        d_sinks = -jnp.exp2((sink.top - upstream.top) * units.rate + sink.log_total - upstream.log_total) * delta
    # A row's score gradients, the sink's included, add up to d_lse. That settles a bias shared by all keys.
    d_biases = dict.fromkeys(perturbed.biases, d_lse - d_sinks) | dict(zip(by_key, gradients.biases, strict=True))
    d_operands = Operands(
        scale=_like(operands.scale, gradients.scale),
        biases=tuple(_like(bias, d_biases.get(i)) for i, bias in enumerate(operands.biases)),
        slopes=_like(operands.slopes, gradients.slopes),
        sinks=_like(operands.sinks, d_sinks if "sinks" in perturbed.names else None),
    )
    tensors = map(_like, (problem.query, problem.key, problem.value, problem.table), (*gradients[:3], gradients.table))
    return (Problem(*tensors, d_operands, problem.settings),)  # type: ignore[call-arg]


def _like(primal: Any, gradient: Array | None) -> Any:
    """Sums a gradient over the axes and the devices that share its input, and only then rounds it."""
    if gradient is None:
        return None
    gradient = sum_to(gradient, primal.shape)
    if shared := passes.varying_axes(gradient) - passes.varying_axes(primal):
        gradient = lax.psum(gradient.astype(accumulator_for(gradient.dtype)), tuple(sorted(shared)))
    return gradient.astype(primal.dtype)


_attend.defvjp(_forward, _backward, symbolic_zeros=True)
