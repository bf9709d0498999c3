"""The fastest instruction whose carriers hold both operands."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from garrison_dsl.hardware.instructions import BlockScale, Carrier, Instruction
from garrison_dsl.ir.expr import Expr, op
from garrison_dsl.ir.lowered import Slot, unguarded
from garrison_dsl.ir.numbers import contains_type
from garrison_dsl.ir.ranges import interval
from garrison_dsl.ir.simplify import group_size
from garrison_dsl.ir.text import show
from garrison_dsl.ir.types import BFLOAT16, FLOAT16
from garrison_dsl.passes.contract import factors_of
from garrison_dsl.passes.select.cores import Joined, core_values, exact_unit, finite
from garrison_dsl.passes.select.folding import Fold
from garrison_dsl.passes.select.integer_cores import has_integer_scales
from garrison_dsl.passes.select.operands import Unfit
from garrison_dsl.plan.packing import K_TILE
from garrison_dsl.plan.results import Factored, Form, Operand, Rejection

LONGEST_INTEGER_SUM = 2**31 // 128**2 - 1  # more int8 products than this could overflow an int32 accumulator


class BeyondFloat16(Unfit):
    """One operand needs float16's precision, and the other may need more than its range."""


@dataclass(frozen=True)
class Choice:
    instruction: Instruction
    a_value: Expr  # in the carrier
    a_unit: float = 1.0  # A's values travel divided by this
    a_scales: tuple[Expr, ...] = ()
    b_units: tuple[float, ...] = ()
    promotion: int | None = None
    folds_scales: bool = False


def choose(plan: Factored, rejections: list[Rejection]) -> Choice:
    a = plan.a_operands[0]
    if a.form and core_values(a):
        try:
            return _narrow(plan, a, a.form, rejections)
        except Unfit as unfit:
            rejections.append(Rejection("an 8-bit instruction", str(unfit)))
    return _wide(plan)


def _narrow(plan: Factored, a: Operand, form: Form, rejections: list[Rejection]) -> Choice:
    """An instruction of at most 8 bits. It multiplies the two cores, and the scales are applied by it or after it."""
    if choice := _with_integer_cores(plan, a, form):
        return choice
    target, scales = plan.request.target, _inner_scales(plan)
    offered = [each for each in target.instructions if each.bits <= 8]
    # Integers prefer the integer instruction, whose accumulators are exact.
    offered.sort(key=lambda each: each.sums_integers != form.core.integer)
    if not scales:  # with nothing to promote, the rate decides: SM89 multiplies int8 twice as fast as FP8
        offered.sort(key=lambda each: -each.macs_per_clock)
    passed_over = None
    for instruction in offered:
        if not _suits(plan, instruction, has_scales=bool(scales)):
            continue
        # The operands are swapped, so A travels in the instruction's `b_type`.
        a_unit = _unit(plan, a, instruction.b_type)
        b_units = tuple(filter(None, (_unit(plan, b, instruction.a_type) for b in plan.b_operands)))
        if not a_unit or len(b_units) < len(plan.b_operands):
            continue
        a_value = form.core if a_unit == 1 else op("*", form.core, 1 / a_unit)
        choice = Choice(instruction, a_value, a_unit, form.scales, b_units)
        if instruction.scale:
            why = _why_not_native(plan, instruction.scale)
            if why is None:
                return choice
            passed_over = passed_over or Rejection("a block-scaled instruction", why)
            continue
        if passed_over:
            rejections.append(passed_over)
        promotion = _promotion(instruction, scales, a.along.extent)
        if _folds_scales(plan, form, instruction.a_type):
            return replace(choice, promotion=K_TILE, folds_scales=True)
        return replace(choice, promotion=promotion)
    carriers = ", ".join(dict.fromkeys(str(each.a_type) for each in offered))
    raise Unfit(f"the two cores are not both exact in one of {target.name}'s 8-bit carriers ({carriers})")


def _suits(plan: Factored, instruction: Instruction, has_scales: bool) -> bool:
    """Packed FP4 is worth scales of 1, since it runs twice as fast, unless a pinned `block_k` is too short for it.

    TMA pads FP4 only if that starts on a 32-byte boundary, which a caller's tensor need not.
    """
    if instruction.for_packing != instruction and plan.request.trust == "unchecked":
        return False
    pin = plan.request.pins.get("block_k")
    return has_scales or not instruction.scale or (instruction.bits == 4 and not (pin and pin.value % instruction.k))


def _with_integer_cores(plan: Factored, a: Operand, form: Form) -> Choice | None:
    """B's integer scales go into its int8 registers, so only A's scales can call for promotion."""
    request = plan.request
    instruction = next((each for each in request.target.instructions if each.sums_integers), None)
    if not (instruction and request.may_fold and request.trust == "recipe") or form.zero is not None:
        return None
    if not all(b.along != plan.column and has_integer_scales(b) for b in plan.b_operands):
        return None
    if not (unit := exact_unit(a, instruction.b_type)):
        return None
    promotion = _promotion(instruction, _promotable_scales(plan, a), a.along.extent)
    a_value = form.core if unit == 1 else op("*", form.core, 1 / unit)
    return Choice(instruction, a_value, unit, form.scales, promotion=promotion, folds_scales=True)


