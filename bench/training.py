"""Whole training steps of the models, with only the attention function changed."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bench.workloads import Workload

VOCABULARY = 8192


@dataclasses.dataclass(frozen=True)
class TrainingStep(Workload):
    """A Llama on packed rows, or with `bias="t5"` a T5. The optimiser is AdamW on float32 weights."""

    layers: int = 2

    def inputs(self) -> dict[str, Any]:
        import optax
        from flax import nnx

        import models

        width = self.heads * self.size
        sizes = {"vocab_size": VOCABULARY, "width": width, "mlp_width": 4 * width, "layers": self.layers}
        settings: dict[str, Any] = sizes | {"heads": self.heads, "head_size": self.size, "dtype": self.dtype}
        tokens = np.random.default_rng(0).integers(VOCABULARY, size=(2, self.batch, self.tokens), dtype=np.int32)
        if self.bias == "t5":
            build: Any = lambda: models.EncoderDecoder(models.Config.t5(**settings), rngs=nnx.Rngs(0))  # noqa: E731
            batch = {"input_ids": tokens[0], "decoder_input_ids": tokens[1]}
        else:
            build = lambda: models.Decoder(models.Config(**settings, kv_heads=self.key_heads), rngs=nnx.Rngs(0))  # noqa: E731
            batch = {"input_ids": tokens[0], "segment_ids": self.segments}
        model = jax.jit(build)()
        return {"model": model, "state": jax.jit(optax.adamw(1e-3).init)(model), "batch": jax.device_put(batch)}

    def step(self, attention: Callable[..., Any]) -> Callable[[Any], tuple[dict[str, Array], Any]]:
        import optax

        from models import training

        def attention_fn(*tensors: Array, implementation: None = None, **options: Any) -> Array:
            return attention(*tensors, **options)

        def run(x: Any) -> tuple[dict[str, Array], Any]:
            loss, gradients = jax.value_and_grad(
                lambda m: training.loss(m.replace(attention_fn=attention_fn), x["batch"])
            )(x["model"])
            updates, state = optax.adamw(1e-3).update(gradients, x["state"], x["model"])
            norms = jnp.stack([jnp.linalg.norm(g.ravel()) for g in jax.tree.leaves(gradients)])
            return {"loss": loss, "gradient norms": norms}, (optax.apply_updates(x["model"], updates), state)

        return run

    def useful_work(self) -> tuple[float, str]:
        return self.batch * self.tokens / 1e3, "ktokens/s"


STEPS = [
    TrainingStep("step-decoder", 2, 8192, 16, 128, 4, target=1, causal=True, documents=600),
    TrainingStep("step-t5", 8, 2048, 12, 64, target=1, bias="t5"),
]
