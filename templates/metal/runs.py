"""Decoding an operand a run at a time, so that what the elements of a run share is read and computed once."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from garrison_dsl.ir.expr import Expr, Int, op, product, substitute
from garrison_dsl.ir.lowered import Guarded, Var
from garrison_dsl.ir.ranges import interval
from garrison_dsl.ir.simplify import simplify
from garrison_dsl.plan.results import Gemm, Selected
from garrison_dsl.templates.body import Body
from garrison_dsl.templates.in_place import Tile

LANES = 32  # of a simdgroup, on every Apple GPU
RUN = 8  # whole bytes of codes at any width

Place = Callable[[Expr], str]  # from an offset within the run to where its value goes


def runs_along_columns(plan: Selected, gemm: Gemm) -> bool:
    """Whether neighbouring columns share scales, and neighbouring steps do not, as in an input gradient."""
    return plan.b_operands[plan.gemms.index(gemm)].along == plan.column


def choose_matrix(body: Body, tile: Tile, gemm: Gemm) -> None:
    """Search the segments and read the ids now, and not for each run."""
    column, step = _anywhere("$column", tile.plan.column.extent), _anywhere("$step", gemm.axis.extent)
    for guard in _outermost_guards(tile.column_value(gemm, column, step)):
        body.share(guard.condition)
        body.hoist(guard.condition, column.indices | step.indices)


def decode_row(body: Body, tile: Tile, gemm: Gemm, row: Expr, run: Expr, length: int, place: Place) -> None:
    _decode(body, lambda step: tile.row_value(gemm, row, step), gemm.axis.extent, run, length, place)


def decode_column(body: Body, tile: Tile, gemm: Gemm, offset: Expr, run: Expr, length: int, place: Place) -> None:
    column = tile.column(body, offset)
    _decode(body, lambda step: tile.column_value(gemm, column, step), gemm.axis.extent, run, length, place)


def decode_across_columns(body: Body, tile: Tile, gemm: Gemm, run: Expr, step: Expr, place: Place) -> None:
    """One step of the sum, for the tile's columns from `run * RUN` on."""
    extent, step = tile.plan.column.extent, body.let("position", step)

    def value(column: Expr) -> Expr:
        return tile.column_value(gemm, op("min", column, extent - 1), step)

    _decode(body, value, extent, tile.first_column // RUN + run, RUN, place)


def _decode(body: Body, value: Callable[[Expr], Expr], extent: Expr, run: Expr, length: int, place: Place) -> None:
    """Values inside separate guards share nothing, so a run that passes all its guards is decoded without them."""
    run, whole_runs = body.let("run", run), simplify(extent // length)
    position = _anywhere("$position", whole_runs * length)
    passes, bare = _without_guards(value(position), position)

    def together() -> None:
        inside = body.let("whole_run", body.text(run), min(interval(run)[1], interval(whole_runs)[1] - 1))
        values = [simplify(substitute(bare, {position: inside * length + i})) for i in range(length)]
        body.share(*values)
        for i, each in enumerate(values):
            body.assign(place(Int(i)), each, "float32")

    def one_by_one() -> None:
        with body.loop("i", length, "unroll") as i:
            body.assign(place(i), value(run * length + i), "float32")

    condition = simplify(op("<", run, whole_runs) * passes)
    if isinstance(condition, Int):
        (together if condition.value else one_by_one)()
        return
    with body.block(f"if {body.condition(condition)}"):
        together()
    with body.block("else"):
        one_by_one()


def _anywhere(name: str, extent: Expr) -> Var:
    """Stands for any index below `extent` while an expression is taken apart."""
    return Var(name, max(interval(extent)[1] - 1, 1))


def _without_guards(expr: Expr, varying: Var) -> tuple[Expr, Expr]:
    """A condition that does not vary, and what the expression comes to where that holds."""
    guards = [each for each in _outermost_guards(expr) if varying.text not in each.condition.indices]
    if not guards:
        return Int(1), expr
    outer = product(*dict.fromkeys(guard.condition for guard in guards))
    inner, bare = _without_guards(substitute(expr, {guard: guard.value for guard in guards}), varying)
    return outer if inner == Int(1) else Guarded(outer, inner), bare


def _outermost_guards(root: Expr) -> Iterator[Guarded]:
    seen, waiting = {root}, [root]
    while waiting:
        expr = waiting.pop()
        if isinstance(expr, Guarded):
            yield expr
        else:
            waiting += [child for child in dict.fromkeys(expr.children) if child not in seen]
            seen.update(expr.children)
