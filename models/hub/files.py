"""The files of a checkpoint, in a local folder or on Hugging Face."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path, PurePath

import huggingface_hub
import numpy as np
import safetensors
from huggingface_hub import errors

from .. import text
from ..families.settings import Settings

WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"


class Files:
    """A file on Hugging Face is fetched when it is first asked for, and all come from one commit."""

    def __init__(self, name_or_folder: str | Path, revision: str | None = None) -> None:
        self.name, self.folder = str(name_or_folder), Path(name_or_folder).expanduser()
        self.commit: str | None = None
        if self.folder.is_dir():
            if revision is not None:
                raise ValueError(f"{self.name} is a folder, which has no revisions; got revision={revision!r}.")
        else:
            with _explained(f"{self.name} is not a folder, and cannot be fetched from Hugging Face"):
                folder = huggingface_hub.snapshot_download(self.name, revision=revision, allow_patterns="config.json")
            self.folder, self.commit = Path(folder), Path(folder).name

    @property
    def location(self) -> str:
        """A name for the checkpoint that does not depend on the working folder."""
        return self.name if self.commit else str(self.folder.resolve())

    def find(self, file: str) -> Path | None:
        """None only if the checkpoint has no such file. That a cache lacks it says nothing."""
        if PurePath(file).is_absolute() or ".." in PurePath(file).parts:
            raise ValueError(f"{self.name} refers to {file}, which is outside it.")
        if (path := self.folder / file).is_file():
            return path
        if self.commit is None or self._known_to_lack(file):
            return None
        with (
            _explained(f"{file} of {self.name} is not in the cache, and cannot be fetched from Hugging Face"),
            contextlib.suppress(errors.RemoteEntryNotFoundError),
        ):
            return Path(huggingface_hub.hf_hub_download(self.name, file, revision=self.commit))
        return None

    def _known_to_lack(self, file: str) -> bool:
        try:
            return all(x.path != file for x in huggingface_hub.get_cached_repo_tree(self.name, revision=self.commit))
        except errors.CachedRepoTreeNotFoundError:  # transformers keeps no listing, but marks what it did not find.
            cached = huggingface_hub.try_to_load_from_cache(self.name, file, revision=self.commit)
            return cached is huggingface_hub._CACHED_NO_EXIST

    def path(self, file: str) -> Path:
        if (found := self.find(file)) is None:
            raise FileNotFoundError(f"{self.name} has no {file}.")
        return found

    def settings(self, file: str) -> Settings:
        return Settings(self._json(file, dict), file)

    def optional_settings(self, file: str) -> Settings:
        return self.settings(file) if self.find(file) else Settings({}, file)

    def list_of_settings(self, file: str) -> list[Settings]:
        entries = Settings({"contents": self._json(file, list)}, file).list_of("contents", dict)
        return [Settings(entry, file) for entry in entries]

    def _json[T](self, file: str, kind: type[T]) -> T:
        try:
            value = json.loads(text.read(self.path(file)))
        except json.JSONDecodeError as error:
            raise ValueError(f"{file} of {self.name} is not valid JSON: {error}.") from error
        if not isinstance(value, kind):
            raise ValueError(f"{file} of {self.name} must hold a {kind.__name__}, got a {type(value).__name__}.")
        return value

    def tensors(self) -> dict[str, np.ndarray]:
        return {name: x for shard in self._shards() for name, x in self._read_shard(shard).items()}

    def _shards(self) -> list[str]:
        if self.find(WEIGHTS):
            return [WEIGHTS]
        if not self.find(_INDEX):
            raise FileNotFoundError(f"{self.name} has neither {WEIGHTS} nor {_INDEX}; no other format is read.")
        places = self.settings(_INDEX).section("weight_map")
        return sorted({places.required(name, str) for name in places.values})

    def _read_shard(self, shard: str) -> dict[str, np.ndarray]:
        try:
            with safetensors.safe_open(self.path(shard), framework="numpy") as stored:
                for name in stored.offset_keys():
                    if (dtype := stored.get_slice(name).get_dtype()).startswith(("F8", "F6", "F4")):
                        raise ValueError(f"The weight {name} is {dtype}. Floats of under 16 bits are not supported.")
                return stored.get_tensors()
        except safetensors.SafetensorError as error:
            raise ValueError(f"{shard} of {self.name} is damaged or is not a safetensors file: {error}") from error


@contextlib.contextmanager
def _explained(failure: str) -> Iterator[None]:
    """The Hub's whole message, on one line: its advice, such as to log in, comes last."""
    try:
        yield
    except (OSError, errors.HFValidationError) as error:
        raise OSError(f"{failure}: {' '.join(str(error).split())}") from error
