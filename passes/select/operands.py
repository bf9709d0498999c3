"""For `select`: how rows find their weight matrix, and how the row operand reaches shared memory."""

from __future__ import annotations

import math

from garrison_dsl.hardware.instructions import Carrier, Instruction
from garrison_dsl.ir.addresses import flat_index, locate
from garrison_dsl.ir.expr import Expr, Int, Segment, constant, op, product, substitute, walk
from garrison_dsl.ir.formats import Format
from garrison_dsl.ir.kernels import Tensor
from garrison_dsl.ir.lowered import Axis, Code, Slot, Within, guarded, word
from garrison_dsl.ir.numbers import nearest_code
from garrison_dsl.ir.simplify import Linear, at, group_size, simplify
from garrison_dsl.ir.text import show
from garrison_dsl.plan.packing import K_TILE
from garrison_dsl.plan.results import Elementwise, Factored, Matrices, Operand, RowSource

STAGED = "$staged"
MOST_MATRICES = 2048  # their table lies in shared memory
COPY_BYTES = 16


class Unfit(Exception):
    """Why a faster way cannot be taken."""


def find_matrices(plan: Factored) -> Matrices:
    rows = {axis.name for axis in plan.rows}
    selectors: list[Within] = []
    for operand in plan.b_operands:
        whole = product(operand.value, *operand.late)
        found = [each for each in walk(whole) if isinstance(each, Within) and each.indices and each.indices <= rows]
        found = [each for each in found if not any(each in walk(other.value) for other in found)]
        if substitute(whole, dict.fromkeys(found, Int(0))).indices & rows:
            raise Unfit("the column operand varies with the row other than by a choice of whole matrices")
        if operand is not plan.b_operands[0] and found != selectors:
            raise Unfit("the sums choose their matrices differently")
        selectors = found
    if not selectors:
        return Matrices("flat")
    if not all(isinstance(each.size, Int) and each.size.value for each in selectors):
        raise Unfit(f"{show(selectors[0])} chooses among matrices whose number is zero or not fixed")
    last_used = max(number for number, axis in enumerate(plan.rows) if any(axis.name in s.indices for s in selectors))
    if last_used < len(plan.rows) - 1:
        return Matrices("batched", tuple(selectors), batch_axes=last_used + 1)
    matrices = Matrices("gathered", tuple(selectors))
    match selectors, plan.rows:
        case [Within(Segment(offsets, position))], (row,) if position == row:
            (length,) = plan.tensors[offsets].shape
            if isinstance(length, Int) and length.value:
                matrices = Matrices("ragged", tuple(selectors), segments=length.value - 1)
    if matrices.groups - 2 > MOST_MATRICES:
        raise Unfit(f"rows choose among {matrices.groups - 2} matrices, and the tile table holds {MOST_MATRICES}")
    return matrices


def row_source(
    plan: Factored, matrices: Matrices, instruction: Instruction, value: Expr, scales: tuple[Expr, ...]
) -> tuple[RowSource, Elementwise | None]:
    """Rows are copied from where they lie if they are dense runs of the carrier, and are staged otherwise."""
    operand, carrier = plan.a_operands[0], instruction.b_type
    axis, length, present = operand.along, constant(operand.along.extent), operand.guard
    per_copy, (scale, scale_group_size) = COPY_BYTES * 8 // instruction.bits, _scale_word(operand, instruction, scales)
    start, staging = _dense_start(plan, value, carrier, axis), None
    if isinstance(value, Slot) and start is not None and length % per_copy == 0 and carrier.bits == instruction.bits:
        key = locate(plan.tensors[value.tensor], value).key
    elif carrier.bits < 8:
        # Such a carrier exists only on the chip.
        code = guarded(present, Code(value, carrier))
        return RowSource("", Int(0), Int(1), length, None, scale, scale_group_size, code), None
    else:
        staging = _staging(plan, value, carrier, -(-length // per_copy) * per_copy)
        key, length, present = STAGED, constant(staging.axes[-1].extent), Int(1)
        start = simplify(flat_index(staging.axes[:-1], staging.tensor.shape[:-1]) * length)
    by_tiles = plan.request.target.has_tma and matrices.kind != "gathered" and present == Int(1)
    pitch = _pitch(plan, start, length) if by_tiles else None
    return RowSource(key, start, present, length, pitch, scale, scale_group_size), staging


def _staging(plan: Factored, value: Expr, carrier: Carrier, length: int) -> Elementwise:
    """A dense copy in the carrier, with each row padded with zeros to `length`."""
    axis, present = plan.a_operands[0].along, plan.a_operands[0].guard
    used = tuple(each for each in plan.rows if each.name in value.indices | present.indices)
    padded = Axis(axis.name, Int(length))
    inside = simplify(op("<", padded, axis.extent))
    if inside != Int(1):
        value = substitute(value, {axis: Within(padded, axis.extent)})
    shape = (*(each.extent for each in used), Int(length))
    tensor = Tensor(STAGED, Format.plain(carrier, len(shape)), shape)
    return Elementwise(tensor, (*used, padded), guarded(present * inside, value), overflows=carrier.bits == 16)


def _scale_word(operand: Operand, instruction: Instruction, scales: tuple[Expr, ...]) -> tuple[Expr | None, int]:
    """The word for the run that starts at the summed index, and the run's length."""
    axis, block = operand.along, instruction.scale
    if block is None:
        scale = word("as_bits", op("*", guarded(operand.guard, product(*scales)), 1.0)) if scales else None
        return scale, math.gcd(K_TILE, *(group_size(each, axis) for each in scales))
    code = guarded(operand.guard, Code(scales[0], block.type)) if scales else Int(nearest_code(block.type, 1))
    last, codes = (constant(axis.extent) - 1) // block.group_size, Int(0)
    for byte in range(instruction.scale_depth // block.group_size):
        place = op("min", axis // block.group_size + byte, last) * block.group_size
        codes = word("deposit", codes, substitute(code, {axis: place}), 8 * byte)
    return codes, instruction.scale_depth


def _dense_start(plan: Factored, value: Expr, carrier: Carrier, axis: Axis) -> Expr | None:
    """The element at which a row starts, if the row is an aligned, dense run of the carrier type."""
    if not isinstance(value, Slot) or value.type != carrier:
        return None
    place = locate(plan.tensors[value.tensor], value)
    bit = simplify(place.byte() * 8 + place.shift)
    first = at(bit, {axis: Int(0)})
    step = Linear.of(bit - first)
    dense = step.terms == {axis: carrier.bits} and not step.constant
    return simplify(first // carrier.bits) if dense and Linear.of(first).divisor % (8 * COPY_BYTES) == 0 else None


def _pitch(plan: Factored, start: Expr, length: int) -> int | None:
    row = simplify(flat_index(plan.rows, [axis.extent for axis in plan.rows]))
    pitch = Linear.of(start).divisor or length
    return pitch if pitch >= length and not Linear.of(start - row * pitch).divisor else None