def _unit(plan: Factored, operand: Operand, carrier: Carrier) -> float | None:
    """The power of two by which to divide the operand's core so that the carrier holds it exactly, if there is one."""
    if carrier.bits == 8:
        return exact_unit(operand, carrier)
    # A carrier below a byte is stored as its own codes. It takes no zero point, and must not make the weights larger.
    is_plain = operand.form and operand.form.zero is None and Joined(operand.codes).bits >= carrier.bits
    trust, values = plan.request.trust, core_values(operand) or ()
    is_trusted = trust == "recipe" or (trust == "unchecked" and all(map(math.isfinite, values)))
    return exact_unit(operand, carrier) if is_plain and is_trusted else None


def _inner_scales(plan: Factored) -> list[tuple[Expr, int]]:
    a = plan.a_operands[0]
    scales = [scale for b in plan.b_operands for scale in _promotable_scales(plan, b)]
    if a.form and a.form.zero is not None:
        raise _added(a.form.zero)
    return _promotable_scales(plan, a) + scales


def _promotable_scales(plan: Factored, operand: Operand) -> list[tuple[Expr, int]]:
    """The scales that vary along K, each with its group size within a K tile."""
    form = operand.form
    if operand.along == plan.column:
        raise Unfit("the B operand's scales are shared along N, not along K")
    if form is None or core_values(operand) is None:
        raise Unfit("the B operand has no core of at most 8 bits")
    if form.offset is not None:
        raise _added(form.offset)
    if form.zero is not None and group_size(form.zero, operand.along) % 16:
        raise Unfit(f"the zero point {show(form.zero)} changes within a register")
    return [(scale, math.gcd(group_size(scale, operand.along), K_TILE)) for scale in form.scales]


def _added(term: Expr) -> Unfit:
    return Unfit(f"{show(term)} is added, so it cannot be applied to partial accumulators")


def _why_not_native(plan: Factored, block: BlockScale) -> str | None:
    if plan.request.trust == "carrier":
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
    whole_k_tiles = all(group_size(scale, plan.a_operands[0].along) % K_TILE == 0 for scale in a_form.scales)
    allowed = plan.request.may_fold and plan.request.trust == "recipe" and whole_k_tiles
    return allowed and all(Fold.of(b, carrier) for b in plan.b_operands)


def _promotion(instruction: Instruction, scales: list[tuple[Expr, int]], k: Expr) -> int | None:
    """After how many products the partial accumulators must join the float32 ones. None means only at the end."""
    for scale, size in scales:
        if size < instruction.k:
            raise Unfit(f"the scale {show(scale)} changes within the {instruction.k} products of one instruction")
    if scales:
        return min(size for _, size in scales)
    holds_all_of_k = (
        interval(k)[1] <= LONGEST_INTEGER_SUM if instruction.sums_integers else instruction.accumulator_bits >= 24
    )
    return None if holds_all_of_k else K_TILE


def _wide(plan: Factored) -> Choice:
    """A 16-bit instruction. Both operands are decoded first, scales included."""
    a = plan.a_operands[0]
    plain = [slot for operand in (a, *plan.b_operands) for slot in plain_factors(operand)]
    carrier: Carrier = FLOAT16 if any(slot.type == FLOAT16 for slot in plain) else BFLOAT16
    for slot in sorted(plain, key=lambda each: contains_type(BFLOAT16, each.type)):
        if not contains_type(carrier, slot.type):
            unfit = BeyondFloat16 if contains_type(BFLOAT16, slot.type) else Unfit
            raise unfit(f"'{slot.tensor}' is a plain {slot.type} argument, which a {carrier} instruction would narrow")
    if carrier == FLOAT16 and not _fits_float16(a):
        raise BeyondFloat16(f"the A operand {show(a.value)} could overflow float16")
    offered = plan.request.target.instructions
    choice = Choice(next(each for each in offered if each.a_type == carrier), a.value)
    if carrier == FLOAT16 and plan.request.trust == "unchecked" and not all(map(_fits_float16, plan.b_operands)):
        return _with_promoted_scales(plan, choice)
    return choice


def _with_promoted_scales(plan: Factored, choice: Choice) -> Choice:
    """Nobody has checked that B's scales keep it within float16, so only its core travels in the carrier."""
    instruction = choice.instruction
    try:
        scales = [scale for b in plan.b_operands for scale in _promotable_scales(plan, b)]
        if not all(exact_unit(b, instruction.a_type) == 1 for b in plan.b_operands):
            raise Unfit("its core is not exact in float16")
        return replace(choice, promotion=_promotion(instruction, scales, plan.gemms[0].axis.extent))
    except Unfit as unfit:
        raise BeyondFloat16(f"B could overflow float16, which only `prepare` can rule out, and {unfit}") from None


def plain_factors(operand: Operand) -> Iterator[Slot]:
    for factor in map(unguarded, factors_of(operand.value)):
        if isinstance(factor, Slot) and not factor.field and factor.indices - {operand.along.name}:
            yield factor


def _fits_float16(operand: Operand) -> bool:
    """Whether no codes at all can make a finite value too large."""
    value = unguarded(operand.value)
    if isinstance(value, Slot) and not operand.late:
        return contains_type(FLOAT16, value.type)
    form, values = operand.form, core_values(operand)
    if form is None or values is None:
        return False
    is_bare = form.core == operand.value and not operand.late
    return is_bare and max(map(abs, finite(values))) <= FLOAT16.largest
