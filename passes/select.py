"""Choose the path, the instruction, each operand's carrier, and where each factor is applied."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from garrison_dsl.hardware.instructions import Carrier, Instruction
from garrison_dsl.ir.expr import Expr, Int, Real, Segment, constant, op, substitute, walk
from garrison_dsl.ir.lowered import Accumulator, Guarded, Number, Slot, guarded
from garrison_dsl.ir.numbers import contains_type
from garrison_dsl.ir.packing import BLOB_DEPTH
from garrison_dsl.ir.plan import ORDER, Factored, Operand, Rejection, Selected, Tuned, extend, product
from garrison_dsl.ir.simplify import grain, simplify
from garrison_dsl.ir.text import show
from garrison_dsl.ir.types import BFLOAT16, FLOAT16
from garrison_dsl.passes.contract import factors_of, show_elementwise
from garrison_dsl.passes.cores import core_values, exact_unit, finite
from garrison_dsl.passes.factor import sorted_position
from garrison_dsl.passes.rows import Unfit, find_matrices, row_source

LONGEST_INTEGER_SUM = 2**31 // 128**2 - 1


@dataclass(frozen=True)
class _Choice:
    instruction: Instruction
    row_value: Expr  # in the carrier
    row_unit: float = 1.0
    row_scales: tuple[Expr, ...] = ()
    column_units: tuple[float, ...] = ()
    promotion: int | None = None


def run(plan: Factored) -> Selected:
    if not plan.gemms or plan.request.target.backend != "cuda":
        return extend(plan, Selected, tuned=None, rejections=())
    rejections: list[Rejection] = []
    try:
        tuned = _tuned(plan, rejections)
    except Unfit as unfit:
        tuned, rejections = None, [Rejection("the tuned path", str(unfit))]
    return extend(plan, Selected, tuned=tuned, rejections=tuple(rejections))


def verify(plan: Selected) -> None:
    if tuned := plan.tuned:
        assert all(each in plan.request.target.instructions for each in tuned.instructions)
        assert tuned.promotion is None or tuned.promotion % tuned.instruction.k == 0
        assert len(tuned.column_units) == len(plan.gemms)


def describe(plan: Selected) -> list[str]:
    lines = [f"path: {plan.path}"]
    if tuned := plan.tuned:
        source, instruction = tuned.source, tuned.instruction
        lines += [f"instruction: {each.opcode()}" for each in tuned.instructions]
        lines.append(f"carriers: row {instruction.row_carrier}, column {instruction.column_carrier}")
        lines.append(f"rows: {tuned.matrices.kind}" + ", column operand transposed in registers" * tuned.transposed)
        lines += [f"stage {show_elementwise(tuned.staging)}"] if tuned.staging else []
        lines.append(f"row operand: {source.key}, {'by tiles' if source.pitch else 'row by row'}")
        lines += [f"promotion: every {tuned.promotion} products"] if tuned.promotion else []
    elif plan.gemms:
        lines += ["instruction: float32 multiply-add", "carriers: row float32, column float32"]
    lines += [f"scale {show(scale)}: {place}" for scale, place in scale_places(plan)]
    return lines + [f"not {rejection.what}: {rejection.why}" for rejection in plan.rejections]


def scale_places(plan: Selected) -> Iterator[tuple[Expr, str]]:
    for row, column in zip(plan.row_operands, plan.column_operands):
        for operand in (row, column):
            inner = operand.form.scales if operand.form else ()
            if plan.tuned is None:
                yield from ((scale, "decoded first, in float32") for scale in (*inner, *operand.late, *operand.outer))
                continue
            first = "decoded first, " + ("while staging" if operand is row else "in registers")
            place = "promoted: applied to partial sums" if plan.tuned.instruction.bits == 8 else first
            yield from ((scale, place) for scale in inner)
            yield from ((scale, first) for scale in operand.late)
            yield from ((scale, "in the epilogue") for scale in operand.outer)


def _tuned(plan: Factored, rejections: list[Rejection]) -> Tuned:
    _check_operands(plan)
    matrices = find_matrices(plan)
    choice = _narrow(plan, rejections) or _wide(plan)
    chosen = choice.instruction
    carriers = chosen.column_carrier, chosen.row_carrier
    alike = tuple(
        each for each in plan.request.target.instructions if (each.column_carrier, each.row_carrier) == carriers
    )
    source, staging = row_source(plan, matrices, chosen.row_carrier, choice.row_value, choice.row_scales)
    transposed = plan.column_operands[0].along == plan.column
    units = choice.column_units or (1.0,) * len(plan.gemms)
    epilogue = _epilogue(plan, choice.row_unit)
    return Tuned(alike, transposed, matrices, source, staging, choice.promotion, units, epilogue)


def _check_operands(plan: Factored) -> None:
    request, first = plan.request, plan.column_operands[0]
    needed = {name for operand in plan.column_operands for name in _weights(plan, operand)}
    if computed := needed - {argument.name for argument in request.kernel.arguments}:
        raise Unfit(
            f"the column operand reads '{min(computed)}', which is computed on each call and so cannot be packed"
        )
    if missing := sorted(needed - request.prepared):
        call = ", ".join(f"{name}={name}" for name in missing)
        raise Unfit(f"'{missing[0]}' is not prepared, so it is read in place; call kernel.prepare({call})")
    if request.trust == "nothing":
        raise Unfit("some prepared values overflow the carrier")
    if 0 in (constant(plan.column.extent), *(constant(gemm.axis.extent) for gemm in plan.gemms)):
        raise Unfit("the column operand is empty")
    row = plan.row_operands[0]
    for gemm, other_row, column in zip(plan.gemms, plan.row_operands, plan.column_operands):
        renamed = {gemm.axis: row.along}
        same_rows = (substitute(other_row.value, renamed), other_row.guard) == (row.value, row.guard)
        if gemm.axis.extent != row.along.extent or not same_rows:
            raise Unfit("the sums have different row operands, and one main loop streams only one")
        index = column.group_index and substitute(column.group_index, renamed)
        if (column.along == plan.column) != (first.along == plan.column) or index != first.group_index:
            raise Unfit("the sums' column operands are packed in different orders")


def _weights(plan: Factored, operand: Operand) -> Iterator[str]:
    """The tensors that packing reads. What only picks a matrix is left for the call."""
    rows = {axis.name for axis in plan.rows}
    picked = {each: Int(0) for each in walk(operand.value) if each.indices and each.indices <= rows}
    for each in walk(substitute(operand.unsorted, picked)):
        match each:
            case Slot(name) | Segment(name) | Number(name) if name != ORDER:
                yield name


def _narrow(plan: Factored, rejections: list[Rejection]) -> _Choice | None:
    row = plan.row_operands[0]
    if not row.form or core_values(row) is None:
        return None
    offered = [each for each in plan.request.target.instructions if each.bits == 8]
    # Integers prefer the integer instruction, whose sums are exact.
    offered.sort(key=lambda each: each.sums_integers != (row.form and row.form.core.integer))
    try:
        run = _promotion_run(plan)
        for instruction in offered:
            row_unit = exact_unit(row, instruction.row_carrier)
            units = [exact_unit(column, instruction.column_carrier) for column in plan.column_operands]
            if row_unit and all(units):
                value = row.form.core if row_unit == 1 else op("*", row.form.core, 1 / row_unit)
                exact = instruction.sums_integers and constant(row.along.extent) <= LONGEST_INTEGER_SUM
                promotion = run or (None if exact else BLOB_DEPTH)
                return _Choice(instruction, value, row_unit, row.form.scales, tuple(filter(None, units)), promotion)
        carriers = ", ".join(dict.fromkeys(str(each.column_carrier) for each in offered))
        raise Unfit(
            f"the two cores are not both exact in one of {plan.request.target.name}'s 8-bit carriers ({carriers})"
        )
    except Unfit as unfit:
        rejections.append(Rejection("an 8-bit instruction", str(unfit)))
        return None


def _promotion_run(plan: Factored) -> int | None:
    """How many products share all their scales, or None if no scale varies along the sum."""
    row, runs = plan.row_operands[0], []
    if plan.column_operands[0].along == plan.column:
        raise Unfit("the column operand's scales are shared along the column, not along the sum")
    for operand in (row, *plan.column_operands):
        form = operand.form
        if form is None or core_values(operand) is None:
            raise Unfit("the column operand has no core of at most 8 bits")
        if form.offset is not None or (operand is row and form.zero is not None):
            raise Unfit(f"{show(form.offset or form.zero or Int(0))} is added, so it cannot be applied to partial sums")
        if form.zero is not None and grain(form.zero, operand.along) % 16:
            raise Unfit(f"the zero point {show(form.zero)} changes within a register")
        for scale in form.scales:
            runs.append(math.gcd(grain(scale, operand.along), BLOB_DEPTH))
            if runs[-1] < 32:
                raise Unfit(f"the scale {show(scale)} changes within the 32 products of one instruction")
    return min(runs, default=None)


def _wide(plan: Factored) -> _Choice:
    row = plan.row_operands[0]
    plain = [slot for operand in (row, *plan.column_operands) for slot in _plain_factors(plan, operand)]
    carrier: Carrier = FLOAT16 if any(slot.type == FLOAT16 for slot in plain) else BFLOAT16
    for slot in plain:
        if not contains_type(carrier, slot.type):
            raise Unfit(f"'{slot.tensor}' is a plain {slot.type} argument, which a {carrier} instruction would narrow")
    if carrier == FLOAT16 and not _fits_float16(row):
        raise Unfit(f"the row operand {show(row.value)} could overflow float16, which a plain argument requires")
    offered = plan.request.target.instructions
    return _Choice(next(each for each in offered if each.column_carrier == carrier), row.value)


def _plain_factors(plan: Factored, operand: Operand) -> Iterator[Slot]:
    for factor in factors_of(operand.value):
        while isinstance(factor, Guarded):
            factor = factor.value
        if isinstance(factor, Slot) and not factor.field and factor.indices - {operand.along.name}:
            yield factor


def _fits_float16(row: Operand) -> bool:
    if isinstance(row.value, Slot):
        return contains_type(FLOAT16, row.value.type)
    values = core_values(row)
    bare = row.form is not None and row.form.core == row.value
    return bare and values is not None and max(map(abs, finite(values))) <= FLOAT16.largest


def _epilogue(plan: Factored, row_unit: float) -> Expr:
    totals: dict[Expr, Expr] = {}
    for number, operands in enumerate(zip(plan.row_operands, plan.column_operands)):
        total: Expr = Accumulator(number)
        if operands[1].guard != Int(1):
            total = op("where", operands[1].guard, total, 0.0)
        outer = [guarded(side.guard, f) if f.indices else f for side in reversed(operands) for f in side.outer]
        totals[Accumulator(number)] = product(total, *([Real(row_unit)] if row_unit != 1 else []), *outer)
    value = substitute(plan.epilogue.value, totals)
    first = plan.column_operands[0]
    if first.group_index is not None and first.along == plan.column:
        value = substitute(value, {plan.column: sorted_position(plan.column)})
    return simplify(value)
