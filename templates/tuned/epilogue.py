"""The epilogue: one float32 expression of a thread's sums, stored from registers or encoded through shared memory."""

from __future__ import annotations

from garrison_dsl.ir.expr import Expr, constant, op, substitute, walk
from garrison_dsl.ir.lowered import Accumulator, Call, Register, Slot, real, word
from garrison_dsl.ir.simplify import simplify
from garrison_dsl.ir.types import INT32
from garrison_dsl.plan.packing import PACKED_ROWS, WARP_ROWS
from garrison_dsl.plan.results import ORDER, Elementwise
from garrison_dsl.templates.elementwise import Team, team_size
from garrison_dsl.templates.encoding import Encoding
from garrison_dsl.templates.store import store_elements
from garrison_dsl.templates.tuned.context import Context
from garrison_dsl.templates.tuned.rows import RowMap
from garrison_dsl.templates.tuned.shared import output_pitch, output_rows, scatters_columns
from garrison_dsl.templates.tuned.work import Piece


class Epilogue:
    def __init__(self, context: Context, row_map: RowMap, piece: Piece, totals: str) -> None:
        self.context, self.body, self.plan = context, context.body, context.plan
        self.row_map, self.piece, self.totals = row_map, piece, totals
        body, tiling, width = self.body, context.tiling, constant(self.plan.column.extent)
        self.first_column = piece.column_tile * tiling.block_n
        self.paired = not context.tensor_cores.transposed and width % 2 == 0
        self.offsets = [self._offset(rep, which) for rep in range(tiling.mma_tiles) for which in range(2)]
        # Columns past the edge are computed as the last one, or the last pair, and then not stored.
        if self.paired:
            pairs = [
                body.let("pair", op("min", (self.first_column + o) // 2, width // 2 - 1)) for o in self.offsets[::2]
            ]
            self.columns = [pair * 2 + which for pair in pairs for which in range(2)]
        else:
            self.columns = [body.let("column", op("min", self.first_column + o, width - 1)) for o in self.offsets]
        value = context.tensor_cores.epilogue
        self.values = [simplify(substitute(value, {**piece.rows.fixed, self.plan.column: c})) for c in self.columns]
        sums = {Accumulator(number): Register("$sum") for number in range(len(self.plan.gemms))}
        row_axes = {axis.name for axis in self.plan.rows}
        for each in self.values:
            body.hoist(substitute(each, sums), {"$sum", *row_axes})
        self.reads_by_row = any(isinstance(each, Slot) and each.indices & row_axes for each in walk(*self.values))
        self.routed_rows = row_map.deal_rows(piece.rows) if context.tensor_cores.matrices.kind == "gathered" else None

    def store(self, output: Elementwise, spare_registers: int) -> None:
        """A read cannot start ahead of an earlier store, so rows that read anything are computed in batches first."""
        body, scattered = self.body, scatters_columns(self.plan)
        columns = [Slot(ORDER, "", INT32, (column,)) if scattered else column for column in self.columns]
        for column in columns:
            body.hoist(column, set())
        rows, width = self.context.tiling.block_m // 4, len(columns)
        most = max((64 if spare_registers >= 64 else 32 if spare_registers >= 32 else 16) // width, 1)
        batch = min(rows, most) if self.reads_by_row or self.routed_rows else 1
        with body.loop("batch", rows // batch, "unroll") as outer:
            outputs, found = body.array("outputs", batch * width, "float32"), body.array("output_rows", batch, "int32")
            with body.loop("row_number", batch, "unroll") as number:
                row = self._find_row(outer * batch + number)
                body.assign(body.at(found, number), row)
                for index, value in enumerate(self._outputs(outer * batch + number, row)):
                    body.assign(body.at(outputs, number * width + index), value, "float32")
            with body.loop("row_number", batch, "unroll") as number:
                values = [Register(body.at(outputs, number * width + index)) for index in range(width)]
                offset = self._row_offset(outer * batch + number)
                # Rows that are stored need no clamping, so their addresses differ by constants.
                row = self.piece.rows.first + offset
                row = body.let("row", body.at(found, number), self.row_map.last_row) if self.routed_rows else row
                self._store_row(output, offset, row, columns, values)

    def _store_row(
        self, output: Elementwise, offset: Expr, row: Expr, columns: list[Expr], values: list[Register]
    ) -> None:
        body, plan, together = self.body, self.plan, 2 if self.paired else 1
        places = self.row_map.places_of(self.piece.rows, row)
        subscripts = [places[axis] for axis in plan.rows]
        with body.when(op("<", offset, self.piece.rows.count)):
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
                in_tile = band * (height // 4) + number
                for offset, value in zip(self.offsets, self._outputs(in_tile, self._find_row(in_tile))):
                    address = origin + (self._row_offset(number) * pitch + offset) * 4
                    body.do(
                        "write_shared", address, word("as_bits", Register(body.variable("output", value, "float32")))
                    )
            body.do("sync_first_team", tiling.slice_threads)
            items = height * runs * lanes
            with body.loop("trip", -(-items // tiling.slice_threads)) as trip:
                item = body.let("item", trip * tiling.slice_threads + context.thread)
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
            body.do("sync_first_team", tiling.slice_threads)

    def _offset(self, rep: int, which: int) -> Expr:
        """Where in the tile one of a thread's columns lies."""
        warp, lane = self.context.warp, self.context.lane
        if self.context.tensor_cores.transposed:
            return (warp * 2 + rep) * WARP_ROWS + which * 8 + lane // 4
        return (
            (warp // 4 * self.context.tiling.mma_tiles + rep) * PACKED_ROWS
            + warp % 4 * WARP_ROWS
            + lane // 4 * 2
            + which
        )

    def _row_offset(self, number: Expr) -> Expr:
        """Where in the tile one of a thread's rows lies."""
        return number // 2 * 8 + self.context.lane % 4 * 2 + number % 2

    def _find_row(self, number: Expr) -> Expr:
        if self.routed_rows is None:
            return self.row_map.row_at(self.piece.rows, self._row_offset(number))
        held = self.body.at(self.routed_rows, number // 8)
        row = self.body.call("from_lane", held, self._row_offset(number % 8), dtype="int32")
        return self.body.let("row", row, self.row_map.last_row)

    def _outputs(self, number: Expr, row: Expr) -> list[Expr]:
        """In one of a thread's rows. All reads are unconditional."""
        body, tiling = self.body, self.context.tiling
        places, values = self.row_map.places_of(self.piece.rows, row), []
        for column, value in enumerate(self.values):
            known = dict(places)
            for gemm, recipe in enumerate(self.plan.recipes):
                tile = gemm * tiling.mma_tiles + column // 2
                total = Register(
                    body.at(self.totals, tile * tiling.block_m // 2 + number // 2 * 4 + column % 2 * 2 + number % 2)
                )
                known[Accumulator(gemm)] = total if recipe.multiplier == 1 else op("*", total, recipe.multiplier)
            values.append(simplify(substitute(value, known)))
        body.share(*values)
        return values
