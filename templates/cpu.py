"""The CPU template: decode panels to float32, then take dot products eight lanes at a time. Blocks run in parallel."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from garrison_dsl.ir.addresses import locate
from garrison_dsl.ir.expr import Expr, Int, constant, op, substitute, walk
from garrison_dsl.ir.lowered import Axis, Register, Slot, Var, Within
from garrison_dsl.ir.simplify import group_size, simplify
from garrison_dsl.plan.results import Elementwise, Gemm, Scheduled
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
            gemm.a_operand,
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
                gemm.b_operand,
                gemm.axis,
                lambda k: tile.column_value(gemm, column, first + k),
                depth,
                columns,
                j * tiling.block_k,
            )
        full = body.let("full", tile.rows // PANEL_ROWS)
        for height, count, start in ((PANEL_ROWS, full, Int(0)), (1, tile.rows % PANEL_ROWS, full * PANEL_ROWS)):
            with body.loop("band", count) as band:
                row = start + band * height
                sums = body.address(total, row * tiling.block_n + group * PANEL_COLUMNS)
                panels = body.address(rows, row * tiling.block_k, "r"), body.address(columns, access="r")
                body.do(f"multiply_rows{height}", sums, tiling.block_n, *panels, tiling.block_k, depth)


def _decode(
    body: Body, operand: Expr, axis: Axis, value: Callable[[Expr], Expr], depth: int, panel: str, start: Expr
) -> None:
    """Scales are computed once for a run, and a step takes whole bytes of codes, so that the loop vectorizes."""
    grains = [group_size(slot, axis) for slot in walk(operand) if isinstance(slot, Slot)]
    run = math.gcd(256, *(each for each in grains if each % LANES == 0))
    if whole := depth // run * run:
        any_step = Axis("$k", Int(whole))
        general = value(any_step)
        slots = (each for each in walk(general) if isinstance(each, Slot) and each.type.bits < 8)
        arrays = {slot: _look_up(body, slot, any_step) for slot in slots if group_size(slot, any_step) % LANES}
        together = max((8 // math.gcd(8, slot.type.bits) for slot, array in arrays.items() if not array), default=1)
        with body.loop("run", whole // run) as number, body.loop("step", run // together) as step:
            values = {}
            for k in (number * run + step * together + i for i in range(together)):
                found = {slot: _entry(slot, body.at(array, k)) for slot, array in arrays.items() if array}
                values[k] = simplify(substitute(general, {**found, any_step: k}))
            body.share(*values.values())
            for k, each in values.items():
                body.assign(body.at(panel, start + k), each, "float32")
    if tail := -(-depth // LANES) * LANES - whole:
        with body.loop("step", tail) as step:
            body.assign(body.at(panel, start + whole + step), value(whole + step), "float32")


def _look_up(body: Body, slot: Slot, step: Axis) -> str | None:
    """An array of the slot's value at every step, if each eight codes lie in four bytes, for one shuffle to decode."""
    bits, groups = slot.type.bits, constant(step.extent) // LANES
    guards = [each for each in walk(slot) if isinstance(each, Within)]
    if bits > 4 or any(step.name in each.indices for each in guards):
        return None
    group = Var("$group", groups - 1)
    places = [locate(body.tensors[slot.tensor], _at(slot, step, group * LANES + i)) for i in range(LANES)]
    origin = places[0].byte()
    firsts = [simplify((place.byte() - origin) * 8 + place.shift) for place in places]
    lasts = [simplify(place.byte(bits - 1) - origin) for place in places]
    shifts = [each.value for each in firsts if isinstance(each, Int) and 0 <= each.value <= 32 - bits]
    if lasts != [Int((shift + bits - 1) // 8) for shift in shifts]:
        return None
    dtype = "int32" if slot.integer else "float32"
    table, values = body.array("table", 16, dtype), body.array("looked_up", groups * LANES, dtype)
    for code in range(16):
        body.assign(body.at(table, code), slot.type.value(code % (1 << bits)), dtype)
    with ExitStack() as stack:
        for guard in guards:
            stack.enter_context(body.when(guard.holds))
        with body.loop("lanes", groups) as number:
            source = body.pointer(places[0].key), substitute(origin, {group: number}), (max(shifts) + bits + 7) // 8
            arrays = body.address(values, number * LANES), body.address(table, access="r")
            body.do("look_up_lanes", *arrays, *source, *shifts)
    return values


def _at(slot: Slot, step: Axis, k: Expr) -> Slot:
    return replace(slot, subscripts=tuple(simplify(substitute(each, {step: k})) for each in slot.subscripts))


def _entry(slot: Slot, text: str) -> Expr:
    return Var(text, int(slot.type.largest), int(slot.type.lowest)) if slot.integer else Register(text)
