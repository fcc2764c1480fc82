"""A decoder: every token sees those before it in its document."""

from typing import Unpack

from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from ..config import Config
from ..layers.stack import Run, Stack
from . import inputs
from .base import LanguageModel


class Decoder(LanguageModel):
    def __init__(self, config: Config, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs=rngs)
        self.decoder = Stack(config, config.layers, rngs, causal=True)

    def __call__(
        self, input_ids: ArrayLike, attention_mask: ArrayLike | None = None, **more: Unpack[inputs.Arguments]
    ) -> Array:
        """Logits, `[B, T, vocab]`."""
        return self.logits(self.run(input_ids, attention_mask, **more)["decoder"].hidden)

    def run(
        self,
        input_ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        *,
        segment_ids: ArrayLike | None = None,
        dropout_key: ArrayLike | None = None,
    ) -> dict[str, Run]:
        tokens, layout = inputs.tokens_and_layout(self.config, input_ids, mask=attention_mask, segment_ids=segment_ids)
        return {"decoder": self.decode(tokens, layout, dropout_key=dropout_key)}
