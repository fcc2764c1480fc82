"""Checks a model's arguments. Values can be checked only outside `jax.jit`; shapes and dtypes always are."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from models.config import Config
from models.layout import Layout


def known(*arrays: ArrayLike) -> bool:
    return not any(isinstance(x, jax.core.Tracer) for x in arrays)


def _array(given: ArrayLike) -> Any:
    return given if isinstance(given, Array) else np.asarray(given)


def integers(name: str, given: ArrayLike, like: Array | None = None) -> Array:
    x = _array(given)
    if x.ndim != 2 or not x.size or (like is not None and x.shape != like.shape):
        wanted = "[rows, tokens], neither of them zero" if like is None else f"{like.shape}, as the token ids have"
        raise ValueError(f"{name} must have shape {wanted}, got {x.shape}.")
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, got {x.dtype}.")
    return jax.device_put(x.astype(np.int32))


def check_indices(name: str, x: Array, count: int, layout: Layout) -> None:
    """What stands in the padding does not matter."""
    if not known(x, layout.positions):
        return
    used = np.asarray(x) if layout.segments is None else np.asarray(x)[np.asarray(layout.segments) >= 0]
    if (outside := used[(used < 0) | (used >= count)]).size:
        raise ValueError(f"{name} must be from 0 to {count - 1} for this model, got {outside[0]}.")


def tokens_and_layout(
    config: Config, ids: ArrayLike, mask: ArrayLike | None, segment_ids: ArrayLike | None, prefix: str = ""
) -> tuple[Array, Layout]:
    tokens = integers(f"{prefix}input_ids", ids)
    segments = None if segment_ids is None else integers(f"{prefix}segment_ids", segment_ids, tokens)
    layout = Layout.of(tokens, segments, None if mask is None else _mask(f"{prefix}attention_mask", mask, tokens))
    check_indices(f"{prefix}input_ids", tokens, config.vocab_size, layout)
    check_positions(config, layout.positions)
    if config.positions not in ("learned", "rotary"):
        check_unbroken(layout, f"The {config.positions} bias")
    return tokens, layout


def _mask(name: str, given: ArrayLike, tokens: Array) -> Array:
    mask = _array(given)
    if known(mask) and not np.isin(mask, (0, 1)).all():
        raise ValueError(f"{name} must be 1 for tokens and 0 for padding. Documents are numbered by segment_ids.")
    return integers(name, mask.astype(np.int32), tokens)


def longest_document(config: Config) -> int | None:
    if config.positions != "learned":
        return None
    return config.max_positions - (0 if config.padding_token is None else config.padding_token + 1)


def check_positions(config: Config, positions: ArrayLike) -> None:
    limit = longest_document(config)
    if limit is not None and known(positions) and (longest := np.asarray(positions).max() + 1) > limit:
        raise ValueError(f"This model has positions for {limit} tokens, but a document needs {longest}.")


def check_unbroken(layout: Layout, who: str) -> None:
    if layout.segments is None or not known(layout.segments, layout.positions):
        return
    segments, positions = np.asarray(layout.segments), np.asarray(layout.positions)
    if (resumed := (segments[:, 1:] != segments[:, :-1]) & (positions[:, 1:] > 0)).any():
        row, column = np.argwhere(resumed)[0]
        raise ValueError(
            f"{who} needs each document's tokens side by side, but in row {row} one resumes at column {column + 1}."
        )
