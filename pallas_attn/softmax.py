"""The online softmax. These functions run both inside kernels and outside."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_attn.problem import Normaliser, per_token
from pallas_attn.scores import LOWEST, Units


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Running:
    """The state of each row after some of its tiles."""

    top: Array
    total: Array
    # Whether each score takes one fused multiply-add. The weights are then relative to `_base`, a rounding
    # that is too coarse for scores far beyond 1e8, so unbounded scores go without.
    fused: bool = dataclasses.field(metadata={"static": True})

    @staticmethod
    def start(zeros: Array, fused: bool) -> "Running":
        return Running(zeros + LOWEST, zeros, fused)

    def absorb(self, scores: Array, units: Units, spread: Callable[[Array], Array]) -> tuple["Running", Array, Array]:
        """The next state, the tile's weights, and the factor by which earlier sums shrink."""
        top = jnp.maximum(self.top, scores.max(-1))
        if self.fused:
            base = _base(top, units)
            decay = jnp.exp2(_base(self.top, units) - base)
            weights = jnp.exp2(scores * units.rate - spread(base))
        else:
            decay = jnp.exp2((self.top - top) * units.rate)
            weights = jnp.exp2((scores - spread(top)) * units.rate)
        return Running(top, self.total * decay + weights.sum(-1), self.fused), weights, decay

    def finish(self, units: Units, sink: Any) -> tuple[Array, Normaliser]:
        """The factor that normalises the sum of weighted values, and the normaliser."""
        log_total = jnp.log2(self.total)
        if self.fused:
            log_total -= self.top * units.rate - _base(self.top, units)
        sees = self.top > LOWEST
        factor = jnp.where(sees, 1 / self.total, 0)
        normaliser = Normaliser(self.top, jnp.where(sees, log_total, -jnp.inf))
        if sink is None:
            return factor, normaliser
        (share, _), normaliser = shares([normaliser, of_sink(sink, units)], units)
        return factor * share, normaliser


def _base(top: Array, units: Units) -> Array:
    """The maximum also keeps the compiler from fusing this product into a difference, which would undo its rounding."""
    return jnp.maximum(top * units.rate, LOWEST)


def of_sink(sink: Array, units: Units) -> Normaliser:
    top = jnp.maximum(sink / units.factor, LOWEST)
    return Normaliser(top, jnp.where(top > LOWEST, jnp.zeros_like(top), -jnp.inf))


def shares(parts: Sequence[Normaliser], units: Units) -> tuple[list[Array], Normaliser]:
    """For softmaxes over disjoint keys: each one's share of the softmax over all of them, and its normaliser."""
    top = functools.reduce(jnp.maximum, (part.top for part in parts))
    totals = [_total(part, top, units) for part in parts]
    total = functools.reduce(operator.add, totals)
    return [t / jnp.where(total > 0, total, 1) for t in totals], Normaliser(top, jnp.log2(total))


def merge_stacked(outs: Array, parts: Normaliser, units: Units) -> tuple[Array, Normaliser]:
    """Joins results over disjoint keys that are stacked along a first axis."""
    top = parts.top.max(0)
    totals = _total(parts, top, units)
    total = totals.sum(0)
    return (outs * per_token(totals / jnp.where(total > 0, total, 1))).sum(0), Normaliser(top, jnp.log2(total))


def merge(a: tuple[Any, Normaliser], b: tuple[Any, Normaliser], units: Units) -> tuple[Array, Normaliser]:
    """Joins two results over disjoint keys."""
    (share_a, share_b), normaliser = shares([a[1], b[1]], units)
    return a[0] * per_token(share_a) + b[0] * per_token(share_b), normaliser


def _total(part: Normaliser, top: Array, units: Units) -> Array:
    return jnp.exp2((part.top - top) * units.rate + part.log_total)


def log_sum_exp(normaliser: Normaliser, units: Units) -> Array:
    return normaliser.top * units.factor + normaliser.log_total * math.log(2)
