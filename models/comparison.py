"""Where two models that should agree begin to differ."""

from typing import Any

import numpy as np

from models.architectures import Decoder, Encoder, EncoderDecoder
from models.base import LanguageModel

type AnyModel = Encoder | Decoder | EncoderDecoder


def layer_outputs(model: AnyModel, **batch: Any) -> dict[str, np.ndarray]:
    """What each layer makes of the real tokens, as `[tokens, features]`, in the order of the computation."""
    outputs: dict[str, np.ndarray] = {}
    for side, run in model.run(**batch).items():
        stages = {"embeddings": run.states[0], **{f"layer {i}": x for i, x in enumerate(run.states[1:])}}
        stages["output"] = run.hidden
        if side == "decoder" and isinstance(model, LanguageModel):
            stages["logits"] = model.logits(run.hidden)
        real = np.asarray(run.layout.real)
        outputs |= {f"{side} {name}": np.asarray(x, np.float32)[real] for name, x in stages.items()}
    return outputs


def compare(model: AnyModel, baseline: AnyModel, **batch: Any) -> dict[str, float]:
    """For each layer, the largest error of any token as a share of that token's largest value in the baseline.

    Token by token, because trained models keep huge values in a few tokens, which would hide the others.
    """
    ours, theirs = layer_outputs(model, **batch), layer_outputs(baseline, **batch)
    tiny = np.finfo(np.float32).tiny
    return {name: float((abs(ours[name] - x).max(1) / abs(x).max(1).clip(tiny)).max()) for name, x in theirs.items()}
