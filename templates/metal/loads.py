"""The wide loads of Metal's kernels over panels: a run of a column's codes, and eight neighbours of a row of A."""

from __future__ import annotations

from itertools import accumulate

from garrison_dsl.ir.expr import Bitcast, Expr, op
from garrison_dsl.ir.lowered import Slot, Within, bit_field, field_key, guarded
from garrison_dsl.ir.simplify import is_multiple
from garrison_dsl.plan.packing import K_TILE
from garrison_dsl.plan.stages import PanelStage
from garrison_dsl.templates.compat import Buffer, PrimExpr, T
from garrison_dsl.templates.declarations import Index, clear, local
from garrison_dsl.templates.intrinsics import VALUE, Ref, intrinsic
from garrison_dsl.templates.lanes import Panel, Run
from garrison_dsl.templates.tiles import Tile

PIECE = 8  # the positions along K that a thread decodes or loads together
HEADER = "garrison/metal_lanes.h"
_ld_words = {count: intrinsic(f"ld_words{count}", Ref("local", "uint32"), VALUE, VALUE, VALUE) for count in (1, 2, 4)}


def load_run(panel: Panel, start: PrimExpr, run: Index, column: Index, to: Buffer, first: Index) -> None:
    loads = panel.packing.load_words
    for count, word in zip(loads, accumulate(loads, initial=0)):
        _ld_words[count](to[first + word], panel.tensor, start, panel.packing.word_offset(run, column, word))


def loaded_run(start: PrimExpr, run: Index, column: Index, words: Buffer, first: Index) -> Run:
    """One that `load_run` has loaded."""
    return Run(start, run, column, lambda index: words[first + index])


class Piece:
    """Piece number `number` of one of a tile's rows. Past the end of K it is 0."""

    def __init__(self, tile: Tile, stage: PanelStage, row: Index, number: Index) -> None:
        self.scope, self.stage, self.k, self.places = tile.scope, stage, stage.products[0].k, tile.row(row)
        self.first = self.scope.below(number, op("cdiv", self.k.extent, K_TILE) * (K_TILE // PIECE)) * PIECE
        self.carrier = stage.panels.gemm_dot.a_type
        self.is_dense = stage.a_start is not None and is_multiple(self.k.extent, PIECE)

    @T.inline
    def words(self) -> Buffer:
        """The stored bits of a dense piece."""
        slot, count, scope = self.stage.panels.a_value, self.carrier.bits // 4, self.scope
        assert isinstance(slot, Slot) and self.stage.a_start is not None
        words = local("a_words", (count,), "uint32")
        clear(words)
        if scope.holds(op("<", self.first, self.k.extent)):
            member = scope.tensors[slot.tensor].format.paths[slot.field].members[0]
            element = scope.at(self.stage.a_start, self.places) + self.first
            start = scope.evaluate(element * (self.carrier.bits // 8), "int64")
            for word in tuple(range(0, count, 4)):
                _ld_words[4](words[word], scope.tensor(field_key(slot.tensor, member.name)), start, word * 4)
        return words

    def floats(self) -> list[PrimExpr]:
        values = self._loaded() if self.is_dense else [self._computed(self.first + i) for i in range(PIECE)]
        return self.scope.evaluate_all(values, "float32")

    def _loaded(self) -> list[Expr]:
        words, bits = self.words(), self.carrier.bits
        codes = [self.scope.symbol(words[index]) for index in range(bits // 4)]
        if bits < 32:
            codes = [bit_field(code, first, bits) for code in codes for first in (0, bits)]
        return [Bitcast(self.carrier, code) for code in codes]

    def _computed(self, k: Expr) -> Expr:
        place = k if is_multiple(self.k.extent, K_TILE) else Within(k, self.k.extent)
        value = self.scope.at(op("*", self.stage.panels.a_value, 1.0), {**self.places, self.k: place})
        return guarded(self.scope.at(op("<", k, self.k.extent), {}), value)
