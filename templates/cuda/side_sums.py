"""The sums that the main loop leaves out. Each warp multiplies them for its own outputs, a few n8 blocks at a time.

Fragments come straight from global memory. Both operands may take K in any order, so a thread takes eight neighbours.
"""

from __future__ import annotations

from collections.abc import Callable

from garrison_dsl.ir.expr import Expr, Int, op
from garrison_dsl.ir.lowered import Code, word
from garrison_dsl.ir.simplify import is_multiple, simplify
from garrison_dsl.plan.operands import SideSum
from garrison_dsl.templates.compat import Buffer, PrimExpr, T
from garrison_dsl.templates.cuda import ptx
from garrison_dsl.templates.cuda.cta import Cta
from garrison_dsl.templates.cuda.instruction import side_mma_sync
from garrison_dsl.templates.declarations import Index, clear, local
from garrison_dsl.templates.words import read_in_words

Places = dict[Expr, Expr]
_RUN, _DEPTH = 8, 32  # a thread's neighbours along K, and what four threads have together


class SideSums:
    """`lines` has the places of a thread's two lines of each MMA tile, and `across` gives those of one along its N."""

    def __init__(self, cta: Cta, blocks: int, lines: list[Places], across: Callable[[Index], Places]) -> None:
        self.cta, self.scope, self.blocks, self.lines, self.across = cta, cta.scope, blocks, lines, across
        self.sums = [local("side_sums", (len(lines) * blocks * 2,), "float32") for _ in cta.stage.side_sums]

    @T.inline
    def multiply(self, first_block: Index) -> None:
        for side, sums in list(zip(self.cta.stage.side_sums, self.sums)):
            clear(sums)
            for trip in T.serial(self.scope.index(op("cdiv", side.k.extent, _DEPTH))):
                self._multiply(side, sums, first_block, trip)

    def total(self, number: int, tile: Index, n8: Index, line: Index, in_block: Index) -> Expr:
        return self.scope.symbol(self.sums[number][(tile * self.blocks + n8 % self.blocks) * 4 + line * 2 + in_block])

    @T.inline
    def _multiply(self, side: SideSum, sums: Buffer, first_block: Index, trip: Index) -> None:
        scope, carrier, tiles = self.scope, str(side.instruction.a_type), len(self.lines) // 2
        mma, operands = (
            side_mma_sync(scope, side.instruction),
            (side.b, side.a) if self.cta.tiling.swapped else (side.a, side.b),
        )
        first = scope.fragment("first_frag", (tiles, 2, 4), carrier, 16)
        for line, places in list(enumerate(self.lines)):
            for number, value in list(enumerate(self._words(side, operands[0], places, trip))):
                ptx.mov_b32(first[line // 2, number // 2, number % 2 * 2 + line % 2, 0], value)
        second = scope.fragment("second_frag", (self.blocks, 2, 2), carrier, 16)
        for n8 in T.unroll(self.blocks):
            places = self.across((first_block + n8) * 8 + self.cta.lane // 4)
            for number, value in list(enumerate(self._words(side, operands[1], places, trip))):
                ptx.mov_b32(second[n8, number // 2, number % 2, 0], value)
        for n8 in T.unroll(self.blocks):
            for step, tile in [(step, tile) for step in (0, 1) for tile in range(tiles)]:
                mma(sums[(tile * self.blocks + n8) * 4], first[tile, step, 0, 0], second[n8, step, 0, 0])

    def _words(self, side: SideSum, operand: Expr, places: Places, trip: Index) -> list[PrimExpr]:
        """Past the end of K, the last ones are read again, and replaced by zeros."""
        scope, length, codes = self.scope, side.k.extent, list[Expr]()
        run = scope.below(trip, op("cdiv", length, _DEPTH)) * 4 + scope.below(self.cta.lane, 32) % 4
        for element in range(_RUN):
            wanted = run * _RUN + element
            k = (
                op("min", run, length // _RUN - 1) * _RUN + element
                if is_multiple(length, _RUN)
                else op("min", wanted, length - 1)
            )
            value = scope.at(operand, {**places, side.k: k})
            code = read_in_words(scope, simplify(Code(value, side.instruction.a_type, overflows=True)), in_vectors=True)
            codes.append(op("where", simplify(op("<", wanted, length)), code, Int(0)))
        return scope.evaluate_all((word("prmt", *codes[i : i + 2], 0x5410) for i in range(0, _RUN, 2)), "uint32")
