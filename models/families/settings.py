"""A JSON object from one of a checkpoint's files, read with its types checked."""

from collections.abc import Mapping
from typing import cast

type Spellings = str | tuple[str, ...]


class Settings:
    def __init__(self, values: Mapping[str, object], file: str = "config.json") -> None:
        self.values, self.file = values, file

    def optional[T](self, names: Spellings, kind: type[T]) -> T | None:
        """The first of several spellings that is set. An integer passes for a float."""
        for name in [names] if isinstance(names, str) else names:
            if (value := self.values.get(name)) is not None:
                if type(value) is not kind and (type(value), kind) != (int, float):
                    wanted = "a number" if kind is float else f"of type {kind.__name__}"
                    raise self.error(f"{name} must be {wanted}, got {value!r}")
                return cast(T, value)
        return None

    def get[T](self, names: Spellings, default: T) -> T:
        value = self.optional(names, type(default))
        return default if value is None else value

    def nullable[T](self, name: str, default: T) -> T | None:
        """Where leaving a setting out gives its default, but null switches it off."""
        return self.optional(name, type(default)) if name in self.values else default

    def positive(self, name: str, default: int) -> int:
        if (value := self.get(name, default)) < 1:
            raise self.error(f"{name} must be at least 1, got {value}")
        return value

    def with_defaults(self, defaults: Mapping[str, object]) -> "Settings":
        return Settings({**defaults, **self.values}, self.file)

    def list_of[T](self, name: str, kind: type[T]) -> list[T]:
        values = self.optional(name, list) or []
        if not all(type(value) is kind for value in values):
            raise self.error(f"{name} must be a list of {kind.__name__}, got {values!r}")
        return values

    def section(self, name: str) -> "Settings":
        return Settings(self.optional(name, dict) or {}, self.file)

    def required[T](self, name: str, kind: type[T]) -> T:
        if (value := self.optional(name, kind)) is None:
            raise self.error(f"{name} is missing from {dict(self.values)}")
        return value

    def allow_only(self, **supported: object) -> None:
        """Each of these settings must be unset, or have the one value that is supported."""
        for name, only in supported.items():
            if (value := self.values.get(name)) not in (None, only):
                raise self.error(f"{name}={value!r} is not supported")

    def error(self, cause: str) -> ValueError:
        return ValueError(f"{self.file}: {cause}.")
