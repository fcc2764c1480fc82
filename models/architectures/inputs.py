"""Checks a model's arguments: their shapes and dtypes always, and most values only outside `jax.jit`."""

from typing import TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ..config import Config
from ..layers.layout import Layout
from ..tracing import known


class Arguments(TypedDict, total=False):
    """What every architecture takes by keyword."""

    segment_ids: ArrayLike | None
    dropout_key: ArrayLike | None


def as_array(name: str, given: ArrayLike) -> Array | np.ndarray:
    if isinstance(given, list | tuple) and len({np.shape(row) for row in given}) > 1:
        raise ValueError(f"The rows of {name} differ in length. models.text.pad pads them and gives their mask.")
    return given if isinstance(given, Array) else np.asarray(given)


def integers(name: str, given: ArrayLike, *, like: Array | None = None) -> Array:
    """As int32. Under `jax.jit`, what does not fit becomes negative."""
    x = as_array(name, given)
    if x.ndim != 2 or not x.size or (like is not None and x.shape != like.shape):
        wanted = "[rows, tokens], neither of them zero" if like is None else f"{like.shape}, as the token ids have"
        raise ValueError(f"{name} must have shape {wanted}, got {x.shape}.")
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, got {x.dtype}.")
    narrow = x.astype(np.int32)
    if np.can_cast(x.dtype, np.int32):
        return jax.device_put(narrow)
    if not known(x):
        return jnp.where(narrow.astype(x.dtype) == x, narrow, -1)
    if (wide := np.asarray(x)[np.asarray(x) != np.asarray(narrow)]).size:
        raise ValueError(f"{name} must fit in int32, got {wide[0]}.")
    return jax.device_put(narrow)


def check_indices(name: str, x: Array, count: int, layout: Layout) -> None:
    """What stands in the padding does not matter."""
    if not known(x, layout.positions):
        return
    used = np.asarray(x) if layout.segments is None else np.asarray(x)[np.asarray(layout.segments) >= 0]
    if (outside := used[(used < 0) | (used >= count)]).size:
        raise ValueError(f"{name} must be from 0 to {count - 1} for this model, got {outside[0]}.")


def tokens_and_layout(
    config: Config, ids: ArrayLike, *, mask: ArrayLike | None, segment_ids: ArrayLike | None = None, prefix: str = ""
) -> tuple[Array, Layout]:
    tokens = integers(f"{prefix}input_ids", ids)
    segments = None if segment_ids is None else _segments(f"{prefix}segment_ids", segment_ids, tokens)
    real = None if mask is None else _mask(f"{prefix}attention_mask", mask, tokens)
    layout = Layout.of(tokens, segments=segments, mask=real)
    check_indices(f"{prefix}input_ids", tokens, config.vocab_size, layout)
    check_positions(config, layout.positions)
    if config.positions not in ("learned", "rotary"):
        layout.check_unbroken(f"The {config.positions} bias")
    if config.sliding:
        layout.check_unbroken("A sliding window")
    return tokens, layout


def _segments(name: str, given: ArrayLike, tokens: Array) -> Array:
    ids = as_array(name, given)
    segments = integers(name, ids, like=tokens)
    if not (known(ids) or np.can_cast(ids.dtype, np.int32)):  # A large id would pass for padding.
        raise TypeError(f"Under jax.jit, {name} must be int32 or narrower, got {ids.dtype}.")
    return segments


def _mask(name: str, given: ArrayLike, tokens: Array) -> Array:
    mask = as_array(name, given)
    if known(mask) and not np.isin(mask, (0, 1)).all():
        raise ValueError(f"{name} must be 1 for tokens and 0 for padding. Documents are numbered by segment_ids.")
    if not known(mask) and jnp.issubdtype(mask.dtype, jnp.floating):  # An additive mask would be read inside out.
        raise TypeError(f"Under jax.jit, {name} must hold booleans or integers, 1 for tokens, got {mask.dtype}.")
    return integers(name, mask.astype(np.int32), like=tokens)


def longest_document(config: Config) -> int | None:
    if not config.learned_positions:
        return None
    return config.max_positions - (0 if config.padding_token is None else config.padding_token + 1)


def check_positions(config: Config, positions: ArrayLike) -> None:
    limit = longest_document(config)
    if limit is not None and known(positions) and (longest := np.asarray(positions).max() + 1) > limit:
        raise ValueError(f"This model has positions for {limit} tokens, but a document needs {longest}.")
