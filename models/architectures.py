"""The three architectures.

Token ids are `[rows, tokens]`. An `attention_mask` is 1 for tokens and 0 for padding, on either side. `segment_ids`
number the documents packed into a row, and are negative for padding. Outputs are zero in the padding.
"""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from models import inputs, parts
from models.base import LanguageModel, Model
from models.config import Config
from models.stack import Memory, Run, Stack


class Encoder(Model):
    def __init__(self, config: Config, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs=rngs)
        self.encoder = Stack(config, config.layers, rngs, causal=False)
        self.pooler = parts.linear(config, config.width, config.width, True, rngs) if config.labels else None
        self.classifier = parts.linear(config, config.width, config.labels, True, rngs) if config.labels else None

    def __call__(self, input_ids: ArrayLike, attention_mask: ArrayLike | None = None, **more: Any) -> Array:
        """The last hidden states, `[B, T, width]`. Takes the arguments of `run`."""
        return self.run(input_ids, attention_mask, **more)["encoder"].hidden

    def run(
        self,
        input_ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        *,
        segment_ids: ArrayLike | None = None,
        token_type_ids: ArrayLike | None = None,
    ) -> dict[str, Run]:
        tokens, layout = inputs.tokens_and_layout(self.config, input_ids, attention_mask, segment_ids)
        types = None
        if token_type_ids is not None:
            types = inputs.integers("token_type_ids", token_type_ids, tokens)
            inputs.check_indices("token_type_ids", types, max(self.config.token_types, 1), layout)
        return {"encoder": self.encoder(self.embeddings(tokens, layout, types), layout)}

    def classify(self, first_hidden: ArrayLike) -> Array:
        """The reranking head: logits `[..., labels]` from the hidden state of each document's first token."""
        if not (self.pooler and self.classifier):
            raise ValueError("This encoder has no classification head. Load a ...ForSequenceClassification checkpoint.")
        return self.classifier(jnp.tanh(self.pooler(jnp.asarray(first_hidden)))).astype(jnp.float32)


class Decoder(LanguageModel):
    def __init__(self, config: Config, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs=rngs)
        self.decoder = Stack(config, config.layers, rngs, causal=True)

    def __call__(self, input_ids: ArrayLike, attention_mask: ArrayLike | None = None, **more: Any) -> Array:
        """Logits, `[B, T, vocab]`. Takes the arguments of `run`."""
        return self.logits(self.run(input_ids, attention_mask, **more)["decoder"].hidden)

    def run(
        self, input_ids: ArrayLike, attention_mask: ArrayLike | None = None, *, segment_ids: ArrayLike | None = None
    ) -> dict[str, Run]:
        return {"decoder": self.decode(*inputs.tokens_and_layout(self.config, input_ids, attention_mask, segment_ids))}


class EncoderDecoder(LanguageModel):
    def __init__(self, config: Config, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs=rngs)
        self.encoder = Stack(config, config.layers, rngs, causal=False)
        self.decoder = Stack(config, config.decoder_layers or config.layers, rngs, causal=True, cross=True)

    def __call__(self, input_ids: ArrayLike, attention_mask: ArrayLike | None = None, **more: Any) -> Array:
        """The decoder's logits, `[B, T, vocab]`. Takes the arguments of `run`."""
        return self.logits(self.run(input_ids, attention_mask, **more)["decoder"].hidden)

    def run(
        self,
        input_ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        *,
        decoder_input_ids: ArrayLike,
        decoder_attention_mask: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        decoder_segment_ids: ArrayLike | None = None,
    ) -> dict[str, Run]:
        """A target reads the source that has its segment id."""
        if (segment_ids is None) != (decoder_segment_ids is None):
            raise ValueError("Give segment_ids and decoder_segment_ids together: they pair targets with sources.")
        source = self._encode(input_ids, attention_mask, segment_ids)
        tokens, layout = inputs.tokens_and_layout(
            self.config, decoder_input_ids, decoder_attention_mask, decoder_segment_ids, "decoder_"
        )
        if len(tokens) != len(source.hidden):
            raise ValueError(f"input_ids has {len(source.hidden)} rows, but decoder_input_ids has {len(tokens)}.")
        return {"encoder": source, "decoder": self.decode(tokens, layout, memory=self.decoder.remember(source))}

    def encode(self, input_ids: ArrayLike, attention_mask: ArrayLike | None = None) -> Memory:
        """The `memory` for `extend`."""
        return self.decoder.remember(self._encode(input_ids, attention_mask, None))

    def _encode(self, ids: ArrayLike, mask: ArrayLike | None, segment_ids: ArrayLike | None) -> Run:
        tokens, layout = inputs.tokens_and_layout(self.config, ids, mask, segment_ids)
        return self.encoder(self.embeddings(tokens, layout), layout)
