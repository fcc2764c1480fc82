"""The one `custom_vjp`, and the gradients that need no pass over the scores."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero

from pallas_attn.algorithm import scores, softmax
from pallas_attn.algorithm.scores import Units
from pallas_attn.backends import reference
from pallas_attn.core.arrays import accumulator_for, fill_in, map_present, per_query, sum_to
from pallas_attn.core.operands import Operands
from pallas_attn.core.passes import Attended, Cotangents, Wanted
from pallas_attn.core.problem import Problem
from pallas_attn.core.storage import Storage
from pallas_attn.core.tracing import usual_rules
from pallas_attn.sharding import partitioning
from pallas_attn.transforms import primitives, reverse_only

RESIDUAL_NAME = "pallas_attn"

type Outputs = tuple[Array, Array | None]  # The output, and the log-sum-exp if it is asked for.


@functools.partial(jax.jit, static_argnums=1)
def attend(problem: Problem, with_lse: bool) -> Outputs:
    problem = partitioning.aligned(problem)
    if problem.settings.implementation == "reference" or problem.is_empty:
        return partitioning.left_to_xla(lambda problem: reference.attend(problem.without_caches()), problem)
    return _attend(jax.tree.map(reverse_only.guard, problem), with_lse)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _attend(problem: Problem, with_lse: bool) -> Outputs:
    return _outputs(problem, primitives.forward(problem), with_lse)


def _outputs(problem: Problem, attended: Attended[Array], with_lse: bool) -> Outputs:
    return attended.out, softmax.log_sum_exp(attended.stats, Units.of(problem)) if with_lse else None


class _Residuals(NamedTuple):
    problem: Problem
    attended: Attended[Array]
    perturbed: Wanted


def _for_training(problem: Problem) -> Problem:
    """What both passes work on, so that they get the same back end. Each gathers a cache anew: no copy is kept."""
    return partitioning.aligned(problem.without_caches()).with_settings(training=True)


@usual_rules()
def _forward(primals: Problem, with_lse: bool) -> tuple[Outputs, _Residuals]:
    problem = jax.custom_derivatives.custom_vjp_primal_tree_values(primals)
    perturbed = Wanted.all_of(jax.tree.map(lambda x: x if x.perturbed else None, primals.operands))
    attended = primitives.forward(_for_training(problem))
    attended = jax.tree.map(lambda x: checkpoint_name(x, RESIDUAL_NAME), attended)
    return _outputs(problem, attended, with_lse), _Residuals(problem, attended, perturbed)


@usual_rules()
def _backward(_: bool, residuals: _Residuals, d_outputs: Outputs) -> tuple[Problem]:
    problem, attended, perturbed = residuals
    d_out, d_lse = (None if isinstance(x, SymbolicZero) else x for x in d_outputs)
    cotangents = Cotangents(
        attended=attended,
        d_out=jnp.zeros_like(attended.out) if d_out is None else d_out,
        d_lse=None if d_lse is None else jnp.where(attended.stats.log_sum > -jnp.inf, per_query(d_lse), 0),
    )
    wanted, known = perturbed.shapes(problem), _gradients_by_row(problem, cotangents)
    unknown = map_present(lambda shape, gradient: shape if gradient is None else None, wanted, known)
    gradients = primitives.backward(_for_training(problem), cotangents, Wanted.all_of(unknown))
    d_operands = map_present(
        lambda _, primal, gradient: _like(primal, gradient),
        wanted,
        problem.operands,
        fill_in(gradients.operands, known),
    )
    d_key, d_key_storage = _as_stored(problem, problem.key, problem.key_storage, gradients.key)
    d_value, d_value_storage = _as_stored(problem, problem.value, problem.value_storage, gradients.value)
    d_problem = dataclasses.replace(
        problem,
        query=_like(problem.query, gradients.query),
        key=d_key,
        value=d_value,
        key_storage=d_key_storage,
        value_storage=d_value_storage,
        operands=d_operands,
    )
    return (d_problem,)


def _as_stored(problem: Problem, array: Array, storage: Storage, gradient: Array) -> tuple[Array, Storage]:
    """From the gradient of keys or values to those of what holds them. Rows that share a page add up in float32."""
    if not jax.tree.leaves(storage):
        return _like(array, gradient), storage
    wide, lengths = array.astype(problem.accumulator), problem.operands.key_lengths
    expanded, pull = jax.vjp(lambda storage, wide: storage.expand(wide, lengths), storage, wide)
    d_storage, d_array = pull(_like(expanded, gradient.astype(problem.accumulator)))
    is_float = jnp.issubdtype(array.dtype, jnp.floating)
    return d_array.astype(array.dtype) if is_float else None, d_storage  # type: ignore[return-value]


def _gradients_by_row(problem: Problem, cotangents: Cotangents[Array]) -> Operands[Array]:
    """The gradients that follow from each row's statistics alone."""
    stats, d_lse = scores.backward_stats(problem, cotangents), 0 if cotangents.d_lse is None else cotangents.d_lse
    operands, d_sinks = problem.operands, jnp.zeros_like(stats.delta)
    if operands.sinks is not None:
        units = Units.of(problem)
        sink = softmax.of_one_score(operands.sinks, units)
        weight = scores.weights(scores.Scores(sink.row_max, None), stats.row_max, stats.log_sum - sink.log_sum, units)
        d_sinks = -weight * stats.delta
    # A row's score gradients, the sink's included, add up to d_lse. That settles a bias shared by all keys.
    d_biases = jax.tree.map(lambda bias: d_lse - d_sinks if bias.shape[-1] == 1 else None, operands.biases)
    return operands.where(lambda *_: False).replace(sinks=None if operands.sinks is None else d_sinks, biases=d_biases)


def _like(primal: Array, gradient: Array) -> Array:
    """Sums a gradient over the axes and the devices that share its input, and only then rounds it."""
    gradient = sum_to(gradient, primal.shape)
    if shared := primitives.varying_axes(gradient) - primitives.varying_axes(primal):
        gradient = lax.psum(gradient.astype(accumulator_for(gradient.dtype)), tuple(sorted(shared)))
    return gradient.astype(primal.dtype)


_attend.defvjp(_forward, _backward, symbolic_zeros=True)
