"""The online softmax, and the merging of softmaxes over disjoint keys."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_attn.algorithm.scores import LOWEST, Units
from pallas_attn.core.arrays import per_token, power_of_two
from pallas_attn.core.passes import Attended, SoftmaxStats

type Spread = Callable[[Array], Array]  # Repeats one number for each row along the columns.

# Float16 weights are so many powers of two larger, which keeps the many small ones of a long row from vanishing.
# The rest of its range is left for the rounding of `_base`.
FLOAT16_HEADROOM = 7
# A lazy softmax lets weights grow by so many powers of two, that rounding included, before it rescales.
LAZY_GROWTH = 8

_ROUNDER = 1.5 * 2**23  # Added to a float32, it leaves the nearest integer in the lowest bits.
# Minimax fits on [-1/2, 1/2] that are exact at 0, the highest power first. Their relative errors are 1e-4 and 3e-6.
_EXP2_COEFFICIENTS = {
    "bfloat16": (0.05500893, 0.24221097, 0.6932829, 1.0),
    "float16": (0.00958285, 0.05590643, 0.24024099, 0.69312418, 1.0),
}


class Absorbed(NamedTuple):
    softmax: "OnlineSoftmax"
    weights: Array  # The tile's, not yet normalised.
    rescale: Array  # The factor for what each row has accumulated so far.

    def with_value_scales(self, scales: Array | None, spread: Spread) -> "Absorbed":
        """Moves a scale for each value into the weights, and brings each row of those into float16's range."""
        softmax, weights, rescale = self
        assert softmax.unit is not None
        rescale, unit = rescale * softmax.unit, softmax.unit * 0 + 1
        if scales is not None:
            weights = weights * scales
            unit = power_of_two(jnp.maximum(abs(weights).max(-1) * 2.0**-14, rescale))
            weights, rescale = weights * spread(1 / unit), rescale / unit
        return Absorbed(dataclasses.replace(softmax, unit=unit), weights, rescale)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class OnlineSoftmax:
    """The state of each row after some of its tiles."""

    row_max: Array
    row_sum: Array
    unit: Array | None  # Where values have scales: what the row's accumulator counts in.
    # Whether each score takes one fused multiply-add. The weights are then relative to `_base`, a rounding
    # that is too coarse for scores far beyond 1e8, so unbounded scores go without.
    fused: bool = dataclasses.field(metadata={"static": True})
    dtype: DTypeLike = dataclasses.field(metadata={"static": True})  # That in which the weights multiply the values.
    stale_max: Array | None = None  # If it is lazy: the earlier maximum that the weights are still relative to.
    exp2: Callable[[Array], Array] = dataclasses.field(default=jnp.exp2, metadata={"static": True})  # For the weights.

    @staticmethod
    def start(zeros: Array, dtype: DTypeLike, *, fused: bool, has_unit: bool = False) -> "OnlineSoftmax":
        return OnlineSoftmax(
            row_max=zeros + LOWEST,
            row_sum=zeros,
            unit=zeros if has_unit else None,
            fused=fused,
            dtype=jnp.dtype(dtype),
        )

    @property
    def headroom(self) -> int:
        return FLOAT16_HEADROOM if self.dtype == jnp.float16 else 0

    def lazy(self, exp2: Callable[[Array], Array]) -> "OnlineSoftmax":
        """One whose `rescale` is exactly 1 at most steps. Its statistics still have the true maximum."""
        return dataclasses.replace(self, stale_max=self.row_max, exp2=exp2)

    def absorb(self, scores: Array, units: Units, spread: Spread) -> Absorbed:
        """The tile's weights are not yet part of the row's sum: `count` them once they are rounded."""
        row_max = jnp.maximum(self.row_max, scores.max(-1))
        softmax = dataclasses.replace(self, row_max=row_max, stale_max=self._next_stale_max(row_max, units))
        if self.fused:
            base = self._base(softmax._level, units)
            rescale = jnp.exp2(self._base(self._level, units) - base)
        else:
            rescale = jnp.exp2((self._level - softmax._level) * units.rate)
        exponents = softmax._exponents(scores, units, spread)
        return Absorbed(dataclasses.replace(softmax, row_sum=self.row_sum * rescale), self.exp2(exponents), rescale)

    def count(self, rounded_weights: Array) -> "OnlineSoftmax":
        """Adds the weights as the matmul sees them, so that the output is a true average of the values.

        With the sum of the unrounded weights, the values' mean would leave an error in the output. That is too small to
        see there, but the backward pass multiplies it by the keys' mean.
        """
        return dataclasses.replace(self, row_sum=self.row_sum + rounded_weights.sum(-1))

    def finish(self, units: Units, sink: Array | None) -> tuple[Array, SoftmaxStats[Array]]:
        """The factor that normalises the sum of weighted values, and the statistics."""
        if self.stale_max is None:
            log_sum = jnp.log2(self.row_sum)
        else:
            # The greatest weight is no power of two here. Its rounding would scale all of a sharp row's gradients.
            greatest = jnp.exp2(self._exponents(self.row_max, units, lambda x: x))
            rounding = greatest.astype(self.dtype).astype(greatest.dtype) - greatest
            log_sum = jnp.log2(self.row_sum - rounding) - (self.row_max - self.stale_max) * units.rate
        if self.fused:
            log_sum -= self._level * units.rate - self._base(self._level, units)
        elif self.headroom:
            log_sum -= self.headroom
        sees = self.row_max > LOWEST
        factor = jnp.where(sees, (1 if self.unit is None else self.unit) / self.row_sum, 0)
        stats = SoftmaxStats(row_max=self.row_max, log_sum=jnp.where(sees, log_sum, -jnp.inf))
        if sink is None:
            return factor, stats
        (share, _), stats = shares([stats, of_one_score(sink, units)], units)
        return factor * share, stats

    @property
    def _level(self) -> Array:
        """The score that the weights are relative to."""
        return self.row_max if self.stale_max is None else self.stale_max

    def _exponents(self, scores: Array, units: Units, spread: Spread) -> Array:
        if self.fused:
            return scores * units.rate - spread(self._base(self._level, units))
        exponents = (scores - spread(self._level)) * units.rate
        return exponents + self.headroom if self.headroom else exponents

    def _next_stale_max(self, row_max: Array, units: Units) -> Array | None:
        if self.stale_max is None:
            return None
        growth = row_max - self.stale_max
        if self.fused:
            growth += abs(self.stale_max) * 2.0**-23
        return jnp.where(growth * units.rate <= LAZY_GROWTH, self.stale_max, row_max)

    def _base(self, row_max: Array, units: Units) -> Array:
        # The maximum also keeps the compiler from fusing this product into a difference, which would undo its rounding.
        base = jnp.maximum(row_max * units.rate, LOWEST)
        return base - self.headroom if self.headroom else base


