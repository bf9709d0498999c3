"""The kernel that `prepare` runs: it rewrites a B operand into packed tiles, and reports what its values allow."""

from __future__ import annotations

from itertools import groupby

from garrison_dsl.ir.addresses import split_index
from garrison_dsl.ir.expr import Expr, Int, constant
from garrison_dsl.ir.lowered import bit_field, word
from garrison_dsl.plan.launch import FAULTS
from garrison_dsl.plan.packing import HALF_K_TILE, K_TILE, PACKED_ROWS, THREAD_CODES, WARP_ROWS
from garrison_dsl.plan.stages import PackStage
from garrison_dsl.plan.stores import Store
from garrison_dsl.plan.tiling import WARP, WARPGROUP
from garrison_dsl.templates import intrinsics as ops
from garrison_dsl.templates.compat import Buffer, T
from garrison_dsl.templates.declarations import Index, let, local
from garrison_dsl.templates.scope import Places, Scope


@T.macro
def kernel(scope: Scope, stage: PackStage, block: Index, tid: Index) -> None:
    recipe, packing = stage.recipe, stage.packing
    k_half, warp, lane = tid // WARPGROUP, tid // WARP % 4, tid % WARP
    tile = _PackedTile(scope, stage, block, warp)
    codes = local("codes", (THREAD_CODES,), "int32")
    for slot in T.serial(THREAD_CODES):
        element = scope.count(packing.elements(scope.below(lane, WARP), scope.below(slot, THREAD_CODES)))
        here = tile.places(element % WARP_ROWS, k_half * HALF_K_TILE + element // WARP_ROWS)
        code, faults = scope.evaluate_all([scope.at(recipe.code, here), scope.at(recipe.faults, here)], "int32")
        codes[slot] = code
        ops.red_or_b8(scope.tensor(FAULTS), 0, faults)
    for index in tuple(range(recipe.bits)):
        tile.store(32, packing.word_offset(k_half, warp, lane, index), _word(scope, stage, codes, index))
    for number, field in list(enumerate(recipe.group_fields)):
        if k_half == 0 and lane % (WARP if field.shared else 4) == 0:
            for entry in T.serial(2 * K_TILE // field.group_size):
                here = tile.places(lane // 4 * 2 + entry % 2, entry // 2 * field.group_size)
                byte = packing.field_offset(number, field, warp, lane) + entry * (field.bits // 8)
                tile.store(field.bits, byte, scope.at(field.code, here))


class _PackedTile:
    def __init__(self, scope: Scope, stage: PackStage, block: Index, warp: Index) -> None:
        self.scope, self.packing, self.coordinates = scope, stage.packing, stage.recipe.coordinates
        self.number = scope.below(block, stage.packing.tiles.size)
        k_tile, row_block, self.matrix = stage.packing.tiles.coordinate(self.number)
        self.first_k = let("first_k", scope.count(k_tile * K_TILE))
        self.first_row = let("first_row", scope.count(row_block * PACKED_ROWS) + warp * WARP_ROWS)

    def places(self, row: Index, k: Index) -> Places:
        """Padding repeats the last row or position. It meets zeros or is dropped, so it need only be finite."""
        axes = self.coordinates
        return {
            **dict(zip(axes.matrix, split_index(self.matrix, [axis.extent for axis in axes.matrix]))),
            axes.row: let("row", T.min(self.first_row + row, constant(axes.row.extent) - 1)),
            axes.k: let("k", T.min(self.first_k + k, constant(axes.k.extent) - 1)),
        }

    def store(self, bits: int, byte: Index, value: Expr) -> None:
        per_tile = self.packing.packed_tile_bytes * 8 // bits
        index = self.number * per_tile + self.scope.below(byte // (bits // 8), per_tile)
        self.scope.store([Store(self.packing.key, bits, index, value)])


def _word(scope: Scope, stage: PackStage, codes: Buffer, index: int) -> Expr:
    """One of a thread's words. Bits that are neighbours both in a code and in the word move together."""
    result: Expr = Int(0)
    for slot, places in enumerate(stage.recipe.places):
        here = [(bit, place % 32) for bit, place in enumerate(places) if place // 32 == index]
        for _, span in groupby(enumerate(here), key=lambda item: (item[1][0] - item[0], item[1][1] - item[0])):
            moved = [pair for _, pair in span]
            code = scope.symbol(codes[slot], low=-(2**31))
            result = word("deposit", result, bit_field(code, moved[0][0], len(moved)), moved[0][1])
    return result
