"""The Metal templates. Both read any operands where they lie, and decode, multiply and add in float32."""

from __future__ import annotations

from garrison_dsl.ir.expr import Expr
from garrison_dsl.plan.results import Elementwise, Scheduled
from garrison_dsl.plan.tiling import Tiling
from garrison_dsl.templates.body import Body
from garrison_dsl.templates.in_place import block_count
from garrison_dsl.templates.metal import gemv, simdgroup


def is_gemv(tiling: Tiling) -> bool:
    return tiling.block_m < simdgroup.SIDE


def write_gemm(body: Body, plan: Scheduled, output: Elementwise) -> Expr:
    """How many blocks the launch takes."""
    body.line("thread = T.get_thread_binding()")
    (gemv if is_gemv(plan.tiling) else simdgroup).write(body, plan, output)
    return block_count(plan)
