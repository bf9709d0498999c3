"""The program that `prepare` runs: it rewrites a column operand into blobs, and reports what its values allow."""

from __future__ import annotations

from itertools import groupby

from garrison_dsl.ir.addresses import split_index
from garrison_dsl.ir.expr import Expr, Int, op
from garrison_dsl.ir.lowered import Axis, Register, Var, bit_field, word
from garrison_dsl.ir.program import Program
from garrison_dsl.ir.simplify import at
from garrison_dsl.plan.packing import HALF_K_TILE, K_TILE, PACKED_ROWS, THREAD_CODES, WARP_ROWS, Packing, Recipe
from garrison_dsl.templates.body import Body

FAULTS = "$faults"
THREADS = 256  # a block writes one blob, and a thread what one consumer reads of one half


def write_packer(body: Body, recipe: Recipe, packing: Packing) -> Program:
    body.line("thread = T.get_thread_binding()")
    thread, blob = Var("thread", THREADS - 1), Var("block", packing.tiles.size - 1)
    half, warp, lane = thread // 128, thread // 32 % 4, thread % 32
    depth_block, row_block, matrix = packing.tiles.coordinate(blob)
    coordinates, start = recipe.coordinates, blob * packing.packed_tile_bytes
    tensor = body.pointer(packing.key, written=True)

    def places(row: Expr, depth: Expr) -> dict[Axis, Expr]:
        # Padding repeats the last row or step: it meets zeros or is dropped, and only has to be finite.
        found = dict(zip(coordinates.matrix, split_index(matrix, [axis.extent for axis in coordinates.matrix])))
        found[coordinates.row] = body.let(
            "row", op("min", row_block * PACKED_ROWS + warp * WARP_ROWS + row, coordinates.row.extent - 1)
        )
        found[coordinates.depth] = body.let(
            "depth", op("min", depth_block * K_TILE + depth, coordinates.depth.extent - 1)
        )
        return found

    codes = body.array("codes", THREAD_CODES, "int32")
    with body.loop("slot", THREAD_CODES) as slot:
        element = body.let("element", packing.elements(lane, slot))
        here = places(element % WARP_ROWS, half * HALF_K_TILE + element // WARP_ROWS)
        code, faults = at(recipe.code, here), at(recipe.faults, here)
        body.share(code, faults)
        body.assign(body.at(codes, slot), code)
        body.do("or8", body.pointer(FAULTS, written=True), 0, faults)
    for index in range(recipe.bits):
        body.do(
            "store32", tensor, (start + packing.word_offset(half, warp, lane, index)) // 4, _word(recipe, codes, index)
        )
    for number, stream in enumerate(recipe.group_fields):
        writes = op("==", half, 0) * op("==", lane % (32 if stream.shared else 4), 0)
        with body.when(writes), body.loop("entry", 2 * K_TILE // stream.group_size) as entry:
            code = at(stream.code, places(lane // 4 * 2 + entry % 2, entry // 2 * stream.group_size))
            first = (start + packing.field_offset(number, stream, warp, lane)) // (stream.bits // 8)
            body.do(f"store{stream.bits}", tensor, first + entry, code)
    return body.finish(Int(packing.tiles.size), THREADS, fuses_multiply_add=False)


def _word(recipe: Recipe, codes: str, index: int) -> Expr:
    result: Expr = Int(0)
    for slot, places in enumerate(recipe.places):
        here = [(bit, place % 32) for bit, place in enumerate(places) if place // 32 == index]
        for _, neighbours in groupby(here, key=lambda pair: pair[1] - pair[0]):
            run = list(neighbours)
            spans = [list(span) for _, span in groupby(enumerate(run), key=lambda item: item[1][0] - item[0])]
            for span in spans:
                bit, place = span[0][1]
                result = word(
                    "deposit", result, bit_field(Register(f"{codes}[{slot}]", "int32"), bit, len(span)), place
                )
    return result
