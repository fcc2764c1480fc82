"""Checks a model's arguments. Values can be checked only outside `jax.jit`; shapes and dtypes always are."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from models.config import Config
from models.layout import Layout


def known(*arrays: Array) -> bool:
    return not any(isinstance(x, jax.core.Tracer) for x in arrays)


def integers(name: str, given: ArrayLike, like: Array | None = None) -> Array:
    x = jnp.asarray(given)
    if x.ndim != 2 or not x.size or (like is not None and x.shape != like.shape):
        wanted = "[rows, tokens], neither of them zero" if like is None else f"{like.shape}, as the token ids have"
        raise ValueError(f"{name} must have shape {wanted}, got {x.shape}.")
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, got {x.dtype}.")
    return x.astype(jnp.int32)


def indices(name: str, x: Array, count: int, layout: Layout) -> Array:
    """Rows of a table of `count`. What stands in the padding does not matter."""
    x = jnp.where(layout.real, x, 0)
    if known(x) and (outside := np.extract((np.asarray(x) < 0) | (np.asarray(x) >= count), x)).size:
        raise ValueError(f"{name} must be from 0 to {count - 1} for this model, got {outside[0]}.")
    return x


def tokens_and_layout(
    config: Config, ids: ArrayLike, mask: ArrayLike | None, segment_ids: ArrayLike | None, prefix: str = ""
) -> tuple[Array, Layout]:
    tokens = integers(f"{prefix}input_ids", ids)
    segments = None if segment_ids is None else integers(f"{prefix}segment_ids", segment_ids, tokens)
    if mask is not None:
        real = _mask(f"{prefix}attention_mask", jnp.asarray(mask), tokens)
        segments = jnp.where(real, 0 if segments is None else segments, -1)
    layout = Layout.of(tokens, segments)
    if config.positions == "learned":
        check_length(config, layout.positions + 1)
    elif config.positions != "rotary":
        check_unbroken(layout, f"The {config.positions} bias")
    return indices(f"{prefix}input_ids", tokens, config.vocab_size, layout), layout


def _mask(name: str, mask: Array, tokens: Array) -> Array:
    if known(mask) and not np.isin(mask, (0, 1)).all():
        raise ValueError(f"{name} must be 1 for tokens and 0 for padding. Documents are numbered by segment_ids.")
    return integers(name, mask.astype(jnp.int32), tokens) != 0


def longest_document(config: Config) -> int | None:
    if config.positions != "learned":
        return None
    return config.max_positions - (0 if config.padding_token is None else config.padding_token + 1)


def check_length(config: Config, lengths: Array) -> None:
    limit = longest_document(config)
    if limit is not None and known(lengths) and (longest := np.asarray(lengths).max()) > limit:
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
