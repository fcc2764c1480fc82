"""A checkpoint's tokenizer, without the padding and truncation that its file may switch on."""

# Keeps `import models` working beside tokenizers before 1.0, for training on bytes.
from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Sequence
from pathlib import Path

import tokenizers

from .. import text
from .chat import ChatTemplate, Conversation, MarkedTokenizer
from .files import Files


class Tokenizer:
    """Reads "[SEP]" or "</s>" in a text as ordinary characters, unless `special_tokens` is set."""

    def __init__(
        self, name_or_folder: str | Path, *, special_tokens: bool = False, revision: str | None = None
    ) -> None:
        self._files, self._as_text = Files(name_or_folder, revision), not special_tokens
        source = text.read(self._files.path("tokenizer.json"))
        try:
            self._parts = tokenizers.Tokenizer.from_str(source)
            self._compiled = self._parts.compile()
        except ValueError as error:
            raise ValueError(f"tokenizer.json of {name_or_folder} cannot be read: {error}") from error
        self._special = {i: token for i, token in self._compiled.added_tokens.items() if token.special}
        if self._as_text and self._special and isinstance(self._parts.model, tokenizers.models.Unigram):
            _split_spellings(self._parts, list(self.special_ids))
            self._compiled = self._parts.compile()

    @property
    def special_ids(self) -> dict[str, int]:
        return {token.content: i for i, token in self._special.items()}

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        documents = [encoding.ids for encoding in self._encode(texts, None)]
        if [] in documents:
            raise ValueError(f"The text {texts[documents.index([])]!r} has no tokens.")
        return documents

    def encode_chat(self, messages: Conversation) -> list[int]:
        """Messages with a "role" and a "content", in the chat template, up to where the answer begins."""
        if not messages or not all(_is_message(message) for message in messages):
            raise TypeError(f'Expected a list of messages, with texts for "role" and "content", got {messages!r}.')
        if not (self._as_text and self._special):
            return self._compiled.encode(
                self._template.render(messages), add_special_tokens=False, padding=None, truncation=None
            ).ids
        return self._marked.encode(self._template, messages)

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._files)

    @functools.cached_property
    def _marked(self) -> MarkedTokenizer:
        return MarkedTokenizer(self._parts, self._special)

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
        return self._compiled.encode_batch(
            items, encode_special_tokens=self._as_text, padding=None, truncation=truncation
        )


def _is_message(message: object) -> bool:
    return (
        isinstance(message, dict)
        and message.keys() >= {"role", "content"}
        and all(isinstance(x, str) for x in message.values())
    )


def _split_spellings(parts: tokenizers.Tokenizer, spellings: list[str]) -> None:
    """A Unigram model, as T5's is, has the special tokens among its pieces, and would find them in a text."""
    first_letters = "|".join(f"{re.escape(x[0])}(?={re.escape(x[1:])})" for x in spellings)
    split = tokenizers.pre_tokenizers.Split(tokenizers.Regex(first_letters), "isolated")
    parts.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([*filter(None, [parts.pre_tokenizer]), split])
