"""Lay out each prepared operand in the order in which threads read it. No tiling enters, so one copy serves every M."""

from __future__ import annotations

from garrison_dsl.hardware.instructions import Instruction
from garrison_dsl.ir.expr import constant
from garrison_dsl.ir.packing import BLOB_DEPTH, BLOB_ROWS, HALF_DEPTH, THREAD_CODES, WARP_ROWS, Packing, Recipe
from garrison_dsl.ir.plan import Packed, Unpacked, extend
from garrison_dsl.layout import Layout

# An instruction gives a thread the rows g and g + 8. Storing rows 2g and 2g + 1 there makes its outputs neighbours.
DEALT_ROWS = Layout((8, 2, HALF_DEPTH), (2, 1, WARP_ROWS))


def run(plan: Unpacked) -> Packed:
    tuned = plan.tuned
    if tuned is None:
        return extend(plan, Packed, packings=())
    packings = (_packing(f"$packed{n}", r, tuned.instruction, tuned.matrices.count) for n, r in enumerate(plan.recipes))
    return extend(plan, Packed, packings=tuple(packings))


def verify(plan: Packed) -> None:
    for packing in plan.packings:
        assert packing.elements.inverse().size == WARP_ROWS * HALF_DEPTH == 32 * THREAD_CODES
        assert all(offset % 16 == 0 for offset in (*packing.stream_offsets, packing.blob_bytes))


def describe(plan: Packed) -> list[str]:
    lines = []
    for number, (recipe, packing) in enumerate(zip(plan.recipes, plan.packings)):
        bits = packing.blob_bytes * 8 / (BLOB_ROWS * BLOB_DEPTH)
        lines.append(
            f"acc{number}: blobs of {BLOB_ROWS} x {BLOB_DEPTH} in {packing.blob_bytes} bytes, {bits:g} bits each"
        )
        lines.append(f"  (depth block, row block, matrix) -> blob: {packing.blobs}")
        lines.append(f"  (lane, code) -> row + {WARP_ROWS} * depth: {packing.elements}")
        lines.append(f"  words in a thread's loads: {', '.join(map(str, packing.pieces))}")
        for index, (stream, offset) in enumerate(zip(recipe.streams, packing.stream_offsets)):
            lines.append(f"  stream{index}: at byte {offset}, {stream.owners} shares of {stream.thread_bytes} bytes")
    return lines or ["operands are read in place"]


def _packing(key: str, recipe: Recipe, instruction: Instruction, matrices: int) -> Packing:
    lanes, values = instruction.fragment.modes
    steps = Layout(HALF_DEPTH // instruction.k, WARP_ROWS * instruction.k)
    elements = DEALT_ROWS.compose(Layout.of(lanes, Layout.of(values, steps)))
    pieces = (4,) * (recipe.bits // 4) + tuple(size for size in (2, 1) if recipe.bits & size)
    offsets, end = [], BLOB_ROWS * BLOB_DEPTH * recipe.bits // 8
    for stream in recipe.streams:
        offsets.append(end)
        end += -(-stream.owners * stream.thread_bytes // 16) * 16
    depth, rows = (constant(axis.extent) for axis in (recipe.coordinates.depth, recipe.coordinates.row))
    blobs = Layout.compact((-(-depth // BLOB_DEPTH), -(-rows // BLOB_ROWS), matrices))
    return Packing(key, elements, pieces, tuple(offsets), end, blobs)
