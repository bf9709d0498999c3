"""A checkpoint's JSON, read so that a value which is absent, malformed or unsupported is refused by name."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from garrison_dsl.errors import Error, error

_LARGEST_SIZE = 2**31 - 1


@dataclass(frozen=True)
class Settings:
    """One JSON object. `source` names its file in messages, and `prefix` the keys that lead to it."""

    values: dict[str, Any]
    source: str
    prefix: str = ""

    @staticmethod
    def parse(text: bytes, source: str) -> Settings:
        fix = "if it was cut off, copy it again"
        try:
            values = json.loads(text)
        except (ValueError, RecursionError) as problem:
            raise error(f"'{source}' is not valid JSON ({problem})", fix) from None
        if not isinstance(values, dict):
            raise error(f"'{source}' does not hold a JSON object", fix)
        return Settings(values, source)

    @staticmethod
    def load(path: Path) -> Settings:
        try:
            return Settings.parse(path.read_bytes(), str(path))
        except OSError as problem:
            fix = "give a checkpoint's whole folder, with permission to read it"
            raise error(f"cannot read '{path}': {problem.strerror}", fix) from None

    def get(self, key: str, default: Any = None) -> Any:
        """Libraries write null for a setting that they leave at its default."""
        value = self.values.get(key)
        return default if value is None else value

    def spelling(self, *keys: str) -> str:
        """The one present, of the names that a setting has had."""
        return next((key for key in keys if self.get(key) is not None), keys[0])

    def section(self, key: str) -> Settings:
        values = self.get(key, {})
        if not isinstance(values, dict):
            raise self.refuse(key, "a JSON object")
        return Settings(values, self.source, f"{self.prefix}{key}.")

    def sections(self) -> list[Settings]:
        return [self.section(key) for key, value in self.values.items() if isinstance(value, dict)]

    def updated(self, other: Settings) -> Settings:
        return Settings(self.values | other.values, other.source, other.prefix)

    def for_layer(self, layer: str) -> Settings:
        """GPTQModel's `dynamic` maps patterns to settings. The first match wins, and "-:" marks float layers."""
        dynamic = self.section("dynamic")
        for pattern in dynamic.values:
            if not pattern.startswith("-:") and dynamic.matches(pattern.removeprefix("+:"), layer):
                return self.updated(dynamic.section(pattern))
        return self

    def warn_of_others(self, known: Collection[str]) -> None:
        """A writer's new setting may give the same tensors another meaning, so it never passes in silence."""
        others = [key for key, value in self.values.items() if key not in known and value not in (None, {}, [])]
        if others:
            listing = ", ".join(f"{self.prefix}{key} = {self._shown(key)}" for key in others)
            message = f"'{self.source}' has {listing}, which Garrison does not know and ignores"
            warnings.warn(f"{message}; if that changes what the tensors mean, their values are wrong", stacklevel=2)

    def choice(self, key: str, allowed: Collection[Any], default: Any = None) -> Any:
        """The allowed value that the setting equals. Case does not matter."""
        value = _folded(self.get(key, default))
        for each in allowed:
            if value == _folded(each):
                return each
        raise self.refuse(key, ", ".join(map(json.dumps, allowed)))

    def size(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        if not _is_size(value):
            raise self.refuse(key, "a positive integer below 2^31")
        return value

    def sizes(self, key: str) -> tuple[int, int]:
        value = self.get(key)
        if not isinstance(value, list | tuple) or len(value) != 2 or not all(map(_is_size, value)):
            raise self.refuse(key, "two positive integers below 2^31")
        return value[0], value[1]

    def group(self, key: str, columns: int) -> int:
        """A group size, where -1 stands for a whole row."""
        return columns if self.get(key) == -1 else self.size(key)

    def names(self, key: str) -> list[str]:
        value = self.get(key, [])
        if not isinstance(value, list) or not all(isinstance(each, str) for each in value):
            raise self.refuse(key, "a list of names")
        return value

    def matches(self, pattern: str, name: str) -> bool:
        try:
            return re.match(pattern, name) is not None
        except (re.error, OverflowError, RecursionError) as problem:
            message = f"the pattern {json.dumps(pattern)} in '{self.source}' is not valid ({problem})"
            raise error(message, "correct it") from None

    def refuse(self, key: str, supported: str) -> Error:
        name, value = self.prefix + key, self.get(key)
        if value is None:
            return error(f"'{self.source}' does not give {name}", f"set it to what the weights have: {supported}")
        message = f"'{self.source}' has {name} = {self._shown(key)}, which is not supported"
        return error(message, f"use a checkpoint where it is: {supported}")

    def _shown(self, key: str) -> str:
        return json.dumps(self.values[key])[:200]


def _folded(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _is_size(value: Any) -> bool:
    return type(value) is int and 0 < value <= _LARGEST_SIZE
