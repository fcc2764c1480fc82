"""Where two models that should agree begin to differ."""

import numpy as np
from jax.typing import ArrayLike

from .architectures import Architecture
from .architectures.base import LanguageModel


def layer_outputs(model: Architecture, **batch: ArrayLike) -> dict[str, np.ndarray]:
    """What each layer makes of the real tokens, as `[tokens, features]`, in the order of the computation."""
    outputs: dict[str, np.ndarray] = {}
    for side, run in model.run(**batch).items():
        blocks = {f"layer {i}": x for i, x in enumerate(run.states)}
        stages = {"embeddings": run.embedded, **blocks, "output": run.hidden}
        if side == "decoder" and isinstance(model, LanguageModel):
            stages["logits"] = model.logits(run.hidden)
        real = np.asarray(run.layout.real)
        outputs |= {f"{side} {name}": np.asarray(x, np.float32)[real] for name, x in stages.items()}
    return outputs


def compare(model: Architecture, baseline: Architecture, **batch: ArrayLike) -> dict[str, float]:
    """For each layer, the largest error of any token as a share of that token's largest value in the baseline.

    Token by token, because trained models keep huge values in a few tokens, which would hide the others.
    """
    ours, theirs = layer_outputs(model, **batch), layer_outputs(baseline, **batch)
    tiny = np.finfo(np.float32).tiny
    return {name: float((abs(ours[name] - x).max(1) / abs(x).max(1).clip(tiny)).max()) for name, x in theirs.items()}
