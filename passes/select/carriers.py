"""For `select`: the best instruction whose carriers hold both operands."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from garrison_dsl.hardware.instructions import BlockScale, Carrier, Instruction
from garrison_dsl.ir.expr import Expr, Int, constant, op
from garrison_dsl.ir.lowered import Guarded, Slot
from garrison_dsl.ir.numbers import contains_type
from garrison_dsl.ir.simplify import group_size
from garrison_dsl.ir.text import show
from garrison_dsl.ir.types import BFLOAT16, FLOAT16
from garrison_dsl.passes.contract import factors_of
from garrison_dsl.passes.select.cores import Joined, core_values, exact_unit, finite
from garrison_dsl.passes.select.folding import Fold
from garrison_dsl.passes.select.operands import Unfit
from garrison_dsl.plan.packing import K_TILE
from garrison_dsl.plan.results import Factored, Form, Operand, Rejection

LONGEST_INTEGER_SUM = 2**31 // 128**2 - 1


@dataclass(frozen=True)
class Choice:
    instruction: Instruction
    a_value: Expr  # in the carrier
    a_unit: float = 1.0
    a_scales: tuple[Expr, ...] = ()
    b_units: tuple[float, ...] = ()
    promotion: int | None = None
    folds_scales: bool = False


def choose(plan: Factored, rejections: list[Rejection]) -> Choice:
    row = plan.a_operands[0]
    if row.form and core_values(row):
        try:
            return _narrow(plan, row, row.form, rejections)
        except Unfit as unfit:
            rejections.append(Rejection("an 8-bit instruction", str(unfit)))
    return _wide(plan)


def _narrow(plan: Factored, row: Operand, form: Form, rejections: list[Rejection]) -> Choice:
    target, scales = plan.request.target, _inner_scales(plan)
    offered = [each for each in target.instructions if each.bits <= 8]
    # Integers prefer the integer instruction, whose sums are exact.
    offered.sort(key=lambda each: each.sums_integers != form.core.integer)
    passed_over = None
    for instruction in offered:
        if instruction.scale and not scales:
            continue
        a_unit = _unit(plan, row, instruction.b_type)
        units = [_unit(plan, column, instruction.a_type) for column in plan.b_operands]
        if not a_unit or not all(units):
            continue
        if instruction.scale and (why := _why_not_native(plan, instruction.scale)):
            passed_over = passed_over or Rejection("a block-scaled instruction", why)
            continue
        if not instruction.scale:
            rejections += filter(None, [passed_over])
        value = form.core if a_unit == 1 else op("*", form.core, 1 / a_unit)
        promotion = None if instruction.scale else _promotion(instruction, scales, constant(row.along.extent))
        folds = not instruction.scale and _folds_scales(plan, form, instruction.a_type)
        promotion = K_TILE if folds else promotion
        return Choice(instruction, value, a_unit, form.scales, tuple(filter(None, units)), promotion, folds)
    carriers = ", ".join(dict.fromkeys(str(each.a_type) for each in offered))
    raise Unfit(f"the two cores are not both exact in one of {target.name}'s 8-bit carriers ({carriers})")


def _unit(plan: Factored, operand: Operand, carrier: Carrier) -> float | None:
    """A carrier below a byte takes codes as they are, so it must not be wider than they are."""
    is_plain = operand.form and operand.form.zero is None and Joined(operand.codes).bits >= carrier.bits
    return exact_unit(operand, carrier) if carrier.bits == 8 or (is_plain and plan.request.trust == "recipe") else None


def _inner_scales(plan: Factored) -> list[tuple[Expr, int]]:
    """The scales that vary along the sum, each with its grain within a stage."""
    row, scales = plan.a_operands[0], []
    if plan.b_operands[0].along == plan.column:
        raise Unfit("the B operand's scales are shared along N, not along K")
    for operand in (row, *plan.b_operands):
        form = operand.form
        if form is None or core_values(operand) is None:
            raise Unfit("the B operand has no core of at most 8 bits")
        if form.offset is not None or (operand is row and form.zero is not None):
            raise Unfit(
                f"{show(form.offset or form.zero or Int(0))} is added, so it cannot be applied to partial accumulators"
            )
        if form.zero is not None and group_size(form.zero, operand.along) % 16:
            raise Unfit(f"the zero point {show(form.zero)} changes within a register")
        scales += [(scale, math.gcd(group_size(scale, operand.along), K_TILE)) for scale in form.scales]
    return scales


def _why_not_native(plan: Factored, block: BlockScale) -> str | None:
    if plan.request.trust != "recipe":
        return "some prepared scales are negative or not finite"
    for operand in (plan.a_operands[0], *plan.b_operands):
        match operand.form.scales if operand.form else ():
            case ():
                pass
            case (Slot(type=element) as scale,) if (
                element == block.type and group_size(scale, operand.along) % block.group_size == 0
            ):
                pass
            case scales:
                return f"{' * '.join(map(show, scales))} is not one {block.type} for each {block.group_size} products"
    return None


def _folds_scales(plan: Factored, a_form: Form, carrier: Carrier) -> bool:
    whole_stages = all(group_size(scale, plan.a_operands[0].along) % K_TILE == 0 for scale in a_form.scales)
    allowed = plan.request.may_fold and plan.request.trust == "recipe" and whole_stages
    return allowed and all(Fold.of(column, carrier) for column in plan.b_operands)


def _promotion(instruction: Instruction, scales: list[tuple[Expr, int]], depth: int) -> int | None:
    for scale, run in scales:
        if run < instruction.k:
            raise Unfit(f"the scale {show(scale)} changes within the {instruction.k} products of one instruction")
    if scales:
        return min(run for _, run in scales)
    lasts = depth <= LONGEST_INTEGER_SUM if instruction.sums_integers else instruction.accumulator_bits >= 24
    return None if lasts else K_TILE


def _wide(plan: Factored) -> Choice:
    row = plan.a_operands[0]
    plain = [slot for operand in (row, *plan.b_operands) for slot in _plain_factors(operand)]
    carrier: Carrier = FLOAT16 if any(slot.type == FLOAT16 for slot in plain) else BFLOAT16
    for slot in plain:
        if not contains_type(carrier, slot.type):
            raise Unfit(f"'{slot.tensor}' is a plain {slot.type} argument, which a {carrier} instruction would narrow")
    if carrier == FLOAT16 and not _fits_float16(row):
        raise Unfit(f"the A operand {show(row.value)} could overflow float16, which a plain argument requires")
    offered = plan.request.target.instructions
    return Choice(next(each for each in offered if each.a_type == carrier), row.value)


def _plain_factors(operand: Operand) -> Iterator[Slot]:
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
