"""A checkpoint's tokenizer, without the padding and truncation that its file may switch on."""

# Keeps `import models` working beside tokenizers before 1.0, for training on bytes.
from __future__ import annotations

import warnings
from collections.abc import Sequence
from pathlib import Path

import tokenizers

from .. import text
from .files import Files


class Tokenizer:
    """Reads "[SEP]" or "</s>" in a text as ordinary characters, unless `special_tokens` is set."""

    def __init__(self, name_or_folder: str | Path, *, special_tokens: bool = False) -> None:
        self._files = Files(name_or_folder)
        source = text.read(self._files.path("tokenizer.json"))
        try:
            self._compiled = tokenizers.Tokenizer.from_str(source).compile()
        except ValueError as error:
            raise ValueError(f"tokenizer.json of {name_or_folder} cannot be read: {error}") from error
        self._special_tokens = special_tokens

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        documents = [encoding.ids for encoding in self._encode(texts, None)]
        if [] in documents:
            raise ValueError(f"The text {texts[documents.index([])]!r} has no tokens.")
        return documents

    def encode_within(self, items: Sequence[str | tuple[str, ...]], limit: int) -> list[tokenizers.Encoding]:
        """Texts or pairs of them, cut to `limit` tokens."""
        encodings = self._encode(items, None)
        if cut := sum(len(encoding) > limit for encoding in encodings):
            warnings.warn(f"{cut} of {len(items)} texts were cut to the model's {limit} tokens.", stacklevel=2)
            side = self._files.optional_settings("tokenizer_config.json").get("truncation_side", "right")
            encodings = self._encode(
                items, tokenizers.Truncation(limit, direction="left" if side == "left" else "right")
            )
        return encodings

    def decode(self, tokens: Sequence[int], after: Sequence[int] = ()) -> str:
        """`after` is the prompt: without it, some tokenizers drop the space that opens the continuation."""
        whole = self._compiled.decode([*after, *(token for token in tokens if token >= 0)])
        return whole[len(self._compiled.decode(list(after))) :]

    def _encode(
        self, items: Sequence[str | tuple[str, ...]], truncation: tokenizers.Truncation | None
    ) -> list[tokenizers.Encoding]:
        if isinstance(items, str):
            raise TypeError(f"Expected a list of texts, got the string {items!r}.")
        as_text = not self._special_tokens
        return self._compiled.encode_batch(items, encode_special_tokens=as_text, padding=None, truncation=truncation)
