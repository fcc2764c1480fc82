"""A family is a way to read `config.json` and a mapping of weight names."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from models.base import Model
from models.config import Config


class Settings:
    """A `config.json`. Each default is that of transformers, which leaves defaults out of older files."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values

    def get[T](self, names: str, default: T) -> T:
        """The first of several spellings that is set. It must be of the same kind as the default."""
        for name in names.split():
            if (value := self.values.get(name)) is not None:
                if type(value) is not type(default) and (type(value), type(default)) != (int, float):
                    raise ValueError(f"config.json: {name} must be of type {type(default).__name__}, got {value!r}.")
                return value
        return default

    def require(self, **supported: Any) -> None:
        for name, only in supported.items():
            if (value := self.values.get(name)) not in (None, only):
                raise ValueError(f"config.json: {name}={value!r} is not supported.")

    def heads(self, width: int, names: str, default: int) -> dict[str, Any]:
        heads = self.get(names, default)
        if heads < 1 or width % heads:
            raise ValueError(f"config.json: {heads} heads do not divide the width {width}.")
        return {"width": width, "heads": heads, "head_size": width // heads}

    def end_tokens(self, *default: int) -> tuple[int, ...]:
        given = self.values.get("eos_token_id", list(default))
        ids = [] if given is None else given if isinstance(given, list) else [given]
        if not all(isinstance(token, int) for token in ids):
            raise ValueError(f"eos_token_id must be an integer or a list of them, got {given!r}.")
        return tuple(ids)

    @property
    def architecture(self) -> str | None:
        return next(iter(self.get("architectures", [])), None)


@dataclasses.dataclass(frozen=True)
class Fused:
    """Part 0, 1 or 2 of one projection that makes queries, keys and values: in three blocks, or head by head."""

    name: str
    part: int
    by_head: bool


def fused(ours: str, theirs: str, *, by_head: bool) -> dict[str, Fused]:
    return {f"{ours}.{name}": Fused(theirs, part, by_head) for part, name in enumerate(["query", "key", "value"])}


def under(ours: str, theirs: str, names: Mapping[str, str]) -> dict[str, str]:
    return {f"{ours}.{inner}": f"{theirs}.{source}" for inner, source in names.items()}


type Names = Mapping[str, str | Fused]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    model: type[Model]
    architectures: tuple[str, ...]
    config: Callable[[Settings], Config]
    names: Callable[[Config], Names]  # From our layers to theirs. `{}` is a block's number.
    prefix: str = ""  # Checkpoints with a head have it before the other names.
    unused: str = ""  # A regular expression for tensors that take no part in the outputs.
    aliases: tuple[str, ...] = ()  # Other names for the token embeddings.
    inputs_first: bool = False  # Whether a matrix is stored as [inputs, outputs].
