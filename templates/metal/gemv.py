"""The GEMV, for a few rows. A simdgroup takes some columns, its lanes take runs of the sum, and `simd_sum` adds up."""

from __future__ import annotations

from garrison_dsl.ir.expr import Expr, Int, op
from garrison_dsl.ir.lowered import Register, Var
from garrison_dsl.plan.results import Elementwise, Gemm, Scheduled
from garrison_dsl.plan.tiling import Tiling
from garrison_dsl.templates.body import Body
from garrison_dsl.templates.in_place import Tile, tiles
from garrison_dsl.templates.metal import runs
from garrison_dsl.templates.metal.runs import LANES, RUN


def columns_per_simdgroup(tiling: Tiling) -> int:
    return tiling.block_n * LANES // tiling.threads


def write(body: Body, plan: Scheduled, output: Elementwise) -> None:
    writer = _Gemv(body, plan.tiling)
    with tiles(body, plan) as tile:
        totals = [writer.sum(tile, gemm) for gemm in plan.gemms]
        row, column = writer.lane // writer.width, writer.lane % writer.width
        tile.store(body, output, row, writer.first_offset + column, totals)


class _Gemv:
    def __init__(self, body: Body, tiling: Tiling) -> None:
        self.body, self.tiling = body, tiling
        self.width, self.length = columns_per_simdgroup(tiling), tiling.block_k // LANES
        thread = Var("thread", tiling.threads - 1)
        self.lane, self.first_offset = thread % LANES, thread // LANES * self.width
        self.row_run = body.array("row_run", self.length, "float32")
        self.column_runs = body.array("column_runs", self.width * self.length, "float32")
        self.sums = body.array("lane_sums", tiling.block_m * self.width, "float32")

    def sum(self, tile: Tile, gemm: Gemm) -> Expr:
        """In lane `row * width + column`, the total of that output."""
        body, outputs = self.body, self.tiling.block_m * self.width
        total = body.variable("total", 0.0, "float32")
        if gemm.axis.extent == Int(0):
            return Register(total)
        runs.choose_matrix(body, tile, gemm)
        body.clear(self.sums, outputs)
        with body.loop("k_block", op("cdiv", gemm.axis.extent, self.tiling.block_k)) as k_block:
            run = k_block * LANES + self.lane
            self._decode_columns(tile, gemm, run)
            with body.loop("row", self.tiling.block_m, "unroll") as row, body.when(op("<", row, tile.rows)):
                runs.decode_row(body, tile, gemm, row, run, self.length, lambda i: body.at(self.row_run, i))
                self._multiply(row)
        with body.loop("output", outputs, "unroll") as number:
            added = body.fresh("added")
            body.line(f"{added} = {body.call('simd_sum', body.at(self.sums, number), dtype='float32')}")
            body.assign(total, op("where", op("==", self.lane, number), Register(added), Register(total)), "float32")
        return Register(total)

    def _decode_columns(self, tile: Tile, gemm: Gemm, run: Expr) -> None:
        body, length = self.body, self.length

        def place(column: Expr, step: Expr) -> str:
            return body.at(self.column_runs, column * length + step)

        if runs.runs_along_columns(tile.plan, gemm) and self.width % RUN == 0:
            with body.loop("k", length, "unroll") as k, body.loop("group", self.width // RUN, "unroll") as group:
                across = self.first_offset // RUN + group
                runs.decode_across_columns(
                    body, tile, gemm, across, run * length + k, lambda i: place(group * RUN + i, k)
                )
        else:
            with body.loop("j", self.width, "unroll") as j:
                runs.decode_column(body, tile, gemm, self.first_offset + j, run, length, lambda i: place(j, i))

    def _multiply(self, row: Expr) -> None:
        body, length = self.body, self.length
        with body.loop("j", self.width, "unroll") as j:
            pairs = ((body.at(self.row_run, i), body.at(self.column_runs, j * length + i)) for i in range(length))
            body.line(f"{body.at(self.sums, row * self.width + j)} += {' + '.join(f'{a} * {b}' for a, b in pairs)}")
