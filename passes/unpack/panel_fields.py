"""The group fields of a panel: what to store of the values that a group shares, and how a lane computes them again."""

from __future__ import annotations

import math
from functools import reduce
from itertools import chain

from garrison_dsl.ir.expr import Bitcast, Expr
from garrison_dsl.ir.lowered import Code, Slot, real, word
from garrison_dsl.ir.numbers import evaluate, float_bits, is_constant, is_function_of, to_float32
from garrison_dsl.ir.ranges import interval
from garrison_dsl.ir.simplify import group_size, simplify
from garrison_dsl.ir.types import BFLOAT16, E8M0, FLOAT16, FLOAT32, INT8, UINT8, ElementType, FloatType, IntType
from garrison_dsl.passes.contract import factors_of
from garrison_dsl.passes.factor import code_bits
from garrison_dsl.passes.select.cores import Joined, tabulate
from garrison_dsl.passes.select.panels import is_small_float
from garrison_dsl.passes.unpack.leaves import narrowest_leaves
from garrison_dsl.plan.packing import K_TILE, Coordinates
from garrison_dsl.plan.panels import PanelField, field_value, planes_of


class PanelFields:
    """The fields of one recipe, and the words of its table in memory."""

    def __init__(self, coordinates: Coordinates) -> None:
        self.k, self.found, self._tables = coordinates.k, list[PanelField](), list[tuple[int, ...]]()

    @property
    def gathered(self) -> tuple[int, ...]:
        return tuple(chain.from_iterable(self._tables))

    def product(self, parts: list[Expr]) -> Expr | None:
        """Each factor is stored by itself, so a scale of two levels stays small."""
        factors = [factor for part in parts for factor in factors_of(part)]
        fixed = math.prod(evaluate(factor, {}) for factor in factors if is_constant(factor))
        values = [self.value(factor) for factor in factors if not is_constant(factor)]
        values += [] if fixed == 1 else [lane_constant(fixed)]
        return reduce(lambda a, b: real("lane_mul", a, b), values) if values else None

    def value(self, expr: Expr) -> Expr:
        if is_constant(expr):
            return lane_constant(evaluate(expr, {}))
        element = _stored_type(expr)
        if (computed := self._from_fewer_bits(expr, element)) is not None:
            return computed
        loaded = self._load(self._field(expr, element))
        if element.bits > 8:
            return loaded
        if isinstance(element, FloatType):
            return real("lane_exponent", loaded) if element == E8M0 else small_float(loaded, 0, element)
        return real("lane_signed_to_float" if element == INT8 else "lane_to_float", loaded)

    def joined(self, leaves: Joined, position: int) -> Expr:
        """The joined code at a position of a run. Each leaf is dealt into planes, so that no bit is padding."""
        parts, first = [], 0
        for leaf in leaves.parts:
            for plane in planes_of(code_bits(leaf)):
                bits = Joined((leaf,)).code // (1 << plane.first) % (1 << plane.width)
                loaded = self._load(self._field(bits, IntType(plane.width, False)), position)
                shift = first + plane.first
                parts.append(word("lane_bits", loaded, -shift, (1 << plane.width) - 1 << shift) if shift else loaded)
            first += code_bits(leaf)
        return lane_or(parts)

    def gather(self, words: tuple[int, ...], index: Expr) -> Expr:
        """Each lane's own one of these words."""
        if words not in self._tables:
            self._tables.append(words)
        return word("lane_gather", index, sum(map(len, self._tables[: self._tables.index(words)])))

    def _from_fewer_bits(self, expr: Expr, element: ElementType) -> Expr | None:
        """If it is a function of a code that takes less room. Only a float32 is worth the time of a gather."""
        options = (narrowest_leaves(expr, is_constant, can_store) for can_store in (_is_slot, lambda _: True))
        codes = [Joined(leaves) for leaves in options if leaves and is_function_of(expr, leaves)]
        fields = {code: self._field(code.code, _narrowest_word(code.bits)) for code in codes if 0 < code.bits <= 8}
        # In a tie the slots win, since the packing can then be undone.
        code = min(fields, key=lambda each: fields[each].bits, default=None)
        if code is None or (field := fields[code]).bits >= self._field(expr, element).bits:
            return None
        values = tabulate(expr, code)
        first, step = values[0], values[1] - values[0]
        if all(each == first + step * i and to_float32(step * i) == step * i for i, each in enumerate(values)):
            number = real("lane_to_float", self._load(field))
            return number if (first, step) == (0, 1) else real("lane_fma", number, *map(lane_constant, (step, first)))
        if element != FLOAT32 or not all(map(math.isfinite, values)):
            return None
        return real("lane_as_float", self.gather(tuple(map(float_bits, values)), self._load(field)))

    def _field(self, expr: Expr, element: ElementType) -> PanelField:
        code: Expr = Code(simplify(expr), element, overflows=True)
        if isinstance(expr, Bitcast) and expr.type == element != FLOAT32:
            code = simplify(expr.children[0] % (1 << element.bits))
        return PanelField(code, element, math.gcd(group_size(expr, self.k), K_TILE))

    def _load(self, field: PanelField, position: int = 0) -> Expr:
        if field not in self.found:
            self.found.append(field)
        return field_value(self.found.index(field), field, position)


def lane_constant(value: float) -> Expr:
    return real("lane_constant", float_bits(value))


def lane_or(words: list[Expr]) -> Expr:
    return reduce(lambda a, b: word("lane_or", a, b), words)


def small_float(source: Expr, first: int, element: ElementType) -> Expr:
    assert isinstance(element, FloatType)
    return real("lane_small_float", source, first, element.exp, element.man, element.bias)


def _is_slot(expr: Expr) -> bool:
    return isinstance(expr, Slot)


def _narrowest_word(bits: int) -> IntType:
    return IntType(1 << (bits - 1).bit_length(), False)


def _stored_type(expr: Expr) -> ElementType:
    if expr.integer:
        low, high = interval(expr)
        return next((each for each in (UINT8, INT8) if each.lowest <= low and high <= each.largest), FLOAT32)
    if isinstance(expr, Slot | Bitcast) and (expr.type in (FLOAT16, BFLOAT16, E8M0) or is_small_float(expr.type)):
        return expr.type
    return FLOAT32
