"""Runs a stage's template under TileLang, which gives the TIR that `garrison lower --emit tir` prints."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from garrison_dsl.hardware.targets import Target
from garrison_dsl.plan.launch import BLOCK, Dialect, Program
from garrison_dsl.plan.stages import TensorCoreStage
from garrison_dsl.plan.work import GRID
from garrison_dsl.templates import compat
from garrison_dsl.templates.compat import PrimExpr, T, build, tirx
from garrison_dsl.templates.intrinsics import griddepcontrol_launch_dependents, griddepcontrol_wait
from garrison_dsl.templates.scope import Scope


@dataclass(frozen=True)
class Traced:
    function: tirx.PrimFunc
    scope: Scope


def trace(program: Program, target: Target, dialect: Dialect) -> Traced:
    template = importlib.import_module(f"garrison_dsl.templates.{program.stage.template}").kernel
    with compat.tracing(program.name) as builder:
        scope = Scope(program, target, dialect)
        if dialect.has_grid:
            _on_grid(scope, template)
        else:
            _on_one_thread(scope, template, build.arg(BLOCK, tirx.Var(BLOCK, "int32")))
    function = builder.get()
    return Traced(function.with_body(_without_unused_values(function.body)), scope)


@T.macro
def _on_grid(scope: Scope, template: Callable[..., None]) -> None:
    with T.Kernel(scope.size(GRID), threads=scope.program.threads) as block:
        tid = T.get_thread_binding()
        # The tensor-core kernel has work to do before it waits.
        if scope.is_dependent and not isinstance(scope.program.stage, TensorCoreStage):
            griddepcontrol_launch_dependents()
            griddepcontrol_wait()
        template(scope, scope.program.stage, block, tid)


@T.macro
def _on_one_thread(scope: Scope, template: Callable[..., None], block: PrimExpr) -> None:
    """The launcher's own loop calls the function once for each index of the grid."""
    with T.Kernel(1):
        template(scope, scope.program.stage, block, 0)


def _without_unused_values(body: tirx.Stmt) -> tirx.Stmt:
    """A component names what any of its callers may need, so a given kernel leaves some of those values unread."""
    values: dict[tirx.Var, Any] = {}

    def set_aside(bind: Any) -> Any:
        if not compat.has_side_effect(bind.value):
            values[bind.var] = bind.value
            return tirx.Evaluate(0)
        return None

    roots = tirx.stmt_functor.ir_transform(body, None, set_aside, ["tirx.Bind"])
    used, waiting = set(), list(tirx.analysis.undefined_vars(roots))
    while waiting:
        if (var := waiting.pop()) in values and var not in used:
            used.add(var)
            waiting.extend(tirx.analysis.undefined_vars(values[var]))

    def drop(bind: Any) -> Any:
        return tirx.Evaluate(0) if bind.var in values and bind.var not in used else None

    return tirx.stmt_functor.ir_transform(body, None, drop, ["tirx.Bind"])
