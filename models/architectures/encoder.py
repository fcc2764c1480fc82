"""An encoder: every token sees its whole document."""

from typing import Unpack

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from ..config import Config
from ..layers import parts
from ..layers.stack import Run, Stack
from . import inputs
from .base import Model


class EncoderArguments(inputs.Arguments, total=False):
    token_type_ids: ArrayLike | None


class Encoder(Model):
    def __init__(self, config: Config, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs=rngs)
        self.encoder = Stack(config, config.layers, rngs, causal=False)
        self.pooler = parts.linear(config, config.width, config.width, rngs, bias=True) if config.labels else None
        self.classifier = parts.linear(config, config.width, config.labels, rngs, bias=True) if config.labels else None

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
    ) -> dict[str, Run]:
        tokens, layout = inputs.tokens_and_layout(self.config, input_ids, mask=attention_mask, segment_ids=segment_ids)
        types = None
        if token_type_ids is not None:
            types = inputs.integers("token_type_ids", token_type_ids, like=tokens)
            inputs.check_indices("token_type_ids", types, max(self.config.token_types, 1), layout)
        return {"encoder": self.encoder(self.embeddings(tokens, layout, types), layout)}

    def classify(self, first_hidden: ArrayLike) -> Array:
        """The reranking head: logits `[..., labels]` from the hidden state of each document's first token."""
        if not (self.pooler and self.classifier):
            raise ValueError("This encoder has no classification head. Load a ...ForSequenceClassification checkpoint.")
        return self.classifier(jnp.tanh(self.pooler(jnp.asarray(first_hidden)))).astype(jnp.float32)
