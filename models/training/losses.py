"""What training lowers."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from ..architectures import Decoder, EncoderDecoder

type Trainable = Decoder | EncoderDecoder
type Batch = Mapping[str, ArrayLike]


def loss(model: Trainable, batch: Batch) -> Array:
    """The mean cross-entropy of every token that directly follows another of its document."""
    run = model.run(**batch)["decoder"]
    tokens = jnp.asarray(batch["decoder_input_ids" if isinstance(model, EncoderDecoder) else "input_ids"])
    return next_token_loss(model.logits(run.hidden), tokens, run.layout.documents)


@jax.jit
def next_token_loss(logits: Array, tokens: Array, documents: Array) -> Array:
    # The labels move rather than the logits, which are by far the largest array.
    following = jnp.pad(documents[:, 1:], ((0, 0), (0, 1)), constant_values=-1)
    counted = (following == documents) & (documents >= 0)
    labels = jnp.where(counted, jnp.roll(tokens, -1, axis=1), 0)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return jnp.where(counted, losses, 0).sum() / jnp.maximum(counted.sum(), 1)
