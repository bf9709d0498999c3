"""Collecting independent errors, without the errors that only follow from them.

A fault is raised as an `Error`. Whatever it left undefined is bound to `BROKEN`, and a use of that raises
an `Error` with no diagnostics: the work stops there too, but nothing more is said.
"""

from __future__ import annotations

import difflib
from collections.abc import Callable, Generator, Iterable
from contextlib import contextmanager
from typing import TypeVar

from garrison_dsl.errors import Diagnostic, Error
from garrison_dsl.language import limits

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Broken:
    """The meaning of a name whose definition has an error, or of a parameter whose value is not known yet."""


BROKEN = Broken()


class Report:
    def __init__(self) -> None:
        self.diagnostics: list[Diagnostic] = []
        self.failed = False

    def add(self, problem: Error) -> None:
        """Gives up, by raising, once there is more than anyone would read."""
        self.failed = True
        self.diagnostics += [each for each in problem.diagnostics if each not in self.diagnostics]
        if len(self.diagnostics) >= limits.DIAGNOSTICS:
            raise Error(*self.diagnostics[: limits.DIAGNOSTICS])

    @contextmanager
    def collecting(self) -> Generator[None]:
        try:
            yield
        except Error as problem:
            self.add(problem)

    def attempt(self, work: Callable[..., _Result], *arguments: object) -> _Result | Broken:
        try:
            return work(*arguments)
        except Error as problem:
            self.add(problem)
            return BROKEN

    def finish(self) -> None:
        if self.failed:
            raise Error(*self.diagnostics)


def each(work: Callable[[_Item], _Result], items: Iterable[_Item]) -> tuple[_Result, ...]:
    """`work` applied to every item. If some fail, the rest are still tried, and their errors raised together."""
    report = Report()
    results: list[_Result] = []
    for item in items:
        try:
            results.append(work(item))
        except Error as problem:
            report.add(problem)
    report.finish()
    return tuple(results)


def closest(word: str, candidates: Iterable[str]) -> str | None:
    by_lower_case = {candidate.lower(): candidate for candidate in candidates}
    # Matching takes quadratic time in the length of the word.
    matches = difflib.get_close_matches(word[:64].lower(), by_lower_case, n=1, cutoff=0.65)
    return by_lower_case[matches[0]] if matches else None


def choose_from(word: str, candidates: Iterable[str]) -> str:
    """The fix for a word that is not one of a few candidates."""
    candidates = list(candidates)
    match = closest(word, candidates)
    return f"did you mean '{match}'?" if match else f"use one of: {', '.join(candidates)}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
