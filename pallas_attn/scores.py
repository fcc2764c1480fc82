"""What is done to a score, and its gradient. These run both inside kernels and outside."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_attn import dropout
from pallas_attn.problem import Operands, Problem, Settings, Upstream
from pallas_attn.visibility import Frame, visible

LOG2E = math.log2(math.e)
LOWEST = float(jnp.finfo(jnp.bfloat16).min)  # A row whose greatest score is no higher sees nothing.


@dataclasses.dataclass(frozen=True)
class Units:
    """A true score is `factor` times the number that a back end holds.

    The last positive multiplication is left to the exponent, where it is free. That is only safe for
    `bounded` scores: a bias may be as low as -3e38, and cannot be divided by a scale.
    """

    gain: Any  # What q·k, or its tanh, is multiplied by at once; `None` for 1.
    factor: Any
    bounded: bool

    @staticmethod
    def of(problem: Problem, tile: Operands | None = None) -> "Units":
        settings = problem.settings
        gain = settings.soft_cap or scale_of(tile or problem.operands, settings)
        if problem.operands.biases or problem.table is not None:
            return Units(gain, 1.0, bounded=False)
        if isinstance(gain, float):
            return Units(None if gain > 0 else -float(gain < 0), abs(gain) or 1.0, bounded=True)
        return Units(jnp.sign(gain), jnp.where(gain == 0, 1, abs(gain)), bounded=True)

    @property
    def rate(self) -> Any:
        """Powers of two for each unit."""
        return self.factor * LOG2E


class Scores(NamedTuple):
    values: Array
    tanh: Array | None  # Under a soft cap, what its derivative is made from.


def scale_of(tile: Operands, settings: Settings) -> Any:
    return tile.scale if settings.scale is None else settings.scale


def score(
    products: Array, tile: Operands, relative: Any, frame: Frame, units: Units, settings: Settings, *, masked: bool
) -> Scores:
    """Scores from a tile of q·k. `relative` is the tile of the relative bias, if there is one."""
    x, tanh = products, None
    if settings.soft_cap:
        x = tanh = jnp.tanh(x * (scale_of(tile, settings) / settings.soft_cap))
    if units.gain is not None:
        x = x * units.gain
    for bias in (*tile.biases, *(() if relative is None else (relative,))):
        x = x + bias.astype(x.dtype)
    if tile.slopes is not None:
        x = x + frame.distance(x.dtype) * (tile.slopes * (-1 / units.factor))
    if masked and (seen := visible(frame, tile)) is not None:
        x = jnp.where(seen, x, -jnp.inf)
    return Scores(x, tanh)


def weights(scores: Scores, upstream: Upstream, units: Units) -> Array:
    """The normalised weights, recomputed for the backward pass."""
    return jnp.exp2((scores.values - upstream.top) * units.rate - upstream.log_total)


def score_gradient(weights: Array, d_weights: Array, delta: Array, tile: Operands, settings: Settings) -> Array:
    """The gradient of the true scores, and so of every bias, from dO·V."""
    if rate := settings.dropout_rate:
        d_weights = dropout.drop(d_weights, tile, rate) * dropout.gain(rate)
    return weights * (d_weights - delta)


def through_cap(gradient: Array, scores: Scores) -> Array:
    """From the gradient of the scores to that of `scale * q·k`."""
    return gradient if scores.tanh is None else gradient * (1 - scores.tanh * scores.tanh)
