"""Whole training steps, with only the attention function changed. The optimiser is AdamW on float32 weights."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bench.workload import Attention, Step, Workload, normal

if TYPE_CHECKING:
    from flax import linen

VOCABULARY = 8192


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingStep(Workload):
    """A Llama on packed rows, or with `bias="t5"` a T5."""

    layers: int = 2

    @property
    def width(self) -> int:
        return self.heads * self.size

    def model_and_batch(self) -> tuple[object, dict[str, Array]]:
        from flax import nnx

        import models

        sizes = {"vocab_size": VOCABULARY, "width": self.width, "mlp_width": 4 * self.width, "layers": self.layers}
        settings: dict[str, Any] = sizes | {"heads": self.heads, "head_size": self.size, "dtype": self.dtype}
        tokens = np.random.default_rng(0).integers(VOCABULARY, size=(2, self.batch, self.tokens), dtype=np.int32)
        if self.bias == "t5":
            t5 = jax.jit(lambda: models.EncoderDecoder(models.Config.t5(**settings), rngs=nnx.Rngs(0)))()
            return t5, jax.device_put({"input_ids": tokens[0], "decoder_input_ids": tokens[1]})
        llama = jax.jit(lambda: models.Decoder(models.Config(**settings, kv_heads=self.key_heads), rngs=nnx.Rngs(0)))()
        return llama, jax.device_put({"input_ids": tokens[0], "segment_ids": self.segments})

    def loss(self, attention: Attention) -> Callable[..., Array]:
        """A function of the model and the batch."""
        from models import training

        def attention_fn(*tensors: Array, implementation: None = None, **options: object) -> object:
            return attention(*tensors, **options)

        return lambda model, batch: training.loss(model.replace(attention_fn=attention_fn), batch)

    def inputs(self) -> dict[str, Any]:
        import optax

        model, batch = self.model_and_batch()
        return {"model": model, "state": jax.jit(optax.adamw(1e-3).init)(model), "batch": batch}

    def step(self, attention: Attention) -> Step:
        import optax

        def run(x: dict[str, Array]) -> tuple[dict[str, Array], object]:
            loss, gradients = jax.value_and_grad(self.loss(attention))(x["model"], x["batch"])
            updates, state = optax.adamw(1e-3).update(gradients, x["state"], x["model"])
            norms = jnp.stack([jnp.linalg.norm(g.ravel()) for g in jax.tree.leaves(gradients)])
            return {"loss": loss, "gradient norms": norms}, (optax.apply_updates(x["model"], updates), state)

        return run

    def useful_work(self) -> tuple[float, str]:
        return self.batch * self.tokens / 1e3, "ktokens/s"


class FlaxEncoderStep(TrainingStep):
    """A pre-norm encoder of Linen's layers with their default settings, and so in float32."""

    def encoder(self, attention_fn: Callable) -> "linen.Module":
        from flax import linen

        layers, heads, width = self.layers, self.heads, self.width

        class Encoder(linen.Module):
            @linen.compact
            def __call__(self, x: Array) -> Array:
                for _ in range(layers):
                    attention = linen.MultiHeadDotProductAttention(heads, attention_fn=attention_fn)
                    x += attention(linen.LayerNorm()(x))
                    x += linen.Dense(width)(linen.gelu(linen.Dense(4 * width)(linen.LayerNorm()(x))))
                return x

        return Encoder()

    def model_and_batch(self) -> tuple[object, dict[str, Array]]:
        shape = self.batch, self.tokens, self.width
        batch = {"inputs": normal(0, shape, "float32"), "targets": normal(1, shape, "float32")}
        init = jax.jit(self.encoder(lambda query, key, value: value).init)
        return init(jax.random.key(0), batch["inputs"][:1, :1]), batch

    def loss(self, attention: Attention) -> Callable[..., Array]:
        apply = jax.jit(self.encoder(lambda query, key, value: attention(query, key, value)).apply)
        return lambda weights, batch: jnp.square(apply(weights, batch["inputs"]) - batch["targets"]).mean()


STEPS = [
    TrainingStep(
        "step-decoder", batch=2, tokens=8192, heads=16, size=128, key_heads=4, causal=True, documents=600, target=1
    ),
    TrainingStep("step-t5", batch=8, tokens=2048, heads=12, size=64, bias="t5", target=1),
    FlaxEncoderStep("step-flax-float32", batch=32, tokens=1024, heads=12, size=64, dtype="float32", target=1),
]
