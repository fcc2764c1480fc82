"""A checkpoint's chat template. It is code that a stranger wrote, so it runs in Jinja's sandbox."""

import copy
import datetime
import functools
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import NoReturn

import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox
import tokenizers

from .. import text
from ..families.settings import Settings
from .files import Files

type Conversation = Sequence[Mapping[str, str]]

_NAMED_TOKENS = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class ChatTemplate:
    def __init__(self, files: Files) -> None:
        settings = files.optional_settings("tokenizer_config.json")
        self._name, source = files.name, _source(files, settings)
        tokens = settings.with_defaults(files.optional_settings("special_tokens_map.json").values)
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
        )
        # Jinja's own filter escapes for HTML.
        environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        environment.globals |= {"raise_exception": _refuse, "strftime_now": datetime.datetime.now().strftime}
        environment.globals |= {name: token for name in _NAMED_TOKENS if (token := _token(tokens, name))}
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(f"The chat template of {files.name} is not valid Jinja: {error}") from error

    def render(self, messages: Conversation) -> str:
        """The conversation, up to where the assistant's answer begins."""
        try:
            return self._template.render(messages=messages, add_generation_prompt=True, tools=None, documents=None)
        except Exception as error:  # A template can fail in any way that Python's operators can.
            raise ValueError(f"The chat template of {self._name} failed: {error}") from error


class MarkedTokenizer:
    """Tells a template's special tokens from the same characters in a message, by marks that no text can guess.

    The prompt is still encoded in one piece, since a tokenizer may treat the start of a text and the rest differently.
    """

    def __init__(self, parts: tokenizers.Tokenizer, special: dict[int, tokenizers.AddedToken]) -> None:
        self._escape, mark = (f"\ue000{secrets.token_hex(8)}\ue001" for _ in range(2))
        self._aliases = {token.content: f"{mark}{i}\ue001" for i, token in special.items()}
        self._spellings = re.compile("|".join(map(re.escape, sorted(self._aliases, key=len, reverse=True))))
        parts = copy.deepcopy(parts)
        parts.add_tokens(
            [
                tokenizers.AddedToken(
                    self._aliases[x.content], lstrip=x.lstrip, rstrip=x.rstrip, normalized=x.normalized
                )
                for x in special.values()
            ]
        )
        self._compiled = parts.compile()
        self._ids = {self._compiled.token_to_id(self._aliases[token.content]): i for i, token in special.items()}

    def encode(self, template: ChatTemplate, messages: Conversation) -> list[int]:
        prompt = template.render([{name: self._escaped(x) for name, x in message.items()} for message in messages])
        prompt = self._spellings.sub(lambda found: self._aliases[found[0]], prompt).replace(self._escape, "")
        encoding = self._compiled.encode(
            prompt, add_special_tokens=False, encode_special_tokens=True, padding=None, truncation=None
        )
        return [self._ids.get(token, token) for token in encoding.ids]

    def _escaped(self, words: str) -> str:
        return self._spellings.sub(lambda found: self._escape.join(found[0]), words)


def _source(files: Files, settings: Settings) -> str:
    if path := files.find("chat_template.jinja"):
        return text.read(path)
    if isinstance(settings.values.get("chat_template"), list):
        named = {x.get("name"): x.get("template") for x in settings.list_of("chat_template", dict)}
        settings = Settings({"chat_template": named.get("default")}, settings.file)
    if (source := settings.optional("chat_template", str)) is None:
        raise ValueError(f"{files.name} has no chat template. Try a checkpoint that is tuned for chat.")
    return source


def _token(settings: Settings, name: str) -> str | None:
    if isinstance(settings.values.get(name), dict):
        return settings.section(name).optional("content", str)
    return settings.optional(name, str)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
