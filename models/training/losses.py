"""What training lowers. A negative label, such as transformers' -100, is ignored."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from ..architectures import Architecture, Decoder, Encoder, EncoderDecoder, inputs
from ..layers import heads
from ..layers.layout import Layout
from ..text import IGNORED

type Batch = Mapping[str, ArrayLike]


def loss(model: Architecture, batch: Batch, key: Array | None = None) -> Array:
    """The mean cross-entropy over the batch's `labels`, or without them over each next token of a document.

    With a `key`, the model's attention dropout applies.
    """
    arguments = {name: x for name, x in batch.items() if name != "labels"}
    run = model.run(**arguments, dropout_key=key)["encoder" if isinstance(model, Encoder) else "decoder"]
    labels = checked_labels(model, batch, run.layout)
    if labels is None:
        tokens = jnp.asarray(batch["decoder_input_ids" if isinstance(model, EncoderDecoder) else "input_ids"])
        return next_token_loss(model.logits(run.hidden), tokens, run.layout.documents)
    if isinstance(model, Decoder):  # As in transformers, a decoder alone takes labels that are not yet shifted.
        return next_token_loss(model.logits(run.hidden), labels, run.layout.documents)
    if isinstance(model, Encoder) and model.config.labels:
        logits = model.classify(heads.pool(run.hidden, run.layout, model.config.head.pooling))
        if model.config.labels == 1:  # A reranker's one logit is that of class 1 against class 0.
            logits = jnp.concatenate([jnp.zeros_like(logits), logits], axis=-1)
    else:
        logits = model.logits(run.hidden)
    return _cross_entropy(logits, jnp.where(run.layout.real, labels, IGNORED))


def checked_labels(model: Architecture, batch: Batch, layout: Layout) -> Array | None:
    """One for each token of `layout`. The class of a row's one document goes to its first token."""
    config, given = model.config, batch.get("labels")
    if isinstance(model, Encoder) and (given is None or not (config.labels or config.masked_head)):
        raise ValueError(
            "Training needs a decoder, or for an encoder both labels in each batch and a head: "
            "that of a ...ForMaskedLM checkpoint, or one from with_classifier."
        )
    if given is None:
        return None
    if config.labels and (classes := inputs.as_array("labels", given)).ndim == 1:
        if batch.get("segment_ids") is not None or len(classes) != len(layout.positions):
            raise ValueError(
                f"labels must have a class for each of {len(layout.positions)} rows, or with segment_ids the shape "
                f"of the token ids and a class at each document's first token, got shape {classes.shape}."
            )
        labels = jnp.where(layout.positions == 0, inputs.integers("labels", classes[:, np.newaxis]), IGNORED)
    else:
        labels = inputs.integers("labels", given, like=layout.positions)
    count = max(config.labels, 2) if config.labels else config.vocab_size
    inputs.check_indices("labels", jnp.maximum(labels, 0), count, layout)
    return labels


@jax.jit
def next_token_loss(logits: Array, tokens: Array, documents: Array) -> Array:
    # The labels move rather than the logits, which are by far the largest array.
    following = jnp.pad(documents[:, 1:], ((0, 0), (0, 1)), constant_values=-1)
    counted = (following == documents) & (documents >= 0)
    return _cross_entropy(logits, jnp.where(counted, jnp.roll(tokens, -1, axis=1), IGNORED))


@jax.jit
def _cross_entropy(logits: Array, labels: Array) -> Array:
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(labels, 0))
    return jnp.where(labels >= 0, losses, 0).sum() / jnp.maximum((labels >= 0).sum(), 1)
