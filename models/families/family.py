"""A family is a way to read `config.json` and a mapping of weight names.

Each default is that of transformers, which leaves defaults out of older files.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TypedDict

import numpy as np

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


def encoder_architectures(name: str) -> tuple[str, ...]:
    return tuple(name + head for head in ("Model", "ForMaskedLM", "ForSequenceClassification"))


def class_count(settings: Settings) -> int:
    if not architecture(settings).endswith("ForSequenceClassification"):
        return 0
    return len(settings.section("id2label").values) or settings.positive("num_labels", 2)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fused:
    """Some of the outputs of a projection that stands for several of ours."""

    name: str
    width: int
    columns: np.ndarray


type Names = Mapping[str, str | Fused]


def fused(theirs: str, widths: Mapping[str, int], *, groups: int = 1) -> Names:
    """Our layers lie side by side in theirs: whole, or a share of each in every one of `groups`."""
    ends = np.cumsum(list(widths.values()))
    parts = np.split(np.arange(ends[-1]).reshape(groups, -1), ends[:-1] // groups, axis=1)
    return {
        ours: Fused(name=theirs, width=int(ends[-1]), columns=x.ravel()) for ours, x in zip(widths, parts, strict=True)
    }


def fused_attention(config: Config, theirs: str, *, by_head: bool) -> Names:
    queries, keys = config.heads * config.head_size, config.key_heads * config.head_size
    widths = {"attention.query": queries, "attention.key": keys, "attention.value": keys}
    return fused(theirs, widths, groups=config.heads if by_head else 1)


def under(ours: str, theirs: str, names: Names) -> dict[str, str | Fused]:
    def inside(source: str | Fused) -> str | Fused:
        return (
            f"{theirs}.{source}"
            if isinstance(source, str)
            else dataclasses.replace(source, name=f"{theirs}.{source.name}")
        )

    return {f"{ours}.{inner}": inside(source) for inner, source in names.items()}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    model: type[Architecture]
    architectures: tuple[str, ...]  # A language model is saved as the first.
    config: Callable[[Settings], Config]
    names: Callable[[Config], Names]  # From our layers to theirs. `{}` is a block's number.
    prefix: str = ""  # Checkpoints with a head have it before the other names.
    unused: str = ""  # A regular expression for tensors that take no part in the outputs.
    aliases: tuple[str, ...] = ()  # Other names for the token embeddings.
    # Names of ours that transformers has a second name for. Either is read, and both are written.
    twins: Mapping[str, str] = dataclasses.field(default_factory=dict)
    inputs_first: bool = False  # Whether a matrix is stored as [inputs, outputs].
