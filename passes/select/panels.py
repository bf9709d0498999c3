"""Choose the dot product for a B that `prepare` lays out in panels, on the CPU or on Metal."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from garrison_dsl.hardware.instructions import Carrier
from garrison_dsl.hardware.targets import vectors_of
from garrison_dsl.hardware.vectors import Dot, VectorSet
from garrison_dsl.ir.expr import Expr, Int, constant, op, product
from garrison_dsl.ir.lowered import Slot, guarded
from garrison_dsl.ir.ranges import interval
from garrison_dsl.ir.simplify import group_size
from garrison_dsl.ir.text import show
from garrison_dsl.ir.types import INT8, ElementType, FloatType
from garrison_dsl.passes.factor import code_bits, sorted_position
from garrison_dsl.passes.select.cores import Joined, core_values, exact_unit, finite
from garrison_dsl.passes.select.operands import Unfit, float32_plan, selectors_of
from garrison_dsl.plan.operands import Computed, OperandPlan
from garrison_dsl.plan.packing import K_TILE
from garrison_dsl.plan.panels import MOST_TABLE_BITS, SMALLEST_GROUP, Panels
from garrison_dsl.plan.results import Factored, Form, Operand, Rejection, Selected, extend

_LARGEST_ZERO = 512  # times the sum of a group of A, it is still exact in float32


@dataclass(frozen=True)
class Core:
    """How a core's values come from what is stored."""

    kind: Literal["integer", "table", "small float"]
    values: tuple[float, ...]  # of each joined code
    unit: float | None  # a power of two of which they are multiples that span at most 255

    @staticmethod
    def of(operand: Operand) -> Core:
        values = core_values(operand)
        if operand.form is None or values is None:
            raise Unfit("the B operand has no core of at most 8 bits")
        levels, core, bits = finite(values), operand.form.core, Joined(operand.codes).bits
        units = (2.0**-power for power in range(9) if levels[-1] - levels[0] <= 255 * 2.0**-power)
        unit = next((unit for unit in units if all(level % unit == 0 for level in levels)), None)
        if core.integer and unit and (levels[-1] - levels[0] < 1 << bits or bits > MOST_TABLE_BITS):
            return Core("integer", values, unit)
        if bits <= MOST_TABLE_BITS:
            return Core("table", values, unit)
        if isinstance(core, Slot) and is_small_float(core.type):
            return Core("small float", values, None)
        raise Unfit(f"the core {show(core)} has over 16 values, and is neither an integer nor an ordinary float")

    @property
    def lowest(self) -> int:
        """In units."""
        return round(finite(self.values)[0] / (self.unit or 1))

    @property
    def span(self) -> int:
        return round(finite(self.values)[-1] / (self.unit or 1)) - self.lowest


def is_small_float(element: ElementType) -> bool:
    """Whether moving a code's bits into a float32, and adding to its exponent, gives a normal number."""
    if not isinstance(element, FloatType) or not element.signed or element.bits > 8:
        return False
    return (1 << element.exp) - 126 < element.bias < 100


def on_panels(plan: Factored, weights: set[str], epilogue: Callable[[float], Expr]) -> Selected:
    """`epilogue` takes the unit in which A travels."""
    vectors, a, rejections = vectors_of(plan.request.target), plan.a_operands[0], list[Rejection]()
    selectors = tuple(selectors_of(plan))
    _check_worth_packing(plan, weights, [each.size for each in selectors])
    cores = [Core.of(b) for b in plan.b_operands]
    sizes = [size for b, core in zip(plan.b_operands, cores) for size in _b_groups(b, core)]
    first, on_cpu = plan.b_operands[0], plan.request.target.backend == "cpu"
    transposed = first.along == plan.column
    a_value, a_scale, unit, gemv_dot = _with_late_scales(plan) if transposed else a.value, None, 1.0, vectors.dots[-1]
    offered = () if transposed and on_cpu else vectors.dots
    gemm_dot = next((dot for dot in offered if _is_plain_float(a_value, dot)), gemv_dot)
    if any(code_bits(code) <= 8 for code in a.codes) and not transposed:
        try:
            gemv_dot, form, unit, a_groups = _integer_dot(vectors, a, cores)
        except Unfit as unfit:
            rejections.append(Rejection("an integer dot product", str(unfit)))
        else:
            core = form.core if form.zero is None else form.core - form.zero
            a_value, a_scale = core if unit == 1 else op("*", core, 1 / unit), product(*form.scales)
            gemm_dot, sizes = gemv_dot, sizes + a_groups
    panels = Panels(
        vectors=vectors,
        gemv_dot=gemv_dot,
        gemm_dot=gemm_dot,
        a_value=guarded(a.guard, a_value),
        a_scale=None if a_scale is None else guarded(a.guard, a_scale),
        group_size=math.gcd(K_TILE, *sizes),
        selectors=selectors,
        epilogue=epilogue(unit),
        transposed=transposed,
        stored_column=sorted_position(plan.column) if transposed and first.group_index is not None else plan.column,
    )
    a_plans, b_plans = operand_plans(plan, panels, gemm_dot)
    path = f"{plan.request.target.name}-panels"
    chosen = {"a_plans": a_plans, "b_plans": b_plans, "rejections": tuple(rejections)}
    return extend(plan, Selected, path=path, tensor_cores=None, panels=panels, **chosen)


