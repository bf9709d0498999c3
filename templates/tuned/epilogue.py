"""The epilogue: one float32 expression of a thread's sums, stored from registers or encoded through shared memory."""

from __future__ import annotations

from garrison_dsl.ir.expr import Expr, constant, op, substitute
from garrison_dsl.ir.lowered import Accumulator, Call, Register, Slot, real, word
from garrison_dsl.ir.packing import BLOB_ROWS, WARP_ROWS
from garrison_dsl.ir.plan import ORDER, Elementwise
from garrison_dsl.ir.simplify import simplify
from garrison_dsl.ir.types import INT32
from garrison_dsl.templates.elementwise import Team, team_size
from garrison_dsl.templates.encoding import Encoding
from garrison_dsl.templates.store import store_elements
from garrison_dsl.templates.tuned.context import Context
from garrison_dsl.templates.tuned.rows import RowMap
from garrison_dsl.templates.tuned.shared import output_pitch, output_rows
from garrison_dsl.templates.tuned.work import Piece


class Epilogue:
    def __init__(self, context: Context, row_map: RowMap, piece: Piece, totals: str) -> None:
        self.context, self.body, self.plan = context, context.body, context.plan
        self.row_map, self.piece, self.totals = row_map, piece, totals
        body, tiling, width = self.body, context.tiling, constant(self.plan.column.extent)
        self.first_column = piece.column_tile * tiling.block_n
        self.paired = not context.tuned.transposed and width % 2 == 0
        self.offsets = [self._offset(rep, which) for rep in range(tiling.reps) for which in range(2)]
        # Columns past the edge are computed as the last one, or the last pair, and then not stored.
        if self.paired:
            pairs = [
                body.let("pair", op("min", (self.first_column + o) // 2, width // 2 - 1)) for o in self.offsets[::2]
            ]
            self.columns = [pair * 2 + which for pair in pairs for which in range(2)]
        else:
            self.columns = [body.let("column", op("min", self.first_column + o, width - 1)) for o in self.offsets]
        value = context.tuned.epilogue
        self.values = [simplify(substitute(value, {**piece.rows.fixed, self.plan.column: c})) for c in self.columns]
        sums = {Accumulator(number): Register("$sum") for number in range(len(self.plan.gemms))}
        for each in self.values:
            body.hoist(substitute(each, sums), {"$sum", *(axis.name for axis in self.plan.rows)})

    def store(self, output: Elementwise) -> None:
        body, plan = self.body, self.plan
        scattered = self.context.tuned.transposed and plan.column_operands[0].group_index is not None
        columns = [Slot(ORDER, "", INT32, (column,)) if scattered else column for column in self.columns]
        for column in columns:
            body.hoist(column, set())
        with body.loop("row_number", self.context.tiling.block_m // 4, "unroll") as number:
            row, places, values = self._row(number)
            if self.context.tuned.matrices.kind != "routed":
                places = self.row_map.places(self.piece.rows, row, inside=True)
            subscripts = [places[axis] for axis in plan.rows]
            together = 2 if self.paired else 1
            with body.when(op("<", row, self.piece.rows.count)):
                for first in range(0, len(columns), together):
                    with body.when(op("<", self.first_column + self.offsets[first], plan.column.extent)):
                        elements = [([*subscripts, columns[i]], values[i]) for i in range(first, first + together)]
                        store_elements(body, output, elements)

    def encode(self, encoding: Encoding) -> None:
        body, context, tiling, rows = self.body, self.context, self.context.tiling, self.piece.rows
        height, pitch, run = output_rows(tiling), output_pitch(tiling), constant(encoding.run)
        origin, lanes, runs = context.base + context.shared.outputs, team_size(encoding.run), tiling.block_n // run
        with (
            body.loop("band", tiling.block_m // height, "unroll") as band,
            body.when(op("<", band * height, rows.count)),
        ):
            with body.loop("row_number", height // 4, "unroll") as number:
                row, _, values = self._row(band * (height // 4) + number)
                for offset, value in zip(self.offsets, values):
                    body.do(
                        "write_shared", origin + ((row - band * height) * pitch + offset) * 4, word("as_bits", value)
                    )
            body.do("sync_consumers", tiling.consumers)
            items = height * runs * lanes
            with body.loop("trip", -(-items // tiling.consumers)) as trip:
                item = body.let("item", trip * tiling.consumers + context.thread)
                with body.when(op("<", item, items)):
                    line, last_run = (
                        body.let("line", item // lanes // runs, height - 1),
                        (self.plan.column.extent - 1) // run,
                    )
                    number = body.let("run", op("min", self.piece.column_tile * runs + item // lanes % runs, last_run))

                    def source(column: Expr) -> Expr:
                        address = origin + (line * pitch + column - self.first_column) * 4
                        return real("as_float", Call("shared_integer", (simplify(address),), "int32"))

                    places = self.row_map.places(rows, band * height + line)
                    team = Team(body, encoding, places, number, item % lanes, lanes, source)
                    team.encode(op("<", band * height + line, rows.count))
            body.do("sync_consumers", tiling.consumers)

    def _offset(self, rep: int, which: int) -> Expr:
        """Where in the tile one of a thread's columns lies."""
        warp, lane = self.context.warp, self.context.lane
        if self.context.tuned.transposed:
            return (warp * 2 + rep) * WARP_ROWS + which * 8 + lane // 4
        return (warp // 4 * self.context.tiling.reps + rep) * BLOB_ROWS + warp % 4 * WARP_ROWS + lane // 4 * 2 + which

    def _row(self, number: Expr) -> tuple[Expr, dict[Expr, Expr], list[Expr]]:
        """One of a thread's rows: its offset in the tile, its axes and its outputs. All reads are unconditional."""
        body, tiling = self.body, self.context.tiling
        row = number // 2 * 8 + self.context.lane % 4 * 2 + number % 2
        places, values = self.row_map.places(self.piece.rows, row), []
        for column, value in enumerate(self.values):
            known = dict(places)
            for gemm, recipe in enumerate(self.plan.recipes):
                tile = gemm * tiling.reps + column // 2
                total = Register(
                    body.at(self.totals, tile * tiling.block_m // 2 + number // 2 * 4 + column % 2 * 2 + number % 2)
                )
                known[Accumulator(gemm)] = total if recipe.multiplier == 1 else op("*", total, recipe.multiplier)
            values.append(simplify(substitute(value, known)))
        body.share(*values)
        return row, places, [Register(body.variable("output", value, "float32")) for value in values]
