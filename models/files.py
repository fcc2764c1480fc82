"""The files of a checkpoint, in a local folder or on Hugging Face."""

import json
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import safetensors
import safetensors.numpy
from huggingface_hub import errors

from models import text

_INDEX = "model.safetensors.index.json"
_SMALL_FILES = ["*config.json", "config_sentence_transformers.json", "modules.json", "tokenizer.json", _INDEX]


class Files:
    def __init__(self, name_or_folder: str | Path) -> None:
        self.name, self.folder = str(name_or_folder), Path(name_or_folder).expanduser()
        self._remote = not self.folder.is_dir()
        self._fetch(_SMALL_FILES)

    def _fetch(self, patterns: list[str]) -> None:
        if not self._remote:
            return
        try:
            self.folder = Path(huggingface_hub.snapshot_download(self.name, allow_patterns=patterns))
        except (OSError, errors.HFValidationError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise OSError(f"{self.name} is not a folder, and cannot be fetched from Hugging Face: {cause}") from error

    def find(self, file: str) -> Path | None:
        return self.folder / file if (self.folder / file).is_file() else None

    def path(self, file: str) -> Path:
        if (found := self.find(file)) is None:
            raise FileNotFoundError(f"{self.name} has no {file}.")
        return found

    def json[T](self, file: str, kind: type[T]) -> T:
        try:
            value: Any = json.loads(text.read(self.path(file)))
        except json.JSONDecodeError as error:
            raise ValueError(f"{file} of {self.name} is not valid JSON: {error}.") from error
        if not isinstance(value, kind):
            raise ValueError(f"{file} of {self.name} must hold a {kind.__name__}, got a {type(value).__name__}.")
        return value

    def optional_json[T](self, file: str, kind: type[T]) -> T:
        return self.json(file, kind) if self.find(file) else kind()

    def tensors(self) -> dict[str, np.ndarray]:
        shards = ["model.safetensors"]
        self._fetch(shards)
        if not self.find(shards[0]):
            if not self.find(_INDEX):
                raise FileNotFoundError(f"{self.name} has neither {shards[0]} nor {_INDEX}; no other format is read.")
            shards = sorted(set(self.json(_INDEX, dict).get("weight_map", {}).values()))
            self._fetch(shards)
        tensors: dict[str, np.ndarray] = {}
        for shard in shards:
            try:
                tensors |= safetensors.numpy.load_file(self.path(shard))
            except safetensors.SafetensorError as error:
                raise ValueError(f"{shard} of {self.name} is damaged or is not a safetensors file: {error}") from error
        return tensors
