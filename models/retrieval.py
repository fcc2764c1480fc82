"""Embedding and reranking. Texts are packed into rows, so that little work goes to padding."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from models import inputs, text
from models.architectures import Encoder
from models.checkpoint import load
from models.files import Files
from models.tokenizer import Tokenizer

_ROWS = 16
_POOLINGS = {"cls_token": "cls", "mean_tokens": "mean"}


@dataclasses.dataclass(frozen=True)
class Retriever:
    model: Encoder
    tokenizer: Tokenizer
    max_tokens: int
    pooling: str = "mean"
    lowercase: bool = False

    @classmethod
    def load(cls, name_or_folder: str | Path, **options: Any) -> Self:
        """Takes the options of `models.load`, and follows the checkpoint's sentence-transformers files."""
        model, files = load(name_or_folder, **options), Files(name_or_folder)
        if not isinstance(model, Encoder):
            raise ValueError(f"Embedding and reranking need an encoder, but {files.name} is a {type(model).__name__}.")
        _refuse_what_is_not_followed(files)
        settings = files.optional_json("sentence_bert_config.json", dict)
        limits = [inputs.longest_document(model.config), settings.get("max_seq_length")]
        tokenizer, lowercase = Tokenizer(name_or_folder), settings.get("do_lower_case", False)
        return cls(model, tokenizer, min(filter(None, limits)), _pooling(files), lowercase)

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """Unit vectors, `[texts, width]`."""
        states = self._states(self._prepared(texts))
        vectors = np.stack([x[0] if self.pooling == "cls" else x.mean(0) for x in states])
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    def score(self, query: str, passages: Sequence[str]) -> np.ndarray:
        """Each passage's logit of being relevant."""
        if (labels := self.model.config.labels) != 1:
            raise ValueError(f"Reranking needs a ...ForSequenceClassification model with one label; this has {labels}.")
        pairs = list(itertools.product(self._prepared([query]), self._prepared(passages)))
        firsts = np.stack([x[0] for x in self._states(pairs)])
        return np.asarray(self.model.classify(firsts))[:, 0]

    def _states(self, items: Sequence[str | tuple[str, str]]) -> Iterator[np.ndarray]:
        """Each item's last hidden states, in order."""
        encodings = self.tokenizer.encode_within(items, self.max_tokens)
        length = 1 << (max(128, *map(len, encodings)) - 1).bit_length()  # Few lengths, so few compilations.
        rows = text.pack([encoding.ids for encoding in encodings], length, whole=True)
        rows["token_type_ids"] = text.pack([x.type_ids for x in encodings], length, whole=True)["input_ids"]
        for start in range(0, len(rows["input_ids"]), _ROWS):
            batch = {name: x[start : start + _ROWS] for name, x in rows.items()}
            hidden, segments = np.asarray(self.model(**batch), np.float32), batch["segment_ids"]
            yield from (hidden[segments == index] for index in np.unique(segments[segments >= 0]))

    def _prepared(self, texts: Sequence[str]) -> list[str]:
        if isinstance(texts, str) or not len(texts):
            raise ValueError(f"Expected a list of one or more texts, got {texts!r}.")
        return [given.lower() if self.lowercase else given for given in texts]


def _refuse_what_is_not_followed(files: Files) -> None:
    file = "config_sentence_transformers.json"
    settings = files.optional_json(file, dict)
    if prompt := (settings.get("prompts") or {}).get(settings.get("default_prompt_name")):
        raise ValueError(f"{file}: default_prompt_name is not supported. Remove it, and put {prompt!r} before texts.")
    if settings.get("truncate_dim"):
        raise ValueError(f"{file}: truncate_dim is not supported.")


def _pooling(files: Files) -> str:
    pooling = "mean"
    for module in files.optional_json("modules.json", list):
        kind = module["type"].rpartition(".")[2]
        if kind not in ("Transformer", "Pooling", "Normalize"):
            raise ValueError(f"modules.json: the module {module['type']} is not supported.")
        if kind == "Pooling":
            settings = files.json(f"{module['path']}/config.json", dict)
            flags = [key.removeprefix("pooling_mode_") for key, on in settings.items() if "_mode_" in key and on]
            pooling = settings.get("pooling_mode") or "+".join(_POOLINGS.get(flag, flag) for flag in flags)
    if pooling not in _POOLINGS.values():
        raise ValueError(f"Pooling by {pooling!r} is not supported; the choices are cls and mean.")
    return pooling
