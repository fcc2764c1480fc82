"""What a checkpoint's sentence-transformers files say about turning texts into vectors."""

import dataclasses
import math
from pathlib import PurePosixPath
from typing import Self

from ..families.settings import Settings
from .files import WEIGHTS, Files

SIMILARITIES = ("cosine", "dot", "euclidean", "manhattan")
_POOLING_FLAGS = {"pooling_mode_cls_token": "cls", "pooling_mode_mean_tokens": "mean"}
_USUAL_FOLDERS = {"Pooling": "1_Pooling", "Dense": "2_Dense"}
_OVERALL_FILE = "config_sentence_transformers.json"
# Early releases named this file after the model's family.
_SETTINGS_FILES = [f"sentence_{family}_config.json" for family in ("bert", "roberta", "xlm-roberta")]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    max_tokens: int
    lowercase: bool = False
    pooling: str = "mean"
    similarity: str = "cosine"
    normalize: bool = True

    @classmethod
    def read(cls, files: Files, positions: int) -> Self:
        """`positions` is the most tokens that the model takes."""
        overall = files.optional_settings(_OVERALL_FILE)
        overall.allow_only(truncate_dim=None)
        if prompt := overall.section("prompts").values.get(overall.get("default_prompt_name", "")):
            raise overall.error(f"default_prompt_name is not supported. Remove it, and put {prompt!r} before texts")
        if (similarity := overall.get("similarity_fn_name", "cosine")) not in SIMILARITIES:
            raise overall.error(f"similarity_fn_name must be one of {', '.join(SIMILARITIES)}, got {similarity!r}")
        folders = _module_folders(files)
        if unsupported := folders.keys() - {"Transformer", "Pooling", "Normalize"}:
            raise ValueError(f"{files.name}: the sentence-transformers module {min(unsupported)} is not supported.")
        if inner := folders.get("Transformer"):
            raise ValueError(f"modules.json: the transformer must be at the top of the checkpoint, not in {inner}.")
        settings = files.optional_settings(next(filter(files.find, _SETTINGS_FILES), _SETTINGS_FILES[0]))
        settings.allow_only(config_args={}, config_kwargs={}, processing_kwargs={})
        return cls(
            max_tokens=int(min(_length_limit(files, settings), positions)),
            lowercase=settings.get("do_lower_case", False),
            pooling=_pooling(files.settings(_module_file(folders["Pooling"]))) if "Pooling" in folders else "mean",
            similarity=similarity,
            # Under any similarity but the cosine, a vector's length counts.
            normalize="Normalize" in folders or similarity == "cosine",
        )


def file_names(files: Files) -> list[str]:
    """All that a checkpoint may have for sentence-transformers."""
    folders = filter(None, _module_folders(files).values())
    of_modules = [_module_file(folder, file) for folder in folders for file in ("config.json", WEIGHTS)]
    return ["modules.json", _OVERALL_FILE, *_SETTINGS_FILES, *of_modules]


def _module_folders(files: Files) -> dict[str, str]:
    """The folder of each kind of module. Without a list of them, those that are in their usual places."""
    if not files.find("modules.json"):
        return {kind: folder for kind, folder in _USUAL_FOLDERS.items() if files.find(_module_file(folder))}
    modules = files.list_of_settings("modules.json")
    return {module.required("type", str).rpartition(".")[2]: module.required("path", str) for module in modules}


def _module_file(folder: str, file: str = "config.json") -> str:
    return str(PurePosixPath(folder, file))


def _length_limit(files: Files, settings: Settings) -> float:
    """In sentence-transformers' order. Since its release 5.4 it saves the limit with the tokenizer alone."""
    places = [
        (settings.section("tokenizer_args"), "model_max_length"),
        (settings.section("processor_kwargs"), "model_max_length"),
        (settings, "max_seq_length"),
        (files.optional_settings("tokenizer_config.json"), "model_max_length"),
    ]
    for place, name in places:
        if (limit := place.optional(name, float)) is not None:
            if not limit >= 1:
                raise place.error(f"{name} must be at least 1, got {limit}")
            return limit
    return math.inf


def _pooling(settings: Settings) -> str:
    if isinstance(settings.values.get("pooling_mode"), list):
        pooling = "+".join(settings.list_of("pooling_mode", str))
    else:
        flags = [name for name in settings.values if name.startswith("pooling_mode_") and settings.get(name, False)]
        pooling = settings.get("pooling_mode", "+".join(_POOLING_FLAGS.get(flag, flag) for flag in flags) or "mean")
    if pooling not in _POOLING_FLAGS.values():
        raise settings.error(f"pooling by {pooling!r} is not supported; the choices are cls and mean")
    return pooling
