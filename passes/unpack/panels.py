"""The recipe of a B that lies in panels. The CPU runs it on vectors and Metal on threads, a column to each lane."""

from __future__ import annotations

import math
from dataclasses import replace

from garrison_dsl.hardware.vectors import Dot
from garrison_dsl.ir.expr import Bitcast, Expr, Int, Real, op, product, walk
from garrison_dsl.ir.lowered import Call, Slot, real, word
from garrison_dsl.ir.numbers import float_bits, unit_roundoff
from garrison_dsl.ir.precision import Precision
from garrison_dsl.ir.ranges import interval
from garrison_dsl.ir.simplify import simplify
from garrison_dsl.ir.text import show
from garrison_dsl.ir.types import FLOAT16, FLOAT32, FloatType, TableType
from garrison_dsl.passes.select.cores import Joined, finite
from garrison_dsl.passes.select.panels import Core
from garrison_dsl.passes.unpack.panel_fields import PanelFields, lane_constant, lane_or, small_float
from garrison_dsl.passes.unpack.panel_grids import Grids
from garrison_dsl.plan.packing import CARRIER_OVERFLOWS, WHOLE_OVERFLOWS, Coordinates
from garrison_dsl.plan.panels import QUAD, RUN, PanelRecipe, Panels, Plane, planes_of, run_word
from garrison_dsl.plan.results import Form, Operand

_EACH_BYTE = 0x01010101
# Sums of cores meet B's scale before A's, so a scale must leave room for them.
_LARGEST_WEIGHT = 2.0**100
# A scale, or a 16-bit dot product's operand, may count as zero if it is subnormal, and with it a code of up to 2^16.
_FLUSHED = 2.0**-110


