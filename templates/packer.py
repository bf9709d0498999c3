"""The kernel that rewrites a B operand into packed tiles. For `prepare`, it also reports what its values allow."""

from __future__ import annotations

from functools import partial
from itertools import groupby

from garrison_dsl.ir.addresses import locate
from garrison_dsl.ir.expr import Expr, Int, op, product, rewrite
from garrison_dsl.ir.lowered import Axis, Code, Slot, bit_field, load, word
from garrison_dsl.ir.simplify import is_multiple, simplify
from garrison_dsl.ir.storage import Storage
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
    k_half = tid // WARPGROUP
    warp = tid // WARP % 4
    lane = tid % WARP
    tile = _PackedTile(scope, stage, block, warp)
    codes = local("codes", (THREAD_CODES,), "int32")
    if FAULTS in scope.parameters:
        for slot in T.serial(THREAD_CODES):
            here = tile.element(k_half, lane, scope.below(slot, THREAD_CODES))
            code, faults = scope.evaluate_all([scope.at(recipe.code, here), scope.at(recipe.faults, here)], "int32")
            codes[slot] = code
            ops.red_or_b8(scope.tensor(FAULTS), 0, faults)
    else:  # This runs on each call, so it is unrolled: neighbouring codes then share their loads.
        code_of_element = rewrite(recipe.code, partial(_from_its_word, scope))
        every = [scope.at(code_of_element, tile.element(k_half, lane, Int(slot))) for slot in range(THREAD_CODES)]
        for slot, code in list(enumerate(scope.evaluate_all(every, "int32"))):
            codes[slot] = code
    for index in tuple(range(recipe.bits)):
        byte = packing.word_offset(scope.below(k_half, 2), scope.below(warp, 4), scope.below(lane, WARP), index)
        tile.store(32, byte, _word(scope, stage, codes, index))
    for number, field in list(enumerate(recipe.group_fields)):
        if k_half == 0 and lane % (WARP if field.shared else 4) == 0:
            for entry in T.serial(2 * K_TILE // field.group_size):
                number_of_entry = scope.below(entry, 2 * K_TILE // field.group_size)
                row = scope.below(lane, WARP) // 4 * 2 + number_of_entry % 2
                here = tile.places(row, number_of_entry // 2 * field.group_size)
                first = packing.field_offset(number, field, scope.below(warp, 4), scope.below(lane, WARP))
                tile.store(field.bits, first + number_of_entry * (field.bits // 8), scope.at(field.code, here))


class _PackedTile:
    """A warp's 16 rows of one packed tile."""

    def __init__(self, scope: Scope, stage: PackStage, block: Index, warp: Index) -> None:
        self.scope, self.packing, self.coordinates = scope, stage.packing, stage.recipe.coordinates
        k_tiles, n_tiles, per_matrix = self.packing.k_tiles, self.packing.n_tiles, self.packing.tiles_of_a_matrix
        self.number = scope.below(block, per_matrix * self.packing.matrices)
        k_tile, row_block, self.matrix = (
            self.number % k_tiles,
            self.number // k_tiles % n_tiles,
            self.number // per_matrix,
        )
        self.first_k = scope.below(let("k_tile", scope.count(k_tile)), k_tiles) * K_TILE
        row_block = scope.below(let("row_block", scope.count(row_block)), n_tiles)
        self.first_row = row_block * PACKED_ROWS + scope.below(warp, 4) * WARP_ROWS

    def element(self, k_half: Index, lane: Index, slot: Expr) -> Places:
        """Where one of a thread's codes comes from."""
        element = self.packing.elements(self.scope.below(lane, WARP), slot)
        return self.places(element % WARP_ROWS, self.scope.below(k_half, 2) * HALF_K_TILE + element // WARP_ROWS)

    def places(self, row: Expr, k: Expr) -> Places:
        """Padding repeats the last row or position. It meets zeros or is dropped, so it need only be finite."""
        axes = self.coordinates
        return {
            **axes.of_matrix(self.matrix),
            axes.row: _held_inside(self.first_row + row, axes.row, PACKED_ROWS),
            axes.k: _held_inside(self.first_k + k, axes.k, K_TILE),
        }

    def store(self, bits: int, byte: Expr, value: Expr) -> None:
        per_tile = self.packing.packed_tile_bytes * 8 // bits
        index = self.number * per_tile + byte // (bits // 8)
        self.scope.store([Store(self.packing.key, bits, index, value)])


def _held_inside(place: Expr, axis: Axis, tile: int) -> Expr:
    return simplify(place if is_multiple(axis.extent, tile) else op("min", place, axis.extent - 1))


def _from_its_word(scope: Scope, expr: Expr) -> Expr:
    """A narrow code, read as part of a 32-bit word. nvcc joins the loads of words into vectors, but not of bytes."""
    if isinstance(expr, Code) and isinstance(slot := expr.value, Slot) and slot.type == expr.type:
        tensor = scope.tensors[slot.tensor]
        place = locate(tensor, slot)
        stored = Storage(tensor.format, tensor.shape).tensors[place.key.partition(".")[2]]
        has_whole_words = simplify(product(*stored.shape) * stored.word.bits % 32) == Int(0)
        if place.bits <= 8 and not place.straddles and has_whole_words:
            return bit_field(load(place.key, 32, place.byte() // 4), place.byte() % 4 * 8 + place.shift, place.bits)
    return expr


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
