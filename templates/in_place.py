"""What the CPU, Metal and general CUDA templates share: all read any operands where they lie and work in float32."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from garrison_dsl.ir.addresses import split_index
from garrison_dsl.ir.expr import Expr, op, product, substitute
from garrison_dsl.ir.lowered import Accumulator, Var, Within, guarded
from garrison_dsl.ir.ranges import interval
from garrison_dsl.ir.simplify import simplify
from garrison_dsl.plan.results import Contracted, Elementwise, Gemm, Scheduled
from garrison_dsl.templates.body import Body
from garrison_dsl.templates.store import store_elements


def block_count(plan: Scheduled) -> Expr:
    tiling = plan.tiling
    return op("cdiv", plan.row_count, tiling.block_m) * op("cdiv", plan.column.extent, tiling.block_n)


@dataclass(frozen=True)
class Tile:
    """`rows` rows from `first_row` on, all of which meet the same column operand."""

    plan: Scheduled
    first_row: Expr
    rows: Expr
    first_column: Expr

    def row_value(self, gemm: Gemm, row: Expr, step: Expr) -> Expr:
        return self._operand(gemm, gemm.a_operand, step, _row_places(self.plan, self.first_row + row))

    def column_value(self, gemm: Gemm, column: Expr, step: Expr) -> Expr:
        places = {**_row_places(self.plan, self.first_row), self.plan.column: column}
        return self._operand(gemm, gemm.b_operand, step, places)

    def column(self, body: Body, offset: Expr) -> Expr:
        """Past the edge, the last column is computed again and not stored."""
        return body.let("column", op("min", self.first_column + offset, self.plan.column.extent - 1))

    def store(self, body: Body, output: Elementwise, row: Expr, offset: Expr, totals: Sequence[Expr]) -> None:
        with body.when(op("<", row, self.rows) * op("<", self.first_column + offset, self.plan.column.extent)):
            places = {
                **_row_places(self.plan, body.let("row", self.first_row + row)),
                self.plan.column: self.column(body, offset),
            }
            value = substitute(output.value, {**places, **{Accumulator(n): total for n, total in enumerate(totals)}})
            store_elements(body, output, [([places[axis] for axis in output.axes], value)])

    def _operand(self, gemm: Gemm, operand: Expr, step: Expr, places: dict[Expr, Expr]) -> Expr:
        value = simplify(substitute(operand, {**places, gemm.axis: step}))
        return guarded(simplify(op("<", step, gemm.axis.extent)), op("*", value, 1.0) if value.integer else value)


@contextmanager
def tiles(body: Body, plan: Scheduled) -> Generator[Tile]:
    """This block's tile; or, where rows choose their matrix, each run of its rows that choose the same one."""
    tiling, block = plan.tiling, Var("block")
    across = simplify(op("cdiv", plan.column.extent, tiling.block_n))
    first_column = body.let("tile_column", block % across) * tiling.block_n
    first_row = body.let("first_row", block // across * tiling.block_m, interval(plan.row_count)[1] - 1)
    rows = body.let("rows", op("min", plan.row_count - first_row, tiling.block_m))
    keys = list(dict.fromkeys(key for gemm in plan.gemms for key in matrix_keys(plan, gemm.b_operand)))
    if not keys:
        yield Tile(plan, first_row, rows, first_column)
        return
    done = body.variable("done", 0)
    with body.block(f"while {done} < {body.text(rows)}"):
        start = body.let("start", done, tiling.block_m - 1)
        run_row, end = body.let("run_row", first_row + start), body.variable("end", rows)
        with body.loop("later", rows - start - 1) as later:
            row = body.let("back", rows - 1 - later, tiling.block_m - 1)
            here, there = (_row_places(plan, each) for each in (run_row, first_row + row))
            same = product(*(op("==", substitute(key, here), substitute(key, there)) for key in keys))
            with body.when(op("==", same, 0)):
                body.assign(end, row)
        body.line(f"{done} = {end}")
        yield Tile(plan, run_row, body.let("run_rows", f"{end} - {start}", tiling.block_m, 1), first_column)


def _row_places(plan: Scheduled, row: Expr) -> dict[Expr, Expr]:
    return dict(zip(plan.rows, split_index(row, [axis.extent for axis in plan.rows])))


def matrix_keys(plan: Contracted, expr: Expr) -> Iterator[Expr]:
    """The largest parts of a column operand that vary with the row alone."""
    rows = {axis.name for axis in plan.rows}
    if expr.indices and expr.indices <= rows and expr.integer and not isinstance(expr, Within):
        yield expr
    elif expr.indices & rows:
        for child in expr.children:
            yield from matrix_keys(plan, child)