def panel_recipe(operand: Operand, coordinates: Coordinates, panels: Panels) -> PanelRecipe:
    """`operand` is in the recipe's coordinates. What is stored does not depend on A, so kernels can share it."""
    form, core, joined = operand.form, Core.of(operand), Joined(operand.codes)
    assert form
    is_integer, fields = core.kind == "integer", PanelFields(coordinates)
    code = form.core - core.lowest if is_integer else joined.code
    bits = max(core.span.bit_length(), 1) if is_integer else joined.bits
    bits = 8 if bits == 7 else bits  # three planes would cost more than the bit is worth
    if grids := Grids.of(form.core, coordinates.k):
        code, bits, core = grids.code, grids.bits, replace(core, values=grids.values)
    quads = [lane_or(_planes(quad, bits) + (grids.parts(quad, fields) if grids else [])) for quad in range(RUN // QUAD)]
    if panels.gemv_dot.sums_integers:
        registers, base, unit, table = _integers(core, quads, panels.gemv_dot)
    else:
        registers, base, unit, table = _floats(core, form, quads, avoids_shifts=panels.vectors.lanes == 1)
    zero = None if form.zero is None else fields.value(form.zero)
    if base:
        zero = lane_constant(-base) if zero is None else real("lane_sub", zero, lane_constant(base))
    scale = fields.product([*form.scales, Real(unit)])
    offset = None if form.offset is None else fields.product([form.offset]) or lane_constant(1)
    not_finite = TableType(tuple(0.0 if math.isfinite(value) else 1.0 for value in core.values))
    code_faults = op("!=", Bitcast(not_finite, joined.code), 0.0) * CARRIER_OVERFLOWS if not_finite.largest else Int(0)
    return PanelRecipe(
        kind="grid" if grids else core.kind,
        coordinates=coordinates,
        code=simplify(code),
        bits=bits,
        group_fields=tuple(fields.found),
        registers=registers,
        largest=core.span,
        zero=zero,
        scale=scale,
        offset=offset,
        table=table,
        gathered=fields.gathered,
        code_faults=simplify(code_faults),
        group_faults=_group_faults(form, core),
        cost=sum(isinstance(each, Call) for each in walk(*registers)) / RUN,
    )


def describe_panel_recipe(recipe: PanelRecipe, dot: Dot) -> str:
    return f"{recipe.kind}, {recipe.bits} bits to {dot.b_type}, {recipe.cost:.2f} operations a weight"


def describe_panels(panels: Panels) -> list[str]:
    lines = []
    for number, recipe in enumerate(panels.recipes):
        lines.append(f"acc{number} recipe: {describe_panel_recipe(recipe, panels.gemv_dot)}")
        for index, field in enumerate(recipe.group_fields):
            lines.append(f"  field{index}: {field.bits} bits for each group of {field.group_size}: {show(field.code)}")
        lines += [f"  gathered from a table of {4 * len(recipe.gathered)} bytes"] * bool(recipe.gathered)
        lines += [f"  register {index}: {show(recipe.registers[index])}" for index in range(2)]
        parts = {"zero": recipe.zero, "scale": recipe.scale, "offset": recipe.offset}
        lines += [f"  {name}: {show(part)}" for name, part in parts.items() if part is not None]
    return lines


def panel_precision(panels: Panels, of_sum: Precision) -> Precision:
    """The bound of the GEMM, which is the GEMV's or looser."""
    carrier, precision = panels.gemm_dot.b_type, replace(of_sum, underflow=_FLUSHED)
    if not isinstance(carrier, FloatType) or carrier == FLOAT32:
        return precision
    rounded = precision.with_roundings(1, unit_roundoff(carrier) * 1.03)
    return replace(rounded, underflow=max(2 * carrier.value(1), _FLUSHED))


_Decoded = tuple[tuple[Expr, ...], int, float, tuple[int, ...]]  # a core is (register + base) * unit; and the table


def _integers(core: Core, quads: list[Expr], dot: Dot) -> _Decoded:
    assert core.unit
    base, table = core.lowest, ()
    if core.kind == "table":
        table = _sixteen([round(each / core.unit) - base if math.isfinite(each) else 0 for each in core.values])
        quads = [word("lane_look_up_bytes", quad) for quad in quads]
    if core.span > dot.b_type.largest:  # the instruction takes signed bytes
        quads = [word("lane_xor", quad, 0x80 * _EACH_BYTE) for quad in quads]
        base += 128
    if dot.k < QUAD:
        quads = [word("lane_widen_pair", quad, half) for quad in quads for half in range(2)]
    return tuple(quads), base, core.unit, table


def _floats(core: Core, form: Form, quads: list[Expr], avoids_shifts: bool) -> _Decoded:
    places = [(quad, byte) for quad in quads for byte in range(QUAD)]
    if core.kind == "table":
        table = _sixteen([float_bits(each) if math.isfinite(each) else 0 for each in core.values])
        return tuple(real("lane_look_up", quad, byte) for quad, byte in places), 0, 1.0, table
    if core.kind == "integer":
        fields = [_byte(*each) for each in places]
        if avoids_shifts:
            return tuple(real("lane_masked_to_float", *each) for each in fields), core.lowest, 1.0, ()
        return tuple(real("lane_to_float", word("lane_bits", *each)) for each in fields), core.lowest, 1.0, ()
    assert isinstance(form.core, Slot)
    return tuple(small_float(quad, 8 * byte, form.core.type) for quad, byte in places), 0, 1.0, ()


def _planes(quad: int, bits: int) -> list[Expr]:
    """Words that hold each plane's bits of a quad's codes."""

    def part(plane: Plane) -> Expr:
        index, shift = plane.place(quad)
        mask = ((1 << plane.width) - 1 << plane.first) * _EACH_BYTE
        return run_word(index) if plane.width == 8 else word("lane_bits", run_word(index), shift - plane.first, mask)

    return list(map(part, planes_of(bits)))


def _byte(quad: Expr, byte: int) -> tuple[Expr, int, int]:
    """A code's word, its first bit and its mask. One that lies in a single plane is taken straight from memory."""
    match quad:
        case Call("lane_bits", (source, Int(shift), Int(mask))):
            return source, shift + 8 * byte, mask & 0xFF
    return quad, 8 * byte, 0xFF


def _sixteen(entries: list[int]) -> tuple[int, ...]:
    return tuple(entries * (16 // len(entries)))


def _group_faults(form: Form, core: Core) -> Expr:
    """Whether any code could make a weight of this group too large for the kernel, or for a float16 carrier."""
    largest = max(1.0, *map(abs, finite(core.values))) + (
        0 if form.zero is None else max(map(abs, interval(form.zero)))
    )
    size = op("abs", product(Real(float(largest)), *form.scales))
    if form.offset is not None:
        size = op("+", size, op("abs", op("*", form.offset, 1.0)))
    limits = {CARRIER_OVERFLOWS: _LARGEST_WEIGHT, WHOLE_OVERFLOWS: FLOAT16.largest}
    return sum((op("where", op("<=", size, limit), 0, fault) for fault, limit in limits.items()), Int(0))
