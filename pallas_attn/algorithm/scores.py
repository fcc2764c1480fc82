"""From q·k to a score, and from the gradient of the weights back to those of q·k and of the operands."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_attn.algorithm import dropout, remainder
from pallas_attn.algorithm.masking import Frame, visible
from pallas_attn.core.arrays import Scalar, Shaped, per_query, round_to, sum_to
from pallas_attn.core.formula import Formula
from pallas_attn.core.operands import Operands
from pallas_attn.core.passes import BackwardStats, Cotangents
from pallas_attn.core.problem import Problem, Settings

LOG2E = math.log2(math.e)
LOWEST = float(jnp.finfo(jnp.bfloat16).min)  # A row whose greatest score is no higher sees nothing.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Units:
    """A true score is `factor` times the number that a back end holds.

    The last positive multiplication is left to the exponent, where it is free. That is only safe for
    `bounded` scores: a bias may be as low as -3e38, and cannot be divided by a scale.
    """

    gain: Scalar | None = None  # What q·k, or its tanh, is multiplied by at once.
    factor: Scalar = 1.0
    bounded: bool = False

    @staticmethod
    def of(problem: Problem, tile: Operands[Array] | None = None) -> "Units":
        settings = problem.settings
        gain = settings.soft_cap or scale_of(tile or problem.operands, settings)
        if problem.operands.has_biases or problem.operands.table is not None:
            return Units(gain=gain)
        if isinstance(gain, float):
            return Units(gain=None if gain > 0 else -float(gain < 0), factor=abs(gain) or 1.0, bounded=True)
        if settings.scale_is_positive:
            return Units(factor=gain, bounded=True)
        return Units(gain=jnp.sign(gain), factor=jnp.where(gain == 0, 1, abs(gain)), bounded=True)

    @property
    def rate(self) -> Scalar:
        """Powers of two for each unit."""
        return self.factor * LOG2E


class Scores(NamedTuple):
    values: Array
    tanh: Array | None  # Under a soft cap, what its derivative is made from.


def scale_of(tile: Operands[Array], settings: Settings) -> Scalar:
    scale = tile.scale if settings.scale is None else settings.scale
    assert scale is not None
    return scale


def score(
    products: Array, tile: Operands[Array], frame: Frame, units: Units, settings: Settings, *, masked: bool
) -> Scores:
    """Scores from a tile of q·k. Here `tile.table` is the tile of the bias that the table stands for."""
    x, tanh = products, None
    for factor in (tile.key_scales, tile.key_outliers, tile.query_outliers):
        if factor is not None:
            x = x * factor
    if settings.soft_cap:
        x = tanh = jnp.tanh(x * (scale_of(tile, settings) / settings.soft_cap))
    if units.gain is not None:
        x = x * units.gain
    computed = (frame.run(functools.partial(formula.evaluate, formula.inputs)) for formula in tile.bias_formulas)
    for bias in (*tile.biases, *computed, tile.table):
        if bias is not None:
            x = x + bias.astype(x.dtype)
    if tile.slopes is not None:
        x = x + frame.distance(x.dtype) * (tile.slopes * (-1 / units.factor))
    if masked and (seen := visible(frame, tile)) is not None:
        x = jnp.where(seen, x, -jnp.inf)
    return Scores(x, tanh)


def backward_stats(problem: Problem, cotangents: Cotangents[Array]) -> BackwardStats[Array]:
    out, stats, _ = remainder.join(cotangents.attended, problem.accumulator)
    sees = stats.log_sum > -jnp.inf
    # Where dO was just rounded, XLA would otherwise use its unrounded value here and not in dP.
    d_out = round_to(cotangents.d_out.astype(problem.accumulator), cotangents.d_out.dtype)
    delta = per_query((out * d_out).sum(-1))
    return BackwardStats(
        row_max=jnp.where(sees, stats.row_max, 0),
        log_sum=jnp.where(sees, stats.log_sum, jnp.inf),
        delta=delta if cotangents.d_lse is None else delta - cotangents.d_lse,
    )


def weights(
    scores: Scores, row_max: Array, log_sum: Array, units: Units, exp2: Callable[[Array], Array] = jnp.exp2
) -> Array:
    """P: the normalised weights, recomputed for the backward pass."""
    return exp2((scores.values - row_max) * units.rate - log_sum)


def score_gradient(weights: Array, d_weights: Array, delta: Array, tile: Operands[Array], settings: Settings) -> Array:
    """dS: the gradient of the true scores, from dP = dO·V."""
    if tile.value_scales is not None:
        d_weights = d_weights * tile.value_scales
    if rate := settings.dropout_rate:
        d_weights = dropout.drop(d_weights, tile, rate) * dropout.gain(rate)
    return weights * (d_weights - delta)


def through_cap(gradient: Array, scores: Scores) -> Array:
    """From the gradient of the scores to that of `scale * q·k`."""
    return gradient if scores.tanh is None else gradient * (1 - scores.tanh * scores.tanh)


def operand_terms[T](d_scores: Array, tile: Operands[Array], frame: Frame, wanted: Operands[T]) -> Operands[Array]:
    """What each score adds to the gradient of each wanted operand. A back end sums these to the operand's shape."""
    formulas = zip(tile.bias_formulas, wanted.bias_formulas, strict=True)
    return tile.where(lambda *_: False).replace(
        biases=(d_scores,) * len(tile.biases),
        bias_formulas=tuple(_formula_terms(d_scores, formula, frame, its) for formula, its in formulas),
        slopes=None if wanted.slopes is None else -d_scores * frame.distance(d_scores.dtype),
    )


def _formula_terms[T](d_scores: Array, formula: Formula[Array], frame: Frame, wanted: Formula[T]) -> Formula[Array]:
    def bias(moving: dict[int, Array]) -> Array:
        return formula.evaluate([moving.get(i, x) for i, x in enumerate(formula.inputs)]).astype(d_scores.dtype)

    def differentiate() -> dict[int, Array]:
        chosen = {i: formula.inputs[i] for i, x in enumerate(wanted.inputs) if x is not None}
        moving = {i: jnp.broadcast_to(x.astype(d_scores.dtype), d_scores.shape) for i, x in chosen.items()}
        return jax.vjp(bias, moving)[1](d_scores)[0] if moving else {}

    terms = frame.run(differentiate)
    if frame.masked:  # The slope may be NaN or infinite at a hidden score, and on the zeros that pad a tile.
        terms = {i: jnp.where(d_scores == 0, 0, term) for i, term in terms.items()}
    return Formula(tuple(terms.get(i) for i in range(len(formula.inputs))), formula.lines)  # type: ignore[misc]


def query_gradients(problem: Problem, unscaled: Array, d_scale: Shaped | None) -> tuple[Array, Array | None]:
    """From dS·K, the gradient of the query, and that of the scale if its shape is given."""
    d_query = (unscaled * scale_of(problem.operands, problem.settings)).astype(problem.dq_dtype)
    if d_scale is None:
        return d_query, None
    return d_query, sum_to((unscaled * problem.query).sum((-3, -2, -1), keepdims=True), d_scale.shape)
