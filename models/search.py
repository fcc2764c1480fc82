"""Greedy, sampled and beam search, as loops that stay on the device."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

UNUSED = -1

type Advance = Callable[[Any, Array], tuple[Array, Any]]


@dataclasses.dataclass(frozen=True)
class Search:
    steps: int
    end_tokens: tuple[int, ...]
    beams: int
    length_penalty: float
    temperature: float
    top_k: int | None
    top_p: float

    def __post_init__(self) -> None:
        rules = {
            f"max_new_tokens must be at least 1, got {self.steps}": self.steps >= 1,
            f"num_beams must be at least 1, got {self.beams}": self.beams >= 1,
            f"length_penalty must be finite, got {self.length_penalty}": abs(self.length_penalty) < float("inf"),
            f"temperature must be finite and not negative, got {self.temperature}": 0
            <= self.temperature
            < float("inf"),
            f"top_k must be at least 1, got {self.top_k}": self.top_k is None or self.top_k >= 1,
            f"top_p must be above 0 and at most 1, got {self.top_p}": 0 < self.top_p <= 1,
            "top_k and top_p need a temperature above 0": self.temperature or (self.top_k, self.top_p) == (None, 1),
            "Beam search does not sample: give num_beams or a temperature": self.beams == 1 or not self.temperature,
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise ValueError(f"{broken[0]}.")

    def ends(self, tokens: Array) -> Array:
        return jnp.isin(tokens, jnp.array(self.end_tokens, jnp.int32))

    def merit(self, scores: Array, length: Array | int) -> Array:
        """Ranks as `scores / length ** length_penalty` does, without its overflow."""
        return self.length_penalty * jnp.log(jnp.float32(length)) - jnp.log(abs(scores))

    def choose(self, logits: Array, key: Array) -> Array:
        if not self.temperature:
            return logits.argmax(-1).astype(jnp.int32)
        # However cold, the best token's logit stays finite.
        logits = (logits - logits.max(-1, keepdims=True)) / max(self.temperature, 1e-30)
        if self.top_k is None and self.top_p == 1:
            return jax.random.categorical(key, logits).astype(jnp.int32)
        best, tokens = lax.top_k(logits, min(self.top_k or logits.shape[-1], logits.shape[-1]))
        shares = jax.nn.softmax(best)
        chosen = jax.random.categorical(key, jnp.where(shares.cumsum(-1) - shares < self.top_p, best, -jnp.inf))
        return _take(tokens, chosen[:, None])[:, 0]


def one_path(search: Search, advance: Advance, logits: Array, prefix: Any, key: Array) -> tuple[Array, Any]:
    """The new tokens and the last prefix."""

    def going(state: tuple) -> Array:
        step, out, _ = state
        return (step < search.steps) & ~search.ends(out).any(1).all()

    def grow(state: tuple) -> tuple:
        step, out, prefix = state
        logits, prefix = advance(prefix, jnp.maximum(out[:, step - 1], 0))
        token = search.choose(logits, jax.random.fold_in(key, step))
        return step + 1, out.at[:, step].set(jnp.where(search.ends(out).any(1), UNUSED, token)), prefix

    out = jnp.full((len(logits), search.steps), UNUSED, jnp.int32)
    return lax.while_loop(
        going, grow, (1, out.at[:, 0].set(search.choose(logits, jax.random.fold_in(key, 0))), prefix)
    )[1:]


class _Beams(NamedTuple):
    step: Array
    tokens: Array  # [B, beams, steps]
    scores: Array  # [B, beams]: sums of log-probabilities, best first.
    parents: Array  # [B, beams]
    best: Array  # [B, steps]: the best sequence that has ended.
    best_score: Array  # [B]: its merit.


def beams(search: Search, advance: Advance, logits: Array, prefix: Any) -> tuple[Array, Any]:
    """Stops when no open beam can beat the best ended one. `advance` takes a row for each beam."""
    rows, count = len(logits), search.beams

    def going(state: tuple[_Beams, Any]) -> Array:
        now = state[0]
        kindest_length = search.steps if search.length_penalty > 0 else now.step
        hope = search.merit(now.scores[:, 0], kindest_length)
        return (now.step < search.steps) & (hope > now.best_score).any()

    def grow(state: tuple[_Beams, Any]) -> tuple[_Beams, Any]:
        now, prefix = state
        parents = (now.parents + count * jnp.arange(rows)[:, None]).ravel()
        logits, prefix = advance(jax.tree.map(lambda x: x[parents], prefix), now.tokens[..., now.step - 1].ravel())
        return _select(search, now, logits.reshape(rows, count, -1)), prefix

    empty = jnp.full((rows, 1, search.steps), UNUSED, jnp.int32)
    zeros = jnp.zeros((rows, 1), jnp.float32)
    root = _Beams(jnp.int32(0), empty, zeros, zeros, empty[:, 0], zeros[:, 0] - jnp.inf)
    last, prefix = lax.while_loop(going, grow, (_select(search, root, logits[:, None]), repeat(prefix, count)))
    return last.best, prefix


def _select(search: Search, now: _Beams, logits: Array) -> _Beams:
    totals = (now.scores[..., None] + jax.nn.log_softmax(logits)).reshape(len(logits), -1)
    # Enough candidates to fill the beams even if every end token of every beam is among them.
    scores, places = lax.top_k(totals, min(search.beams * (1 + len(search.end_tokens)), totals.shape[1]))
    parents, token = jnp.divmod(places, logits.shape[-1])
    tokens = _take(now.tokens, parents).at[..., now.step].set(token)
    ended = search.ends(token) | (now.step + 1 == search.steps)

    finals = jnp.where(ended, search.merit(scores, now.step + 1), -jnp.inf)[:, : search.beams]
    winner = _take(tokens, finals.argmax(1, keepdims=True))[:, 0]
    best = jnp.where((finals.max(1) > now.best_score)[:, None], winner, now.best)

    scores, kept = lax.top_k(jnp.where(ended, -jnp.inf, scores), search.beams)
    best_score = jnp.maximum(now.best_score, finals.max(1))
    return _Beams(now.step + 1, _take(tokens, kept), scores, _take(parents, kept), best, best_score)


def repeat[T](tree: T, count: int) -> T:
    return jax.tree.map(lambda x: jnp.repeat(x, count, axis=0), tree)


def _take(x: Array, places: Array) -> Array:
    return jax.vmap(lambda row, chosen: row[chosen])(x, places)
