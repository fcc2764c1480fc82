"""Beam search, as a loop that stays on the device."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from .search import UNUSED, Advance, Search, take


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class _Beams:
    step: Array
    tokens: Array  # [B, beams, steps]
    scores: Array  # [B, beams]: sums of log-probabilities, best first.
    parents: Array  # [B, beams]
    best: Array  # [B, steps]: the best sequence that has ended.
    best_score: Array  # [B]: its merit.


def search[State](plan: Search, advance: Advance[State], logits: Array, prefix: State) -> tuple[Array, State]:
    """Stops when no open beam can beat the best ended one. `advance` takes a row for each beam."""
    rows, count = len(logits), plan.beams

    def going(state: tuple[_Beams, State]) -> Array:
        now, _ = state
        kindest_length = jnp.where(plan.length_penalty > 0, plan.steps, now.step)
        hope = plan.merit(now.scores[:, 0], kindest_length)
        return (now.step < plan.steps) & (hope > now.best_score).any()

    def grow(state: tuple[_Beams, State]) -> tuple[_Beams, State]:
        now, prefix = state
        parents = (now.parents + count * jnp.arange(rows)[:, None]).ravel()
        logits, prefix = advance(jax.tree.map(lambda x: x[parents], prefix), now.tokens[..., now.step - 1].ravel())
        return _select(plan, now, logits.reshape(rows, count, -1)), prefix

    empty = jnp.full((rows, 1, plan.steps), UNUSED, jnp.int32)
    zeros = jnp.zeros((rows, 1), jnp.float32)
    root = _Beams(
        step=jnp.int32(0), tokens=empty, scores=zeros, parents=zeros, best=empty[:, 0], best_score=zeros[:, 0] - jnp.inf
    )
    last, prefix = lax.while_loop(going, grow, (_select(plan, root, logits[:, None]), repeat(prefix, count)))
    return last.best, prefix


def _select(plan: Search, now: _Beams, logits: Array) -> _Beams:
    totals = (now.scores[..., None] + jax.nn.log_softmax(logits)).reshape(len(logits), -1)
    # Enough candidates to fill the beams even if every end token of every beam is among them.
    scores, places = lax.top_k(totals, min(plan.beams * (1 + len(plan.end_tokens)), totals.shape[1]))
    parents, token = jnp.divmod(places, logits.shape[-1])
    tokens = take(now.tokens, parents).at[..., now.step].set(token)
    ended = plan.ends(token) | (now.step + 1 == plan.steps)

    finals = jnp.where(ended, plan.merit(scores, now.step + 1), -jnp.inf)[:, : plan.beams]
    winner = take(tokens, finals.argmax(1, keepdims=True))[:, 0]
    best = jnp.where((finals.max(1) > now.best_score)[:, None], winner, now.best)

    scores, kept = lax.top_k(jnp.where(ended, -jnp.inf, scores), plan.beams)
    best_score = jnp.maximum(now.best_score, finals.max(1))
    return _Beams(
        step=now.step + 1,
        tokens=take(tokens, kept),
        scores=scores,
        parents=take(parents, kept),
        best=best,
        best_score=best_score,
    )


def repeat[T](tree: T, count: int) -> T:
    return jax.tree.map(lambda x: jnp.repeat(x, count, axis=0), tree)
