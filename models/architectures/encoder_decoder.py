"""An encoder of sources, and a decoder of targets that reads it."""

from typing import Required, Unpack

from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from ..config import Config
from ..layers.stack import Memory, Run, Stack, subkey
from . import inputs
from .base import LanguageModel


class EncoderDecoderArguments(inputs.Arguments, total=False):
    decoder_input_ids: Required[ArrayLike]
    decoder_attention_mask: ArrayLike | None
    decoder_segment_ids: ArrayLike | None


class EncoderDecoder(LanguageModel):
    def __init__(self, config: Config, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs=rngs)
        self.encoder = Stack(config, config.layers, rngs, causal=False)
        self.decoder = Stack(config, config.decoder_layers or config.layers, rngs, causal=True, cross=True)

    def __call__(
        self, input_ids: ArrayLike, attention_mask: ArrayLike | None = None, **more: Unpack[EncoderDecoderArguments]
    ) -> Array:
        """The decoder's logits, `[B, T, vocab]`."""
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
        dropout_key: ArrayLike | None = None,
    ) -> dict[str, Run]:
        """A target reads the source that has its segment id."""
        if (segment_ids is None) != (decoder_segment_ids is None):
            raise ValueError("Give segment_ids and decoder_segment_ids together: they pair targets with sources.")
        source = self._encode(
            input_ids, mask=attention_mask, segment_ids=segment_ids, dropout_key=subkey(dropout_key, 0)
        )
        tokens, layout = inputs.tokens_and_layout(
            self.config,
            decoder_input_ids,
            mask=decoder_attention_mask,
            segment_ids=decoder_segment_ids,
            prefix="decoder_",
        )
        if len(tokens) != len(source.hidden):
            raise ValueError(f"input_ids has {len(source.hidden)} rows, but decoder_input_ids has {len(tokens)}.")
        target = self.decode(tokens, layout, memory=self.decoder.remember(source), dropout_key=subkey(dropout_key, 1))
        return {"encoder": source, "decoder": target}

    def encode(self, input_ids: ArrayLike, attention_mask: ArrayLike | None = None) -> Memory:
        """The `memory` for `extend`."""
        return self.decoder.remember(self._encode(input_ids, mask=attention_mask))

    def _encode(
        self,
        ids: ArrayLike,
        *,
        mask: ArrayLike | None,
        segment_ids: ArrayLike | None = None,
        dropout_key: ArrayLike | None = None,
    ) -> Run:
        tokens, layout = inputs.tokens_and_layout(self.config, ids, mask=mask, segment_ids=segment_ids)
        return self.encoder(self.embeddings(tokens, layout), layout, dropout_key=dropout_key)
