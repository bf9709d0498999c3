"""The kernel that rewrites a B operand into panels, and reports what its values allow. A CTA writes one packed tile."""

from __future__ import annotations

from garrison_dsl.ir.expr import Expr, Int, op
from garrison_dsl.ir.simplify import is_multiple
from garrison_dsl.plan.launch import FAULTS
from garrison_dsl.plan.packing import K_TILE
from garrison_dsl.plan.panels import PANEL, QUAD, RUN, SMALLEST_GROUP, PanelPackStage, planes_of
from garrison_dsl.templates import intrinsics as ops
from garrison_dsl.templates.compat import Buffer, PrimExpr, T
from garrison_dsl.templates.declarations import Index, divide, let, local, modulo
from garrison_dsl.templates.scope import Scope


@T.macro
def kernel(scope: Scope, stage: PanelPackStage, block: Index, tid: Index) -> None:
    faults = T.alloc_var("int32", init=0)
    codes = local("codes", (RUN,), "int32")
    for turn in T.serial(PANEL // stage.threads):
        column = _Column(scope, stage, block, turn * stage.threads + tid)
        for run in T.serial(K_TILE // RUN):
            for slot in T.serial(RUN):
                k = scope.below(run, K_TILE // RUN) * RUN + scope.below(slot, RUN)
                code, fault = column.evaluate(k, stage.code, stage.code_faults)
                codes[slot] = code
                faults |= fault
            column.store_run(run, codes)
        for group in T.serial(K_TILE // SMALLEST_GROUP):
            k = scope.below(group, K_TILE // SMALLEST_GROUP) * SMALLEST_GROUP
            faults |= column.evaluate(k, stage.group_faults)[0]
        column.store_fields()
    if faults != 0:
        ops.red_or_b8(scope.tensor(FAULTS), 0, faults)


class _Column:
    """One column of a packed tile."""

    def __init__(self, scope: Scope, stage: PanelPackStage, block: Index, column: Index) -> None:
        self.scope, self.stage, self.packing, self.column = scope, stage, stage.packing, let("column", column)
        matrices, panels, k_tiles = stage.packing.shape
        self.start = let("tile_start", T.cast(block, "int64") * stage.packing.packed_tile_bytes)
        self.first_k = scope.below(let("k_tile", modulo(block, k_tiles)), k_tiles) * K_TILE
        panel = scope.below(let("panel", modulo(divide(block, k_tiles), panels)), panels)
        self.row = panel * PANEL + scope.below(self.column, PANEL)
        self.matrix = scope.below(let("matrix", divide(block, k_tiles * panels)), matrices)

    def evaluate(self, k: Expr, *exprs: Expr) -> list[PrimExpr]:
        """Padding repeats the last column or position. It meets zeros or is dropped, so it need only be finite."""
        axes, places = self.packing.coordinates, self.packing.coordinates.of_matrix(self.matrix)
        for axis, place, tile in ((axes.row, self.row, PANEL), (axes.k, self.first_k + k, K_TILE)):
            places[axis] = place if is_multiple(axis.extent, tile) else op("min", place, axis.extent - 1)
        return self.scope.evaluate_all([self.scope.at(each, places) for each in exprs], "int32")

    @T.inline
    def store_run(self, run: Index, codes: Buffer) -> None:
        for plane in planes_of(sum(self.packing.load_words)):
            quads = 8 // plane.width
            for index in tuple(range(plane.width)):
                word = T.alloc_var("uint32", init=0)
                for slot in T.serial(quads * QUAD):
                    bits = codes[index * quads * QUAD + slot] >> plane.first & (1 << plane.width) - 1
                    word |= T.cast(bits, "uint32") << T.cast(slot % QUAD * 8 + slot // QUAD * plane.width, "uint32")
                self._store(32, self.packing.word_offset(run, self.column, plane.first + index), word)

    @T.inline
    def store_fields(self) -> None:
        for number, field in list(enumerate(self.stage.group_fields)):
            entries = K_TILE // field.group_size // field.in_an_entry
            for index in T.serial(entries):
                entry = T.alloc_var("int32", init=0)
                for place in T.serial(field.in_an_entry):
                    group = self.scope.below(index * field.in_an_entry + place, entries * field.in_an_entry)
                    entry |= self.evaluate(group * Int(field.group_size), field.code)[0] << place * field.bits
                offset = self.packing.field_offset(number, field, index * field.in_an_entry, self.column)
                self._store(field.entry_bits, offset, entry)

    def _store(self, bits: int, offset: Index, value: PrimExpr) -> None:
        index = divide(self.start + offset, bits // 8)
        ops.st_global[bits](self.scope.tensor(self.packing.key), index, value)
