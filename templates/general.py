"""The general CUDA template: decode a tile of each operand into shared memory, and multiply in float32."""

from __future__ import annotations

from garrison_dsl.ir.expr import Expr, op
from garrison_dsl.ir.lowered import Register, Var
from garrison_dsl.plan.results import Elementwise, Gemm, Scheduled
from garrison_dsl.plan.tiling import Tiling
from garrison_dsl.templates.body import Body
from garrison_dsl.templates.in_place import Tile, tiles

THREAD_COLUMNS = 8  # threads stand in a grid this wide


def shared_bytes(tiling: Tiling) -> int:
    return (tiling.block_m + tiling.block_n) * (tiling.block_k + 1) * 4


def write_gemm(body: Body, plan: Scheduled, output: Elementwise) -> None:
    tiling = plan.tiling
    body.line("thread = T.get_thread_binding()")
    thread, thread_rows = Var("thread", tiling.threads - 1), tiling.threads // THREAD_COLUMNS
    down, across = tiling.block_m // thread_rows, tiling.block_n // THREAD_COLUMNS
    pitch = tiling.block_k + 1  # odd, so that the rows of a tile start in different banks
    row_tile = body.array("row_tile", tiling.block_m * pitch, "float32", "shared")
    column_tile = body.array("column_tile", tiling.block_n * pitch, "float32", "shared")
    partial = body.array("partial_sums", down * across, "float32")
    totals = [body.array(f"acc{number}", down * across, "float32") for number in range(len(plan.gemms))]

    def row(i: Expr) -> Expr:
        return i // across * thread_rows + thread // THREAD_COLUMNS

    def column(i: Expr) -> Expr:
        return i % across * THREAD_COLUMNS + thread % THREAD_COLUMNS

    with tiles(body, plan) as tile:
        for gemm, total in zip(plan.gemms, totals):
            body.clear(total, down * across)
            with body.loop("k_block", op("cdiv", gemm.axis.extent, tiling.block_k)) as k_block:
                _decode(body, tile, gemm, k_block, thread, row_tile, column_tile)
                body.do("sync_block")
                body.clear(partial, down * across)
                with body.loop("k", tiling.block_k) as k, body.loop("i", down * across, "unroll") as i:
                    a, b = body.at(row_tile, row(i) * pitch + k), body.at(column_tile, column(i) * pitch + k)
                    body.line(f"{body.at(partial, i)} += {a} * {b}")
                with body.loop("i", down * across, "unroll") as i:
                    body.line(f"{body.at(total, i)} += {body.at(partial, i)}")
                body.do("sync_block")
        with body.loop("i", down * across, "unroll") as i:
            tile.store(body, output, row(i), column(i), [Register(body.at(total, i)) for total in totals])


def _decode(body: Body, tile: Tile, gemm: Gemm, k_block: Expr, thread: Expr, row_tile: str, column_tile: str) -> None:
    tiling = tile.plan.tiling
    for shared, lines in ((row_tile, tiling.block_m), (column_tile, tiling.block_n)):
        with body.loop("trip", lines * tiling.block_k // tiling.threads) as trip:
            item = trip * tiling.threads + thread
            line, k = body.let("line", item // tiling.block_k), body.let("k", item % tiling.block_k)
            step = k_block * tiling.block_k + k
            if shared == row_tile:
                value = tile.row_value(gemm, body.let("row", op("min", line, tile.rows - 1)), step)
            else:
                value = tile.column_value(gemm, tile.column(body, line), step)
            body.assign(body.at(shared, line * (tiling.block_k + 1) + k), value, "float32")
