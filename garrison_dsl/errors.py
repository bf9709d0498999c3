"""Errors that a user can cause: each names its cause, its fix and, where it has one, its place in a spec."""

from __future__ import annotations

from dataclasses import dataclass, field

_LONGEST_QUOTE = 160  # of a spec's line
_LONGEST_LINE = 600  # of a message, which may hold a name or a value of any length


@dataclass(frozen=True)
class Span:
    """A run of characters on one line of a file. Lines and columns count from 1."""

    file: str
    line: int
    column: int
    length: int
    line_text: str = field(repr=False)

    def quoted(self) -> str:
        """The line, or the part of a long one around the span, and under it carets that mark the span."""
        text, start = self.line_text, self.column - 1
        first = max(min(start - _LONGEST_QUOTE // 2, len(text) - _LONGEST_QUOTE), 0)
        last = first + _LONGEST_QUOTE
        before = ("..." if first else "") + text[first:start]
        after = text[start:last] + ("..." if last < len(text) else "")
        # Tabs are kept so that the carets line up whatever the terminal's tab width.
        indent = "".join(c if c == "\t" else " " for c in before)
        return f"{before}{after}\n{indent}{'^' * max(min(self.length, last - start), 1)}"


@dataclass(frozen=True)
class Diagnostic:
    message: str
    fix: str
    span: Span | None = None

    def __str__(self) -> str:
        span, message, fix = self.span, _shortened(self.message), _shortened(self.fix)
        if span is None:
            return f"error: {message}\nfix: {fix}"
        return f"{span.file}:{span.line}:{span.column}: error: {message}\n{span.quoted()} fix: {fix}"


class Error(Exception):
    """One or more independent faults in what the user gave."""

    def __init__(self, *diagnostics: Diagnostic) -> None:
        super().__init__(*diagnostics)
        self.diagnostics = diagnostics

    def __str__(self) -> str:
        return "\n".join(map(str, self.diagnostics))


def error(message: str, fix: str, span: Span | None = None) -> Error:
    return Error(Diagnostic(message, fix, span))


def _shortened(text: str) -> str:
    kept = _LONGEST_LINE // 3
    lines = text.split("\n")
    return "\n".join(line if len(line) <= _LONGEST_LINE else f"{line[:kept]} ... {line[-kept:]}" for line in lines)
