"""`load`: a model from a checkpoint."""

import dataclasses
import json
from pathlib import Path
from typing import TypedDict

import jax.numpy as jnp
from jax.typing import DTypeLike

from .. import families
from ..architectures import Architecture, Encoder
from ..config import Source
from ..families.family import end_tokens
from . import weights
from .files import Files


class LoadOptions(TypedDict, total=False):
    dtype: DTypeLike
    implementation: str | None
    param_dtype: DTypeLike | None
    revision: str | None


def load(
    name_or_folder: str | Path,
    *,
    dtype: DTypeLike = jnp.float32,
    implementation: str | None = None,
    param_dtype: DTypeLike | None = None,
    revision: str | None = None,
) -> Architecture:
    """An `Encoder`, `Decoder` or `EncoderDecoder` from a Hugging Face name or a local folder.

    It computes in `dtype` and keeps its weights in `param_dtype`, by default the same. Train with float32 weights.
    `revision` is a branch, tag or commit on Hugging Face.
    """
    files = Files(name_or_folder, revision)
    settings = files.settings("config.json")
    family = families.identify(settings)
    config = dataclasses.replace(
        family.config(settings),
        dtype=dtype,
        param_dtype=dtype if param_dtype is None else param_dtype,
        implementation=implementation,
    )
    if family.model is not Encoder and (ends := end_tokens(files.optional_settings("generation_config.json"))):
        config = dataclasses.replace(config, end_tokens=ends)
    model = weights.assemble(family, config, files.tensors())
    model.source = Source(location=files.location, commit=files.commit, settings=json.dumps(settings.values))
    return model
