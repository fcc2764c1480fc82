"""`generate`: checks a request, and runs a search over the model in one compiled program."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from ..architectures import Architecture, Decoder, EncoderDecoder, inputs
from ..layers.layout import Layout
from ..tracing import check_even_under_jit, known
from . import beams
from .prefix import Cached, Prefix, Recomputed
from .search import Search, one_path


def generate(
    model: Architecture,
    input_ids: ArrayLike,
    attention_mask: ArrayLike | None = None,
    *,
    max_new_tokens: int,
    num_beams: int = 1,
    length_penalty: float = 1.0,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    key: Array | None = None,
    end_tokens: int | Sequence[int] | None = None,
    use_cache: bool = True,
    cache_dtype: DTypeLike | None = None,
) -> Array:
    """The new tokens, `[B, max_new_tokens]`, with -1 after a row's end token.

    The search is greedy, unless `num_beams` is above 1, or `temperature` is above 0 and samples with `key`.
    Beams are ranked by their log-probability over `length ** length_penalty`. `cache_dtype` is that of `init_cache`.
    """
    if not isinstance(model, Decoder | EncoderDecoder):
        raise ValueError(f"Generation needs a decoder or an encoder-decoder, got {type(model).__name__}.")
    config = model.config
    ends = config.end_tokens if end_tokens is None else tuple(map(int, np.ravel(end_tokens)))
    plan = Search.checked(
        steps=max_new_tokens,
        end_tokens=ends,
        beams=num_beams,
        length_penalty=length_penalty,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
    )
    if temperature and key is None:
        raise ValueError("Sampling needs a key, such as jax.random.key(0).")
    if cache_dtype is not None and not use_cache:
        raise ValueError("cache_dtype needs a cache, but use_cache is off.")
    if num_beams > config.vocab_size:
        raise ValueError(f"num_beams must be at most the {config.vocab_size} tokens there are, got {num_beams}.")
    ids, mask = _padded(input_ids, attention_mask)
    tokens, layout = inputs.tokens_and_layout(config, ids, mask=mask)
    _check_prompts(layout)
    inputs.check_positions(config, layout.positions + (max_new_tokens - 1))
    key = jax.random.key(0) if key is None else key
    new, finite = _generate(model, tokens, layout.real, key, plan=plan, use_cache=use_cache, cache_dtype=cache_dtype)
    check_even_under_jit(_check_finite, finite, is_wrong=~finite)
    return new


def _padded(input_ids: ArrayLike, attention_mask: ArrayLike | None) -> tuple[ArrayLike, ArrayLike]:
    """To 32, 64, 96, 128, 192, 256, 384... tokens, so that a new length rarely compiles."""
    ids = inputs.as_array("input_ids", input_ids)
    mask = np.ones(ids.shape, bool) if attention_mask is None else inputs.as_array("attention_mask", attention_mask)
    if ids.ndim != 2 or not ids.size or mask.shape != ids.shape:
        return ids, mask  # As they are, for the error to name.
    step = max(32, 1 << (ids.shape[1] - 1).bit_length() >> 2)
    spare = (0, 0), (0, -ids.shape[1] % step)
    return ids.__array_namespace__().pad(ids, spare), mask.__array_namespace__().pad(mask, spare)


def _check_finite(finite: Array) -> None:
    if not finite:
        raise ValueError(
            "The model's logits are not finite. Its weights are not, its dtype overflows, "
            "or under jax.jit a token id or a position is out of range."
        )


def _check_prompts(layout: Layout) -> None:
    layout.check_unbroken("Generation")
    if known(layout.real) and (empty := np.flatnonzero(~np.asarray(layout.real).any(1))).size:
        raise ValueError(f"Every prompt needs a token, but row {empty[0]} is all padding.")


@functools.partial(jax.jit, static_argnames=("use_cache", "cache_dtype"))
def _generate(
    model: Decoder | EncoderDecoder,
    tokens: Array,
    real: Array,
    key: Array,
    *,
    plan: Search,
    use_cache: bool,
    cache_dtype: DTypeLike | None,
) -> tuple[Array, Array]:
    """The new tokens, and whether all logits were finite: a search makes ordinary tokens of NaN."""
    memory = None
    if isinstance(model, EncoderDecoder):
        memory = model.encode(tokens, real)
        tokens, real = jnp.full_like(tokens[:, :1], model.config.start_token), jnp.ones_like(real[:, :1])
    start = functools.partial(Cached.start, dtype=cache_dtype) if use_cache else Recomputed.start
    logits, prefix = start(model, memory, tokens, real, room=plan.steps - 1)
    memory_of_beams = beams.repeat(memory, plan.beams)

    def advance(state: tuple[Prefix, Array], token: Array) -> tuple[Array, tuple[Prefix, Array]]:
        prefix, finite = state
        logits, prefix = prefix.advance(model, memory_of_beams, token)
        return logits, (prefix, finite & jnp.isfinite(logits).all())

    state = prefix, jnp.isfinite(logits).all(1)
    if plan.beams > 1:
        new, (_, finite) = beams.search(plan, advance, logits, state)
    else:
        new, (_, finite) = one_path(plan, advance, logits, state, key)
    return new, finite.all()
