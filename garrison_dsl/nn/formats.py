"""Formats as layers take them, and as JSON records that a later process reads back."""

from __future__ import annotations

import json
from functools import lru_cache
from typing import Any

from garrison_dsl.errors import Error, error
from garrison_dsl.spec import from_files, loads
from garrison_dsl.tensors import Format
from garrison_dsl.tensors.binding import describe


def format_from(format: Format | str) -> Format:
    if isinstance(format, str):
        return _named(format, ())
    if not isinstance(format, Format):
        fix = 'name one in the library, such as "mxfp4", or give the result of Spec.format'
        raise error(f"a format cannot be {describe(format)}", fix)
    return format


def activation_format(given: Format | str) -> Format:
    format = format_from(given)
    if format._ir.encode is None:
        message = f"'{format.name}' has no encode, so activations cannot be quantized to it"
        raise error(message, 'use a format that has one, such as "fp8_row"')
    if len(format._ir.indices) > 2:
        raise error(f"'{format.name}' has more axes than the activations' [M, K]", "use a format of one or two axes")
    return format


def record_of(format: Format) -> dict[str, Any] | None:
    """Its name and, unless it is the library's, its spec's files. None for the format of a kernel's output."""
    if format._ir == _in_library(format.name):
        return {"name": format.name}
    files = getattr(format, "_files", None)
    return {"name": format.name, "files": list(files)} if files else None


def format_in(record: Any) -> Format:
    match record:
        case {"name": str(name)} if "files" not in record:
            return _named(name, ())
        case {"name": str(name), "files": list(files)} if all(isinstance(text, str) for text in files):
            return _named(name, tuple(files))
    raise error(f"{json.dumps(record)[:200]} is not the record of a format", "save the model again")


@lru_cache(maxsize=256)
def _named(name: str, files: tuple[str, ...]) -> Format:
    return (from_files(files) if files else loads("")).format(name)


@lru_cache(maxsize=256)
def _in_library(name: str) -> object:
    try:
        return _named(name, ())._ir
    except Error:
        return None
