"""Embedding and reranking. Texts are packed into rows, so that little work goes to padding."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self, Unpack

import numpy as np

from . import text
from .architectures import Encoder, inputs
from .hub.files import Files
from .hub.loading import LoadOptions, load
from .hub.recipe import Recipe
from .hub.tokenizer import Tokenizer

_ROWS = 16


@dataclasses.dataclass(frozen=True)
class Retriever:
    model: Encoder
    tokenizer: Tokenizer
    recipe: Recipe

    @classmethod
    def load(cls, name_or_folder: str | Path, **options: Unpack[LoadOptions]) -> Self:
        """Takes the options of `models.load`, and follows the checkpoint's sentence-transformers files."""
        model, files = load(name_or_folder, **options), Files(name_or_folder, options.get("revision"))
        if not isinstance(model, Encoder):
            raise ValueError(f"Embedding and reranking need an encoder, but {files.name} is a {type(model).__name__}.")
        recipe = Recipe.read(files, inputs.longest_document(model.config) or model.config.max_positions)
        return cls(model=model, tokenizer=Tokenizer(name_or_folder, revision=files.commit), recipe=recipe)

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """`[texts, width]`: unit vectors, unless the checkpoint's similarity depends on their lengths."""
        vectors = np.stack([_pool(x, self.recipe.pooling) for x in self._states(self._prepared(texts))])
        return _finite(_unit(vectors) if self.recipe.normalize else vectors)

    def similarity(self, vector: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Of one vector from `embed` to each of several, as the checkpoint ranks them. Higher is more alike."""
        if order := {"manhattan": 1, "euclidean": 2}.get(self.recipe.similarity):
            return -np.linalg.norm(others - vector, order, axis=-1)
        return others @ vector

    def score(self, query: str, passages: Sequence[str]) -> np.ndarray:
        """Each passage's logit of being relevant."""
        if (labels := self.model.config.labels) != 1:
            raise ValueError(f"Reranking needs a ...ForSequenceClassification model with one label; this has {labels}.")
        pairs = list(itertools.product(self._prepared([query]), self._prepared(passages)))
        pooled = np.stack([_pool(x, self.model.config.head.pooling) for x in self._states(pairs)])
        return _finite(np.asarray(self.model.classify(pooled))[:, 0])

    def _states(self, items: Sequence[str | tuple[str, str]]) -> Iterator[np.ndarray]:
        """Each item's last hidden states, in order."""
        encodings = self.tokenizer.encode_within(items, self.recipe.max_tokens)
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
        return [given.lower() if self.recipe.lowercase else given for given in texts]


def _pool(hidden: np.ndarray, pooling: str) -> np.ndarray:
    return hidden[0] if pooling == "cls" else hidden.mean(0)


def _unit(vectors: np.ndarray) -> np.ndarray:
    """A vector of zeros stays as it is."""
    lengths = np.linalg.norm(vectors.astype(np.float64), axis=1, keepdims=True)
    return (vectors / np.where(lengths, lengths, 1)).astype(np.float32)


def _finite(results: np.ndarray) -> np.ndarray:
    if not np.isfinite(results).all():
        raise ValueError("The model's outputs are not finite: its weights are not, or its dtype overflows.")
    return results
