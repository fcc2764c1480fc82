"""An encoder: every token sees its whole document."""

import dataclasses
from typing import Self, Unpack

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from ..config import Config
from ..layers.heads import Heads
from ..layers.stack import Run, Stack
from . import inputs
from .base import Model


class EncoderArguments(inputs.Arguments, total=False):
    token_type_ids: ArrayLike | None


class Encoder(Model):
    def __init__(self, config: Config, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs=rngs)
        self.encoder = Stack(config, config.layers, rngs, causal=False)
        self.heads = Heads(config, rngs)

    def __call__(
        self, input_ids: ArrayLike, attention_mask: ArrayLike | None = None, **more: Unpack[EncoderArguments]
    ) -> Array:
        """The last hidden states, `[B, T, width]`."""
        return self.run(input_ids, attention_mask, **more)["encoder"].hidden

    def run(
        self,
        input_ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        *,
        segment_ids: ArrayLike | None = None,
        token_type_ids: ArrayLike | None = None,
        dropout_key: ArrayLike | None = None,
    ) -> dict[str, Run]:
        tokens, layout = inputs.tokens_and_layout(self.config, input_ids, mask=attention_mask, segment_ids=segment_ids)
        types = None
        if token_type_ids is not None:
            types = inputs.integers("token_type_ids", token_type_ids, like=tokens)
            inputs.check_indices("token_type_ids", types, max(self.config.token_types, 1), layout)
        return {"encoder": self.encoder(self.embeddings(tokens, layout, types), layout, dropout_key=dropout_key)}

    def logits(self, hidden: ArrayLike) -> Array:
        """The logits of masked tokens, `[..., vocab]`, from their hidden states."""
        return self.heads.token_logits(jnp.asarray(hidden), self.embeddings.tokens)

    def classify(self, pooled: ArrayLike) -> Array:
        """Logits `[..., labels]`, from each document's first hidden state or their mean: see `config.head.pooling`."""
        return self.heads.class_logits(jnp.asarray(pooled))

    def with_classifier(self, labels: int, *, rngs: nnx.Rngs) -> Self:
        """The same encoder under a new, untrained classifier of `labels` classes, in place of the heads it has."""
        if labels < 1:
            raise ValueError(f"labels must be at least 1, got {labels}.")
        config = dataclasses.replace(self.config, labels=labels, masked_head=False, pooler=False)
        model = self.abstract(config)
        model.source, model.heads = self.source, Heads(config, rngs)
        classifier, trained = model.heads.classifier, dict(jax.tree.leaves_with_path(self))
        model = jax.tree.map_with_path(trained.get, model)
        model.heads.classifier = classifier
        return model
