"""The list of passes. Each takes a frozen value and returns a new one, which is verified and has a text form."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

from garrison_dsl.errors import Error
from garrison_dsl.passes import contract, emit, factor, pack, schedule, select, unpack
from garrison_dsl.passes.schedule.tensor_cores import any_fits
from garrison_dsl.plan.results import Emitted, Packed, Request


@dataclass(frozen=True)
class Pass:
    name: str
    run: Callable[[Any], Any]
    verify: Callable[[Any], None]
    describe: Callable[[Any], list[str]]

    @staticmethod
    def of(module: ModuleType) -> Pass:
        return Pass(module.__name__.rpartition(".")[2], module.run, module.verify, module.describe)

    def __call__(self, value: Any) -> Any:
        result = self.run(value)
        self.verify(result)
        return result


# `parse` and `resolve` work on a whole file, and live in garrison_dsl.language. These work on one kernel.
PASSES = {each.name: each for each in map(Pass.of, (contract, factor, select, unpack, pack, schedule, emit))}


def lower_through(request: Request, last: str) -> Any:
    value: Any = request
    for name, step in PASSES.items():
        value = step(value)
        if name == "pack" and (why := _why_too_large(value)):
            return lower_through(replace(request, too_large=why), last)
        if name == last:
            break
    return value


def _why_too_large(plan: Packed) -> str | None:
    """Why no tiling fits even without pins. `prepare` must know before it packs weights that no kernel could read."""
    if plan.tensor_cores and not any_fits(plan):
        unpinned = replace(plan.request, kernel=replace(plan.request.kernel, pins=()))
        try:
            schedule.run(replace(plan, request=unpinned))
        except Error as problem:
            return problem.diagnostics[0].message
    return None


def lower(request: Request) -> Emitted:
    return lower_through(request, "emit")
