"""The fixtures that `write_fixtures.py` made, and the ways to lay their documents out in a batch."""

import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import load_file

import models
from models import comparison, families, text
from models.families.settings import Settings
from models.hub import weights
from models.training import losses
from tests.models.helpers import flax_attention, unfused_attention

FOLDER = Path(__file__).parent / "fixtures"
TINY = sorted(path.name for path in FOLDER.iterdir() if path.is_dir())
REAL = json.loads((FOLDER / "real.json").read_text())
TOLERANCE = 1e-4


@functools.cache
def load(name, implementation="xla", dtype="float32"):
    return models.load(FOLDER / name, dtype=dtype, param_dtype="float32", implementation=implementation)


def dense(model):
    return model.replace(implementation=None, attention_fn=flax_attention)


def unfused(model):
    return model.replace(implementation=None, attention_fn=unfused_attention)


def expected(name):
    return load_file(FOLDER / name / "expected.safetensors")


def expected_gradients(name):
    """As a model, through the mapping that the outputs have already checked."""
    family = families.identify(Settings(json.loads((FOLDER / name / "config.json").read_text())))
    return weights.assemble(family, load(name).config, load_file(FOLDER / name / "gradients.safetensors"))


def documents(name):
    return json.loads((FOLDER / name / "documents.json").read_text())


def _batch(documents, arrange):
    batch = {}
    for name, rows in documents.items():
        arranged = arrange(rows)
        batch[name] = arranged.pop("input_ids")
        batch |= {name.removesuffix("input_ids") + key: x for key, x in arranged.items() if "input_ids" in name}
    return batch


def padded(documents, left=False):
    return _batch(documents, lambda rows: text.pad(rows, left=left))


def packed(documents):
    """One row of an odd length, with padding at its end."""
    return _batch(documents, lambda rows: text.pack(rows, sum(map(len, rows)) + 1 | 1))


def real_tokens(batch):
    side = "decoder_" if "decoder_input_ids" in batch else ""
    if f"{side}segment_ids" in batch:
        return batch[f"{side}segment_ids"] >= 0
    return batch.get(f"{side}attention_mask", np.ones(batch[f"{side}input_ids"].shape, bool))


def output(model, batch):
    """The documents' tokens one after another, as the fixtures hold them."""
    return np.asarray(model(**batch), np.float32)[real_tokens(batch)]


def every_layer(model, batch):
    """Under the fixtures' names."""
    outputs = comparison.layer_outputs(model, **batch)
    blocks = [x for name, x in outputs.items() if "layer" in name]
    return {f"block {i}": x for i, x in enumerate(blocks)} | {"output": list(outputs.values())[-1]}


def objective(model, batch):
    if not isinstance(model, models.Encoder):
        return models.loss(model, batch)
    hidden, real = model(**batch), real_tokens(batch)
    factors = np.zeros(hidden.shape, np.float32)
    factors[real] = np.cos(np.arange(real.sum() * hidden.shape[-1])).reshape(real.sum(), -1)
    return jnp.vdot(hidden, factors, precision="highest")


def gradient_difference(actual, expected):
    """The worst weight's error, as a share of its own largest gradient.

    Some gradients are zero but for rounding, as a key bias's is. They are held to a hundredth of the largest of all.
    """
    pairs = [tuple(map(np.asarray, x)) for x in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)]
    floor = max(abs(theirs).max() for _, theirs in pairs) / 100
    return np.max([abs(ours - theirs).max() / max(abs(theirs).max(), floor) for ours, theirs in pairs])


def loss_slope(logits, batch):
    """The gradient of a packed batch's loss with respect to its logits, so that one forward pass serves two checks."""
    side = "decoder_" if "decoder_input_ids" in batch else ""
    return jax.grad(losses.next_token_loss)(logits, batch[f"{side}input_ids"], batch[f"{side}segment_ids"])
