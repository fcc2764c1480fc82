"""`save`: a model as a folder that `load` and transformers both open."""

import contextlib
import dataclasses
import json
import re
import shutil
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path

import jax.numpy as jnp
import safetensors.numpy

from .. import families
from ..architectures import Architecture, Encoder
from ..config import Config, Source
from ..families.settings import Settings
from . import recipe, weights
from .files import WEIGHTS, Files
from .folder import check_replaceable, listing, replacing

_TOKENIZER_FILES = [
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
    *("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
]
_HEADS = re.compile(r"(lm_head|cls|classifier|head|decoder)\.")  # These stand outside a family's prefix.
# How the model runs, and what `load` takes from other files than config.json.
_NOT_IN_SETTINGS = {"dtype", "param_dtype", "implementation", "attention_fn"}
_NOT_IN_SETTINGS |= {"tied", "end_tokens", "pooler", "masked_head"}


def save(model: Architecture, folder: str | Path, *, extra_files: Mapping[str, bytes] | None = None) -> None:
    """Writes the weights, `config.json`, and the tokenizer's and other small files of the model's checkpoint.

    `folder` must be new, empty, or hold only an earlier save, which stays whole until the new one is.
    """
    path, settings = check_replaceable(folder), _settings(model)
    family = families.identify(settings)
    has_head = not isinstance(model, Encoder) or model.config.labels or model.config.masked_head
    prefix = family.prefix if has_head else ""
    tensors = weights.disassemble(family, model)
    tensors = {name if _HEADS.match(name) else prefix + name: x for name, x in tensors.items()}
    files = (
        _companions(model.source, embeds=isinstance(model, Encoder) and not model.config.labels) if model.source else {}
    )
    files |= {**(extra_files or {}), "config.json": f"{json.dumps(settings.values, indent=2)}\n".encode()}
    with replacing(path) as new:
        for name, contents in files.items():
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            (new / name).write_bytes(contents)
        try:
            safetensors.numpy.save_file(tensors, new / WEIGHTS, {"format": "pt", **listing([*files, WEIGHTS])})
        except safetensors.SafetensorError as error:
            raise OSError(f"Cannot save to {folder}: {error}") from error
        shutil.copymode(new / "config.json", new / WEIGHTS)  # safetensors lets only its owner read it.


def check_saveable(model: Architecture, folder: str | Path) -> None:
    """Raises what `save` would, before the work that is to be saved."""
    check_replaceable(folder)
    _settings(model)


def _settings(model: Architecture) -> Settings:
    config = model.config
    values = json.loads(model.source.settings) if model.source else families.describe(type(model), config)
    family = families.identify(Settings(values))
    name = family.architectures[0]
    if isinstance(model, Encoder):
        head = "ForSequenceClassification" if config.labels else "ForMaskedLM" if config.masked_head else "Model"
        name = next(x for x in family.architectures if x.endswith(head))
    if config.labels and family.config(Settings(values)).labels != config.labels:
        values = {key: x for key, x in values.items() if key not in ("label2id", "num_labels", "problem_type")}
        values["id2label"] = {str(i): f"LABEL_{i}" for i in range(config.labels)}
    dtypes = dict.fromkeys(["dtype", *values.keys() & {"torch_dtype"}], jnp.dtype(config.param_dtype).name)
    settings = Settings(values | dtypes | {"architectures": [name]})
    if lost := _differences(config, family.config(settings)):
        raise ValueError(f"This model cannot be saved: transformers' {name} has no place for its {', '.join(lost)}.")
    return settings


def _differences(ours: Config, read_back: Config) -> list[str]:
    def spelled_out(config: Config) -> dict[str, object]:
        return vars(config) | {"kv_heads": config.key_heads, "decoder_layers": config.decoder_layers or config.layers}

    first, second = spelled_out(ours), spelled_out(read_back)
    names = [field.name for field in dataclasses.fields(Config) if field.name not in _NOT_IN_SETTINGS]
    return [f"{name}={first[name]!r}" for name in names if first[name] != second[name]]


def _companions(source: Source, *, embeds: bool) -> dict[str, bytes]:
    """Those that can still be read. The weights may be hours of work, and are saved whatever is missing."""
    found, problems = {}, list[Exception]()

    @contextlib.contextmanager
    def noting_problems() -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            problems.append(error)

    with noting_problems():
        files, names = Files(source.location, source.commit), [*_TOKENIZER_FILES, "generation_config.json"]
        with noting_problems():
            names += recipe.file_names(files) if embeds else []
        for name in names:
            with noting_problems():
                if path := files.find(name):
                    found[name] = path.read_bytes()
    if problems:
        warnings.warn(f"Saving without some of the small files of {source.location}: {problems[0]}", stacklevel=3)
    return found
