"""The online softmax, and the merging of softmaxes over disjoint keys."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_attn.algorithm.scores import LOWEST, Units
from pallas_attn.core.arrays import per_token
from pallas_attn.core.passes import Attended, SoftmaxStats


class Absorbed(NamedTuple):
    softmax: "OnlineSoftmax"
    weights: Array  # The tile's, not yet normalised.
    rescale: Array  # The factor for what each row has accumulated so far.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class OnlineSoftmax:
    """The state of each row after some of its tiles."""

    row_max: Array
    row_sum: Array
    # Whether each score takes one fused multiply-add. The weights are then relative to `_base`, a rounding
    # that is too coarse for scores far beyond 1e8, so unbounded scores go without.
    fused: bool = dataclasses.field(metadata={"static": True})

    @staticmethod
    def start(zeros: Array, fused: bool) -> "OnlineSoftmax":
        return OnlineSoftmax(row_max=zeros + LOWEST, row_sum=zeros, fused=fused)

    def absorb(self, scores: Array, units: Units, spread: Callable[[Array], Array]) -> Absorbed:
        row_max = jnp.maximum(self.row_max, scores.max(-1))
        if self.fused:
            base = _base(row_max, units)
            rescale = jnp.exp2(_base(self.row_max, units) - base)
            weights = jnp.exp2(scores * units.rate - spread(base))
        else:
            rescale = jnp.exp2((self.row_max - row_max) * units.rate)
            weights = jnp.exp2((scores - spread(row_max)) * units.rate)
        row_sum = self.row_sum * rescale + weights.sum(-1)
        return Absorbed(dataclasses.replace(self, row_max=row_max, row_sum=row_sum), weights, rescale)

    def finish(self, units: Units, sink: Array | None) -> tuple[Array, SoftmaxStats[Array]]:
        """The factor that normalises the sum of weighted values, and the statistics."""
        log_sum = jnp.log2(self.row_sum)
        if self.fused:
            log_sum -= self.row_max * units.rate - _base(self.row_max, units)
        sees = self.row_max > LOWEST
        factor = jnp.where(sees, 1 / self.row_sum, 0)
        stats = SoftmaxStats(row_max=self.row_max, log_sum=jnp.where(sees, log_sum, -jnp.inf))
        if sink is None:
            return factor, stats
        (share, _), stats = shares([stats, of_one_score(sink, units)], units)
        return factor * share, stats


def _base(row_max: Array, units: Units) -> Array:
    """The maximum also keeps the compiler from fusing this product into a difference, which would undo its rounding."""
    return jnp.maximum(row_max * units.rate, LOWEST)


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
