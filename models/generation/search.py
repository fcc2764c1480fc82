"""A search's settings, and greedy or sampled search as a loop that stays on the device."""

import dataclasses
import math
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax

UNUSED = -1

type Advance[State] = Callable[[State, Array], tuple[Array, State]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Search:
    """The real numbers are traced, so that another value of one compiles nothing."""

    steps: int = dataclasses.field(metadata={"static": True})
    end_tokens: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    beams: int = dataclasses.field(metadata={"static": True})
    top_k: int | None = dataclasses.field(metadata={"static": True})
    length_penalty: float
    temperature: float | None  # None takes the likeliest token.
    top_p: float | None

    @classmethod
    def checked(
        cls,
        *,
        steps: int,
        end_tokens: tuple[int, ...],
        beams: int,
        length_penalty: float,
        temperature: float,
        top_k: int | None,
        top_p: float,
    ) -> Self:
        rules = {
            f"max_new_tokens must be at least 1, got {steps}": steps >= 1,
            f"num_beams must be at least 1, got {beams}": beams >= 1,
            f"length_penalty must be finite, got {length_penalty}": math.isfinite(length_penalty),
            f"temperature must be finite and not negative, got {temperature}": 0 <= temperature < math.inf,
            f"top_k must be at least 1, got {top_k}": top_k is None or top_k >= 1,
            f"top_p must be above 0 and at most 1, got {top_p}": 0 < top_p <= 1,
            "top_k and top_p need a temperature above 0": temperature or (top_k, top_p) == (None, 1),
            "Beam search does not sample: give num_beams or a temperature": beams == 1 or not temperature,
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise ValueError(f"{broken[0]}.")
        return cls(
            steps=steps,
            end_tokens=end_tokens,
            beams=beams,
            top_k=top_k,
            length_penalty=float(length_penalty),
            # However cold, the best token's logit stays finite.
            temperature=max(float(temperature), 1e-30) if temperature else None,
            top_p=None if top_p == 1 else float(top_p),
        )

    def ends(self, tokens: Array) -> Array:
        return jnp.isin(tokens, jnp.array(self.end_tokens, jnp.int32))

    def merit(self, scores: Array, length: Array | int) -> Array:
        """Ranks as `scores / length ** length_penalty` does, without its overflow."""
        return self.length_penalty * jnp.log(jnp.float32(length)) - jnp.log(abs(scores))

    def choose(self, logits: Array, key: Array) -> Array:
        if self.temperature is None:
            return logits.argmax(-1).astype(jnp.int32)
        logits = (logits - logits.max(-1, keepdims=True)) / self.temperature
        if self.top_k is None and self.top_p is None:
            return jax.random.categorical(key, logits).astype(jnp.int32)
        best, tokens = lax.top_k(logits, min(self.top_k or logits.shape[-1], logits.shape[-1]))
        if self.top_p is not None:
            shares = jax.nn.softmax(best)
            best = jnp.where(shares.cumsum(-1) - shares < self.top_p, best, -jnp.inf)
        chosen = jax.random.categorical(key, best)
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