def operand_plans(plan: Factored, panels: Panels, dot: Dot) -> tuple[tuple[OperandPlan, ...], tuple[OperandPlan, ...]]:
    def operand(value: Expr, how: str, carrier: Carrier) -> OperandPlan:
        dtype = float32_plan(plan, value).dtype
        return OperandPlan(Computed(value, how), dtype, "plain loads", carrier, carrier.bits, "through registers")

    how = "converted by a first launch" if converts_a(plan, panels) else "read as stored"
    b_plans = tuple(operand(gemm.b_operand, "prepared in panels", dot.b_type) for gemm in plan.gemms)
    return (operand(panels.a_value, how, dot.a_type),) * len(plan.gemms), b_plans


def converts_a(plan: Factored, panels: Panels) -> bool:
    return plan.request.target.backend == "cpu" and not panels.transposed


def panel_scale_place(panels: Panels, of_a: bool) -> str:
    if panels.gemv_dot.sums_integers:
        return f"promoted: applied to the integer sums of each {panels.group_size} products"
    return "decoded first, in float32" + (
        "" if of_a or panels.transposed else "; the GEMV applies it to partial sums where it can"
    )


def _check_worth_packing(plan: Factored, weights: set[str], matrix_counts: list[Expr]) -> None:
    request, target = plan.request, plan.request.target
    if not weights or weights - request.prepared:
        raise Unfit("B is not prepared, so it is read as stored")
    extents = [plan.column.extent, plan.gemms[0].axis.extent, *matrix_counts]
    if not all(isinstance(each, Int) for each in extents):
        raise Unfit("B's size is not fixed when it is prepared")
    if (count := constant(product(*extents))) < max(target.fewest_packed, 1):
        raise Unfit(f"B has {count} elements, and packing pays from {target.fewest_packed} on")
    if target.backend == "metal" and any(pin.target == target.name for pin in request.kernel.pins):
        raise Unfit("the spec pins a tiling, which only the kernels that read B as stored can vary")


def _with_late_scales(plan: Factored) -> Expr:
    """Summed across its panels, B's scale for a whole packed row varies along the sum alone, so A can take it."""
    a, b = plan.a_operands[0], plan.b_operands[0]
    if len(plan.gemms) > 1 or plan.column.name in b.guard.indices:
        raise Unfit("B's scales are shared along N, which takes a single sum whose columns are not gathered")
    return op("*", a.value, guarded(b.guard, product(*b.late))) if b.late else a.value


def _b_groups(operand: Operand, core: Core) -> list[int]:
    form = operand.form
    assert form
    if form.zero is not None and max(map(abs, interval(form.zero))) > _LARGEST_ZERO:
        raise Unfit(f"the zero point {show(form.zero)} can exceed {_LARGEST_ZERO}")
    if core.kind == "integer" and abs(core.lowest) > _LARGEST_ZERO:
        raise Unfit(f"the core {show(form.core)} lies over {_LARGEST_ZERO} from zero")
    return _groups(operand, form)


def _groups(operand: Operand, form: Form) -> list[int]:
    sizes = {
        part: group_size(part, operand.along) for part in (form.zero, *form.scales, form.offset) if part is not None
    }
    for part, size in sizes.items():
        if size % SMALLEST_GROUP:
            raise Unfit(f"{show(part)} changes within {SMALLEST_GROUP} products")
    return list(sizes.values())


def _is_plain_float(value: Expr, dot: Dot) -> bool:
    return isinstance(value, Slot) and value.type == dot.a_type and not dot.sums_integers


def _integer_dot(vectors: VectorSet, a: Operand, cores: list[Core]) -> tuple[Dot, Form, float, list[int]]:
    """The instruction, A's form, the unit in which A travels, and its group sizes."""
    form, offered = a.form, [dot for dot in vectors.dots if dot.sums_integers]
    if not offered:
        raise Unfit(f"the vector set {vectors.name} has none")
    if form is None or form.offset is not None or not (unit := exact_unit(a, INT8)):
        raise Unfit("the A operand is not an int8 times scales, in the order in which B is packed")
    if any(core.unit is None or abs(core.lowest) > _LARGEST_ZERO for core in cores):
        raise Unfit("the B operand's core is not an 8-bit integer times a power of two")
    # A short sum holds two products, each of which A's -128 can make as large as 128 times B's value.
    fits = (dot for dot in offered if all(2 * 128 * core.span < 1 << dot.sum_bits - 1 for core in cores))
    return next(fits), form, unit, _groups(a, form)
