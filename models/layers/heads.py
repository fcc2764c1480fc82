"""What an encoder may have on top: a classifier of documents, or a predictor of masked tokens."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from ..config import ACTIVATIONS, Config
from . import parts
from .layout import Layout, first_columns


class TokenOutput(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.embedding = None if config.tied else parts.table(config, config.vocab_size, rngs).embedding
        self.bias = nnx.Param(jnp.zeros(config.vocab_size, config.param_dtype)) if config.head.token_bias else None


class Heads(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.config, width, head = config, config.width, config.head
        pools = config.pooler or (config.labels and not head.normed_classifier)
        transforms = config.masked_head or (config.labels and head.normed_classifier)
        self.pooler = parts.linear(config, width, width, rngs, bias=True) if pools else None
        self.dense = parts.linear(config, width, width, rngs, bias=head.dense_bias) if transforms else None
        self.norm = parts.norm(config, rngs) if transforms else None
        self.classifier = parts.linear(config, width, config.labels, rngs, bias=True) if config.labels else None
        self.output = TokenOutput(config, rngs) if config.masked_head else None

    @jax.jit
    def class_logits(self, pooled: Array) -> Array:
        if not self.classifier:
            raise ValueError("This encoder has no classification head. with_classifier gives it a new one.")
        features = jnp.tanh(self.pooler(pooled)) if self.pooler else self._transform(pooled)
        return self.classifier(features).astype(jnp.float32)

    @jax.jit
    def token_logits(self, hidden: Array, tokens: nnx.Embed) -> Array:
        if not self.output:
            raise ValueError("This encoder has no head for masked tokens. Load a ...ForMaskedLM checkpoint.")
        table = tokens.embedding if self.output.embedding is None else self.output.embedding
        logits = parts.token_logits(self.config, self._transform(hidden), table[...])
        return logits if self.output.bias is None else logits + self.output.bias[...]

    def _transform(self, x: Array) -> Array:
        assert self.dense is not None
        assert self.norm is not None
        return self.norm(ACTIVATIONS[self.config.head.activation](self.dense(x))).astype(self.config.dtype)


def pool(hidden: Array, layout: Layout, pooling: str) -> Array:
    """In the place of each token, its document's first hidden state or their mean."""

    def of_row(hidden: Array, firsts: Array) -> Array:
        if pooling == "cls":
            return hidden[firsts]
        sums = jnp.zeros_like(hidden, jnp.float32).at[firsts].add(hidden)
        counts = jnp.zeros_like(firsts).at[firsts].add(1)
        return (sums[firsts] / counts[firsts, None]).astype(hidden.dtype)

    return parts.by_rows(jax.vmap(of_row), hidden, first_columns(layout.documents))
