"""A family is a way to read `config.json` and a mapping of weight names.

Each default is that of transformers, which leaves defaults out of older files.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TypedDict

from ..architectures import Architecture
from ..config import Config
from .settings import Settings


class Sizes(TypedDict):
    width: int
    heads: int
    head_size: int


def split_width(width: int, heads: int) -> Sizes:
    if heads < 1 or width % heads:
        raise ValueError(f"config.json: {heads} heads do not divide the width {width}.")
    return Sizes(width=width, heads=heads, head_size=width // heads)


def end_tokens(settings: Settings, *default: int) -> tuple[int, ...]:
    if "eos_token_id" not in settings.values:
        return default
    if type(token := settings.values["eos_token_id"]) is int:
        return (token,)
    return tuple(settings.list_of("eos_token_id", int))


def architecture(settings: Settings) -> str:
    return next(iter(settings.list_of("architectures", str)), "")


@dataclasses.dataclass(frozen=True)
class Fused:
    """Part 0, 1 or 2 of one projection that makes queries, keys and values: in three blocks, or head by head."""

    name: str
    part: int
    by_head: bool


def fused(ours: str, theirs: str, *, by_head: bool) -> dict[str, Fused]:
    return {
        f"{ours}.{name}": Fused(name=theirs, part=part, by_head=by_head)
        for part, name in enumerate(["query", "key", "value"])
    }


def under(ours: str, theirs: str, names: Mapping[str, str]) -> dict[str, str]:
    return {f"{ours}.{inner}": f"{theirs}.{source}" for inner, source in names.items()}


type Names = Mapping[str, str | Fused]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    model: type[Architecture]
    architectures: tuple[str, ...]
    config: Callable[[Settings], Config]
    names: Callable[[Config], Names]  # From our layers to theirs. `{}` is a block's number.
    prefix: str = ""  # Checkpoints with a head have it before the other names.
    unused: str = ""  # A regular expression for tensors that take no part in the outputs.
    aliases: tuple[str, ...] = ()  # Other names for the token embeddings.
    inputs_first: bool = False  # Whether a matrix is stored as [inputs, outputs].
