"""A spec and the files that it imports as a tuple of texts, which can be stored and loaded on another machine.

The first text is the spec. An import names another of them by its place in the tuple, as in `use "1.gq"`.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from garrison_dsl.errors import error
from garrison_dsl.language import tree
from garrison_dsl.language.module import Module, load_module
from garrison_dsl.language.parsing import parse
from garrison_dsl.language.source import Source, read_source


def bundle(text: str, file: str) -> tuple[str, ...]:
    """The texts of a spec that is known to load."""
    pending, places, texts = [(text, file)], {os.path.realpath(file): 0}, []
    for text, file in pending:
        lines = Source(text, file).text.split("\n")
        for use in reversed(_file_imports(text, file)):
            path = os.path.join(os.path.dirname(file), use.path)
            if (identity := os.path.realpath(path)) not in places:
                places[identity] = len(pending)
                pending.append((read_source(path), path))
            line, start = lines[use.span.line - 1], use.span.column - 1
            rest = line[start:].replace(f'"{use.path}"', f'"{places[identity]}.gq"', 1)
            lines[use.span.line - 1] = line[:start] + rest
        texts.append("\n".join(lines))
    return tuple(texts)


def load_bundle(texts: Sequence[str]) -> Module:
    """The texts may come from anyone's checkpoint, so they import nothing but each other and the library."""
    names = [f"{place}.gq" for place in range(len(texts))]
    with tempfile.TemporaryDirectory() as folder:
        for name, text in zip(names, texts):
            for use in _file_imports(text, name):
                if use.path not in names:
                    raise error(f"a stored format cannot import '{use.path}'", "save the model again", use.span)
            Path(folder, name).write_text(text, encoding="utf-8", errors="replace")
        return load_module(Path(folder, names[0]))


def _file_imports(text: str, file: str) -> list[tree.UseFile]:
    items = parse(text, file).items if '"' in text else ()
    return [item for item in items if isinstance(item, tree.UseFile)]
