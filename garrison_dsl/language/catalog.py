"""A list of what the standard library defines, for people to read."""

from __future__ import annotations

from dataclasses import dataclass

from garrison_dsl.language import tree
from garrison_dsl.language.library_files import library_modules, library_text, library_tree
from garrison_dsl.language.module import library_module
from garrison_dsl.language.printing import show_signature
from garrison_dsl.language.scope import AppliedFormat, Template


@dataclass(frozen=True)
class LibraryEntry:
    module: str  # such as "std.mx"
    name: str
    signature: str  # the name, with any parameters and their defaults
    source: str
    summary: str
    is_format: bool  # False for an element type, such as nf4
    has_encode: bool
    instantiable: bool  # whether it is a format that needs no arguments

    @property
    def qualified_name(self) -> str:
        return f"{self.module}.{self.name}"


def library() -> list[LibraryEntry]:
    entries: list[LibraryEntry] = []
    for module in library_modules():
        lines = library_text(module).split("\n")
        definitions = (item for item in library_tree(module).items if isinstance(item, tree.Alias | tree.Format))
        entries += [_entry(module, definition, lines) for definition in definitions]
    return entries


def _entry(module: str, item: tree.Alias | tree.Format, lines: list[str]) -> LibraryEntry:
    meaning = library_module(module).exports[item.name.text]
    template = meaning.template if isinstance(meaning, AppliedFormat) else meaning
    body = template.syntax.body if isinstance(template, Template) else ()
    parameters = item.parameters if isinstance(item, tree.Format) else ()
    return LibraryEntry(
        module=module,
        name=item.name.text,
        signature=show_signature(item) if isinstance(item, tree.Format) else item.name.text,
        source="\n".join(lines[item.span.line - 1 : item.last_line]),
        summary=lines[item.span.line - 2].removeprefix("#").strip(),
        is_format=isinstance(template, Template),
        has_encode=any(isinstance(statement, tree.Encode) for statement in body),
        instantiable=isinstance(template, Template) and all(parameter.keyword for parameter in parameters),
    )
