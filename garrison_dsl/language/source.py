"""The text of a spec: reading it however an editor saved it, and turning offsets into spans."""

from __future__ import annotations

import codecs
import os
from bisect import bisect_right
from itertools import accumulate

from garrison_dsl.errors import Error, Span, error
from garrison_dsl.language import limits

# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class Source:
    def __init__(self, text: str, file: str) -> None:
        if len(text) > limits.FILE_BYTES:
            raise _too_large(file)
        self.file = file
        self.text = _normalized(text)
        self._lines = self.text.split("\n")
        self._starts = [0, *accumulate(len(line) + 1 for line in self._lines[:-1])]

    def line_at(self, offset: int) -> int:
        return bisect_right(self._starts, offset)

    def span(self, start: int, end: int) -> Span:
        """The characters from `start` to `end`, cut off at the end of the first line."""
        line = self.line_at(start)
        text, column = self._lines[line - 1], start - self._starts[line - 1]
        return Span(self.file, line, column + 1, min(end - start, len(text) - column), text)


def read_source(path: str | os.PathLike[str]) -> str:
    """The text of a file in UTF-8, UTF-16 or UTF-32, with no byte-order mark and with "\\n" ending its lines."""
    file = os.fspath(path)
    if os.path.isdir(file):
        raise error(f"'{file}' is a directory", "name a .gq file")
    try:
        with open(file, "rb") as stream:
            data = stream.read(limits.FILE_BYTES + 1)
    except FileNotFoundError:
        raise error(f"there is no file '{file}'", "check the path") from None
    except (OSError, ValueError) as problem:
        reason = problem.strerror if isinstance(problem, OSError) else problem
        raise error(f"cannot read {file!r}: {reason}", "check the path and its permissions") from None
    if len(data) > limits.FILE_BYTES:
        raise _too_large(file)
    encoding = _encoding(data)
    try:
        return _normalized(data.decode(encoding))
    except UnicodeDecodeError as problem:
        offset = len(_normalized(data[: problem.start].decode(encoding, "replace")))
        span = Source(data.decode(encoding, "replace"), file).span(offset, offset + 1)
        message = f"byte 0x{data[problem.start]:02X} is not valid {encoding.upper()}"
        raise error(message, "save the file as UTF-8 text", span) from None


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # A spec starts with an ASCII character, so a zero byte beside it gives away UTF-16 that has no mark.
    if data[:2].count(0) == 1 and len(data) % 2 == 0:
        return "utf-16-le" if data[0] else "utf-16-be"
    return "utf-8"


def _normalized(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _too_large(file: str) -> Error:
    return error(
        f"'{file}' is larger than {limits.FILE_BYTES // 1024} KiB, the limit for a spec",
        'check that it is a .gq file; split a long spec with use "other.gq"',
    )
