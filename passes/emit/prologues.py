"""A GEMM's prologue: in a call of one row, each CTA runs the statements before the GEMM itself, which saves a launch.

The size is known only to the call, so the plan keeps both ways, and gives the launch that is not needed no CTAs.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from garrison_dsl.ir.expr import Expr, Int, Size, op, product
from garrison_dsl.ir.kernels import Tensor
from garrison_dsl.ir.lowered import Number
from garrison_dsl.ir.simplify import simplify
from garrison_dsl.passes.emit.row_teams import Group, row_launch
from garrison_dsl.passes.emit.signatures import Signature
from garrison_dsl.plan.launch import Launch, Scratch, scratch_of
from garrison_dsl.plan.results import Scheduled
from garrison_dsl.plan.stages import RowStage
from garrison_dsl.plan.work import RUNS_PROLOGUE, copies_of

_TALLEST_TILE = 8  # a call of one row takes no taller one, so the other kernels are spared the code
_LINE = 128  # bytes of a cache line, which no two copies share


@dataclass(frozen=True)
class Prologue:
    stage: RowStage
    launch: Launch  # the same statements by themselves, which says what they read and write
    condition: Expr  # of the kernel's sizes
    stored: tuple[Scratch, ...]  # each field that the statements store, with the bytes of one CTA's copy

    def copies(self, grid: Expr) -> list[Scratch]:
        return [Scratch(copies_of(each.key)[0], each.bytes * grid) for each in self.stored]

    def declare(self, signature: Signature) -> None:
        for each in self.launch.program.parameters:
            if each.dtype == "tensor":
                signature.tensor(each.key, each.written)
            elif each.dtype != "int32":
                signature.read(Number(each.key, "int64" if each.dtype == "int64" else "float32"))
            elif not each.key.startswith("$"):  # the others count that launch's rows and CTAs
                signature.size(Size(each.key))
        signature.derive({RUNS_PROLOGUE: self.condition})
        for each in self.stored:
            key, size = copies_of(each.key)
            signature.tensor(key, written=True)
            signature.derive({size: each.bytes})


def prologue_of(plan: Scheduled, group: Group, tensors: Mapping[str, Tensor]) -> Prologue | None:
    """`group` has the launch just before the GEMM's. All CTAs read the same values, so none may update a tensor."""
    tiling, target, first = plan.tiling, plan.request.target, group.statements[0]
    updates = any(each.tensor.name in plan.request.kernel.updated for each in group.statements)
    if plan.tensor_cores is None or tiling.block_m > _TALLEST_TILE or updates or group.tiles:
        return None
    if target.has_dependent_launch:  # on an H100, such a launch adds 1 us and a prologue 2
        return None
    if group.rows is None:  # for many rows, a quantizer by itself has a faster template than a team's
        group = Group([], first.axes[:-1])
        if group.join(first, target):
            return None
    rows = product(*(axis.extent for axis in group.rows or ()))
    fields = [field for each in group.statements for field in scratch_of(each.tensor)]
    condition = simplify(op("==", rows, 1) * op(">", plan.row_count, 0))
    launch, zeroed = row_launch("prologue", group, target, tensors)
    # A GEMM that updates what the statements read would do so while later CTAs are still to read it.
    is_overwritten = any(each.name == plan.epilogue.tensor.name for each in launch.program.tensors)
    if zeroed or is_overwritten or condition == Int(0) or not isinstance(stage := launch.program.stage, RowStage):
        return None
    team = min(stage.team, 1 << tiling.consumers.bit_length() - 1)
    stored = (replace(each, bytes=simplify(op("cdiv", each.bytes, _LINE) * _LINE * condition)) for each in fields)
    stage = replace(stage, row_count=Int(1), rows_per_cta=1, team=team, threads=team)
    return Prologue(stage, launch, condition, tuple(stored))
