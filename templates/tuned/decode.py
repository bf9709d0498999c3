"""From a stage's blobs to the register operand of the tensor cores."""

from __future__ import annotations

from collections.abc import Sequence

from garrison_dsl.ir.addresses import split_index
from garrison_dsl.ir.expr import Expr, Int, op, substitute, walk
from garrison_dsl.ir.lowered import Register, word
from garrison_dsl.ir.simplify import simplify
from garrison_dsl.plan.packing import PACKED_ROWS, WARP_ROWS, code_word, group_word
from garrison_dsl.templates.tuned.context import Context
from garrison_dsl.templates.tuned.shared import pair_table_bytes
from garrison_dsl.templates.tuned.work import Piece


class Decoder:
    """Fills `fragments`, which holds a stage's registers for each sum and rep: four for each instruction."""

    def __init__(self, context: Context) -> None:
        self.context, self.body, self.plan = context, context.body, context.plan
        self.per_tile = len(self.plan.recipes[0].registers)
        self.tiles = len(self.plan.gemms) * context.tiling.mma_tiles
        self.fragments = self.body.array("fragments", self.tiles * self.per_tile, "uint32")
        self._lane_table = self._fill_pair_table() if context.tiling.pair_table else None

    def _fill_pair_table(self) -> Expr:
        """The address of this lane's first entry. The first stages are still on their way meanwhile."""
        body, context, threads = self.body, self.context, self.context.tiling.consumers
        table, items = context.base + context.shared.pair_table, pair_table_bytes(self.plan) // 16
        recipe = self.plan.recipes[0]
        with body.loop("trip", -(-items // threads)) as trip:
            item = body.let("item", trip * threads + context.team * context.tiling.slice_threads + context.thread)
            entry = substitute(recipe.pairs[0], {recipe.nibbles[0]: word("shift_right", item, 3)})
            with body.when(op("<", item, items)):
                body.do("fill_shared", table + item * 16, entry)
        body.do("sync_consumers", threads)
        return body.let("lane_table", table + context.lane * 4)

    def index(self, tile: Expr | int, register: Expr | int) -> Expr:
        return op("+", op("*", tile, self.per_tile), register)

    def decode(self, piece: Piece, stage: Expr, step: Expr, instructions: range, tile: int | None = None) -> None:
        """For one tile, or for all."""
        registers, reps = range(4 * instructions.start, 4 * instructions.stop), self.context.tiling.mma_tiles
        if tile is not None:
            self._direct(piece, stage, registers, tile // reps, Int(tile % reps))
            return
        for gemm in range(len(self.plan.gemms)):
            if self.context.tensor_cores.transposed:
                for half in range(registers.start * 2 // self.per_tile, registers.stop * 2 // self.per_tile):
                    self._transposed(piece, stage, step, gemm, half)
            else:
                with self.body.loop("rep", reps, "unroll") as rep:
                    self._direct(piece, stage, registers, gemm, rep)

    def read(self, exprs: Sequence[Expr], piece: Piece, stage: Expr, gemm: int, rep: Expr) -> list[Expr]:
        """Expressions of a recipe, for this thread's rows in one rep."""
        context = self.context
        blob = context.warp // 4 * context.tiling.mma_tiles + rep
        row_block = piece.column_tile * (context.tiling.block_n // PACKED_ROWS) + blob
        return self._read(
            exprs, piece, gemm, context.blob_at(stage, gemm, blob), row_block, context.warp % 4, context.lane
        )

    def _direct(self, piece: Piece, stage: Expr, registers: range, gemm: int, rep: Expr) -> None:
        exprs = self.plan.recipes[gemm].registers[registers.start : registers.stop]
        for number, value in zip(registers, self.read(exprs, piece, stage, gemm, rep)):
            index = self.index(gemm * self.context.tiling.mma_tiles + rep, number)
            self.body.assign(self.body.at(self.fragments, index), value, "uint32")

    def _transposed(self, piece: Piece, stage: Expr, step: Expr, gemm: int, half: int) -> None:
        """Each warp decodes a quarter of the blob's depth, for all its rows, and transposes that 8 x 8 at a time."""
        body, context, lane = self.body, self.context, self.context.lane
        blob = context.blob_at(stage, gemm, context.warp // 4 * 2 + half)
        # Stand in for the lane whose rows, once transposed, are the ones that the instruction expects here.
        stand_in = body.let("stand_in", (lane // 8 + lane // 4 % 2 * 4) * 4 + lane % 4)
        for quarter in range(4):
            # One chain, or the compiler would keep the old fragments alive for a warp that takes no branch.
            test = body.condition(op("==", context.warp % 4, quarter))
            header = (f"if {test}", f"elif {test}", f"elif {test}", "else")[quarter]
            with body.block(header), body.loop("unit", 4, "unroll") as unit:
                registers = self.plan.recipes[gemm].registers[8 * quarter : 8 * quarter + 8]
                values = self._read(registers, piece, gemm, blob, step * 2 + half, unit, stand_in)
                for chunk in range(4):
                    even, odd = (word("transpose", value) for value in values[2 * chunk : 2 * chunk + 2])
                    pairs = [word("permute", even, odd, order) for order in (0x5410, 0x7632)]
                    body.share(*pairs)
                    for upper, pair in enumerate(pairs):
                        index = self.index(gemm * 2 + chunk // 2, half * 16 + unit * 4 + upper * 2 + chunk % 2)
                        body.assign(body.at(self.fragments, index), pair, "uint32")

    def _read(
        self, exprs: Sequence[Expr], piece: Piece, gemm: int, blob: Expr, row_block: Expr, warp: Expr, lane: Expr
    ) -> list[Expr]:
        """Load the words that these expressions of a recipe use, and put them in their place."""
        body, recipe, packing = self.body, self.plan.recipes[gemm], self.plan.packings[gemm]
        used, known = set(walk(*exprs)), dict[Expr, Expr]()

        def load(stem: str, words: list[Register], address: Expr, size: int) -> None:
            array = body.array(stem, len(words), "uint32")
            body.do("read_shared", body.address(array, access="w"), address, size)
            known.update((each, Register(f"{array}[{i}]", "uint32")) for i, each in enumerate(words))

        for half in range(2):
            first = 0
            for count in packing.pieces:
                words = [code_word(half * recipe.bits + first + i) for i in range(count)]
                if used.intersection(words):
                    load("codes", words, blob + packing.word_offset(half, warp, lane, first), 4 * count)
                first += count
        for number, stream in enumerate(recipe.group_fields):
            needed = [i for i in range(-(-stream.thread_bytes // 4)) if group_word(number, i) in used]
            count = next(c for c in (1, 2, 4) if c == 4 or not needed or needed[0] // c == needed[-1] // c)
            for first in sorted({i // count * count for i in needed}):
                address = blob + packing.field_offset(number, stream, warp, lane) + 4 * first
                words = [group_word(number, first + i) for i in range(count)]
                load(f"stream{number}", words, address, min(4 * count, stream.thread_bytes))
        for number, pair in enumerate(recipe.pairs):
            if self._lane_table is not None and pair in used:
                codes = substitute(recipe.nibbles[number // 4], known)
                known[pair] = word("look_up_pair", codes, number % 4, self._lane_table)
        coordinates = recipe.coordinates
        known.update(
            zip(coordinates.matrix, split_index(piece.rows.matrix, [axis.extent for axis in coordinates.matrix]))
        )
        for which in range(2):
            row = row_block * PACKED_ROWS + warp * WARP_ROWS + lane // 4 * 2 + which
            known[coordinates.thread_row(which)] = op("min", row, coordinates.row.extent - 1)
        values = [simplify(substitute(expr, known)) for expr in exprs]
        body.share(*values)
        return values
