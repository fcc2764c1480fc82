"""A search's settings, and greedy or sampled search as a loop that stays on the device."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

UNUSED = -1

type Advance[State] = Callable[[State, Array], tuple[Array, State]]


@dataclasses.dataclass(frozen=True, kw_only=True)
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
        return take(tokens, chosen[:, None])[:, 0]


def one_path[State](
    search: Search, advance: Advance[State], logits: Array, prefix: State, key: Array
) -> tuple[Array, State]:
    """The new tokens and the last prefix."""

    def going(state: tuple[Array, Array, State]) -> Array:
        step, out, _ = state
        return (step < search.steps) & ~search.ends(out).any(1).all()

    def grow(state: tuple[Array, Array, State]) -> tuple[Array, Array, State]:
        step, out, prefix = state
        logits, prefix = advance(prefix, jnp.maximum(out[:, step - 1], 0))
        token = search.choose(logits, jax.random.fold_in(key, step))
        return step + 1, out.at[:, step].set(jnp.where(search.ends(out).any(1), UNUSED, token)), prefix

    first = search.choose(logits, jax.random.fold_in(key, 0))
    out = jnp.full((len(logits), search.steps), UNUSED, jnp.int32).at[:, 0].set(first)
    _, out, prefix = lax.while_loop(going, grow, (jnp.int32(1), out, prefix))
    return out, prefix


def take(x: Array, places: Array) -> Array:
    return jax.vmap(lambda row, chosen: row[chosen])(x, places)