def polynomial_exp2(x: Array, dtype: DTypeLike) -> Array:
    """2**x for float32 below 128, by multiply-adds, well within the rounding of a 16-bit `dtype`. -inf gives 0."""
    x = jnp.maximum(x, -127)
    shifted = x + _ROUNDER
    fraction = (_ROUNDER - shifted) + x
    highest, *others = _EXP2_COEFFICIENTS[jnp.dtype(dtype).name]
    power = functools.reduce(lambda so_far, c: so_far * fraction + c, others, jnp.float32(highest))
    whole, bits = (lax.bitcast_convert_type(part, jnp.int32) for part in (shifted, power))
    return lax.bitcast_convert_type((whole << 23) + bits, jnp.float32)


def of_one_score(score: Array, units: Units) -> SoftmaxStats[Array]:
    """The statistics of a softmax over a single true score, such as a sink."""
    row_max = jnp.maximum(score / units.factor, LOWEST)
    return SoftmaxStats(row_max=row_max, log_sum=jnp.where(row_max > LOWEST, jnp.zeros_like(row_max), -jnp.inf))


def shares(
    parts: Sequence[SoftmaxStats[Array]], units: Units, stacked: bool = False
) -> tuple[list[Array], SoftmaxStats[Array]]:
    """For softmaxes over disjoint keys: each one's share of the softmax over all of them, and its statistics.

    With `stacked`, each part holds several along a first axis.
    """
    row_max = functools.reduce(jnp.maximum, (part.row_max.max(0) if stacked else part.row_max for part in parts))
    sums = [jnp.exp2((part.row_max - row_max) * units.rate + part.log_sum) for part in parts]
    row_sum = functools.reduce(operator.add, (x.sum(0) if stacked else x for x in sums))
    fractions = [x / jnp.where(row_sum > 0, row_sum, 1) for x in sums]
    return fractions, SoftmaxStats(row_max=row_max, log_sum=jnp.log2(row_sum))


def merge(parts: Attended[Array], units: Units, sinks: Array | None = None) -> Attended[Array]:
    """Joins results over disjoint keys, stacked along a first axis. The output stays in the accumulator's dtype."""
    sink = [] if sinks is None else [of_one_score(sinks[None], units)]
    (share, *_), stats = shares([parts.stats, *sink], units, stacked=True)
    return Attended((parts.out * per_token(share)).sum(0), stats)


def log_sum_exp(stats: SoftmaxStats[Array], units: Units) -> Array:
    """As the caller gets it: float32 `[*B, T, H]`."""
    lse = stats.row_max * units.factor + stats.log_sum * math.log(2)
    return per_token(lse)[..., 0].astype(jnp.float32)
