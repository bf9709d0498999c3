"""The CPU template: decode panels to float32, then take dot products eight lanes at a time. Blocks run in parallel."""

from __future__ import annotations

import math
from collections.abc import Callable

from garrison_dsl.ir.expr import Expr, Int, constant, op, walk
from garrison_dsl.ir.lowered import Axis, Register, Slot
from garrison_dsl.ir.plan import Elementwise, Gemm, Scheduled
from garrison_dsl.ir.simplify import grain, simplify
from garrison_dsl.templates.body import Body
from garrison_dsl.templates.in_place import Tile, tiles

LANES = 8
PANEL_COLUMNS, PANEL_ROWS = 4, 3  # twelve vectors of sums, which leaves AVX2 four registers for operands


def write_gemm(body: Body, plan: Scheduled, output: Elementwise) -> None:
    tiling = plan.tiling
    rows = body.array("row_panel", tiling.block_m * tiling.block_k, "float32")
    columns = body.array("column_panel", PANEL_COLUMNS * tiling.block_k, "float32")
    totals = [body.array(f"acc{n}", tiling.block_m * tiling.block_n, "float32") for n in range(len(plan.gemms))]
    with tiles(body, plan) as tile:
        for gemm, total in zip(plan.gemms, totals):
            with body.loop("i", tile.rows * tiling.block_n) as i:
                body.assign(body.at(total, i), 0.0, "float32")
            whole, rest = divmod(constant(gemm.axis.extent), tiling.block_k)
            if whole:
                with body.loop("k_block", whole) as k_block:
                    _panel(body, tile, gemm, k_block * tiling.block_k, tiling.block_k, rows, columns, total)
            if rest:
                _panel(body, tile, gemm, Int(whole * tiling.block_k), rest, rows, columns, total)
        with body.loop("row", tile.rows) as row, body.loop("offset", tiling.block_n) as offset:
            sums = [Register(body.at(total, row * tiling.block_n + offset)) for total in totals]
            tile.store(body, output, row, offset, sums)


def _panel(body: Body, tile: Tile, gemm: Gemm, first: Expr, depth: int, rows: str, columns: str, total: str) -> None:
    tiling = tile.plan.tiling
    with body.loop("row", tile.rows) as row:
        _decode(
            body,
            gemm.row_operand,
            gemm.axis,
            lambda k: tile.row_value(gemm, row, first + k),
            depth,
            rows,
            row * tiling.block_k,
        )
    remaining = op("min", tile.plan.column.extent - tile.first_column, tiling.block_n)
    with body.loop("group", op("cdiv", remaining, PANEL_COLUMNS)) as group:
        with body.loop("j", PANEL_COLUMNS) as j:
            column = tile.column(body, group * PANEL_COLUMNS + j)
            _decode(
                body,
                gemm.column_operand,
                gemm.axis,
                lambda k: tile.column_value(gemm, column, first + k),
                depth,
                columns,
                j * tiling.block_k,
            )
        full = body.let("full", tile.rows // PANEL_ROWS)
        for height, count, start in ((PANEL_ROWS, full, Int(0)), (1, tile.rows % PANEL_ROWS, full * PANEL_ROWS)):
            with body.loop("band", count) as band:
                _multiply(body, tile, start + band * height, height, group * PANEL_COLUMNS, depth, rows, columns, total)


def _decode(
    body: Body, operand: Expr, axis: Axis, value: Callable[[Expr], Expr], depth: int, panel: str, start: Expr
) -> None:
    """Scales are computed once for a run, and a step takes whole bytes of codes, so that the loop vectorizes."""
    slots = [each for each in walk(operand) if isinstance(each, Slot)]
    grains = [grain(slot, axis) for slot in slots]
    run = math.gcd(256, *(each for each in grains if each % LANES == 0))
    together = max((8 // math.gcd(8, slot.type.bits) for slot, each in zip(slots, grains) if each % LANES), default=1)
    if depth // run:
        with body.loop("run", depth // run) as number, body.loop("step", run // together) as step:
            values = [simplify(value(number * run + step * together + i)) for i in range(together)]
            body.share(*values)
            for i, each in enumerate(values):
                body.assign(body.at(panel, start + number * run + step * together + i), each, "float32")
    if tail := -(-depth // LANES) * LANES - depth // run * run:
        with body.loop("step", tail) as step:
            body.assign(body.at(panel, start + depth // run * run + step), value(depth // run * run + step), "float32")


def _multiply(
    body: Body, tile: Tile, row: Expr, height: int, offset: Expr, depth: int, rows: str, columns: str, total: str
) -> None:
    tiling = tile.plan.tiling
    pairs = [(i, j) for i in range(height) for j in range(PANEL_COLUMNS)]
    sums = {pair: body.array("lanes", LANES, "float32") for pair in pairs}
    for lanes in sums.values():
        body.do("clear_lanes", body.address(lanes))
    with body.loop("k", -(-depth // LANES)) as k:
        for (i, j), lanes in sums.items():
            a = body.address(rows, (row + i) * tiling.block_k + k * LANES, "r")
            body.do(
                "multiply_lanes", body.address(lanes), a, body.address(columns, j * tiling.block_k + k * LANES, "r")
            )
    for (i, j), lanes in sums.items():
        across = body.call("add_lanes", body.address(lanes, access="r"), dtype="float32")
        body.line(f"{body.at(total, (row + i) * tiling.block_n + offset + j)} += {across}")
