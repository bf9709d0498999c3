"""Errors that a user can cause: each names its cause, its fix and, where it has one, its place in a spec."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Span:
    """A run of characters on one line of a file. Lines and columns count from 1."""

    file: str
    line: int
    column: int
    length: int
    line_text: str = field(repr=False)


@dataclass(frozen=True)
class Diagnostic:
    message: str
    fix: str
    span: Span | None = None

    def __str__(self) -> str:
        span = self.span
        if span is None:
            return f"error: {self.message}\nfix: {self.fix}"
        # Tabs are kept so that the caret lines up whatever the terminal's tab width.
        indent = "".join(c if c == "\t" else " " for c in span.line_text[: span.column - 1])
        head = f"{span.file}:{span.line}:{span.column}: error: {self.message}"
        return f"{head}\n{span.line_text}\n{indent}{'^' * max(span.length, 1)} fix: {self.fix}"


class Error(Exception):
    """One or more independent faults in what the user gave."""

    def __init__(self, *diagnostics: Diagnostic) -> None:
        super().__init__(*diagnostics)
        self.diagnostics = diagnostics

    def __str__(self) -> str:
        return "\n".join(map(str, self.diagnostics))


def error(message: str, fix: str, span: Span | None = None) -> Error:
    return Error(Diagnostic(message, fix, span))
