"""The element types that take arguments: `int(b)`, `uint(b)`, `float(...)` and `table(...)`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import cast, get_args

from garrison_dsl.errors import error
from garrison_dsl.ir import numbers
from garrison_dsl.ir.expr import Expr, Int
from garrison_dsl.ir.types import BUILTIN_TYPES, FLOAT32, ElementType, FloatType, IntType, Special, TableType
from garrison_dsl.language import tree
from garrison_dsl.language.printing import show_syntax
from garrison_dsl.language.report import choose_from, counted, each

CONSTRUCTORS = ("int", "uint", "float", "table")
INTEGER_WIDTHS_FIX = "use 1 to 8, 16 or 32 bits"
_TABLE_LENGTHS = [1 << bits for bits in range(1, 9)]

Evaluate = Callable[[tree.Expression], Expr]


def construct(call: tree.Call, evaluate: Evaluate) -> ElementType:
    if call.name.text == "table":
        return _table(call, evaluate)
    if call.name.text == "float":
        return _float(call, evaluate)
    [bits] = match_arguments(call, ["bits"], required=["bits"])
    assert bits is not None
    element = IntType(_integer(bits, evaluate), signed=call.name.text == "int")
    if str(element) not in BUILTIN_TYPES:
        raise error(f"there is no integer type of {element.bits} bits", INTEGER_WIDTHS_FIX, bits.span)
    return element


def match_arguments(
    head: tree.Name | tree.Call, parameters: Sequence[str], required: Sequence[str]
) -> list[tree.Expression | None]:
    """What is given for each parameter, by position or by name."""
    callee = tree.name_of(head).text
    usage = f"write {callee}({', '.join(parameters)})" if parameters else f"write just {callee}"
    given: dict[str, tree.Expression] = {}
    named = False
    for position, argument in enumerate(tree.arguments_of(head)):
        if position >= len(parameters) and not (argument.keyword and parameters):
            raise error(f"'{callee}' takes {counted(len(parameters), 'argument')}", usage, argument.span)
        if argument.keyword is None and named:
            raise error("an argument by position follows one by name", "name this one too", argument.span)
        named = argument.keyword is not None
        name = argument.keyword.text if argument.keyword else parameters[position]
        if name not in parameters:
            raise error(f"'{callee}' has no parameter '{name}'", choose_from(name, parameters), argument.span)
        if name in given:
            raise error(f"'{name}' is given twice", "remove one of the two", argument.span)
        given[name] = argument.value
    if missing := [name for name in required if name not in given]:
        raise error(f"'{callee}' needs a value for '{missing[0]}'", usage, head.span)
    return [given.get(name) for name in parameters]


def _integer(syntax: tree.Expression, evaluate: Evaluate) -> int:
    value = evaluate(syntax)
    if not isinstance(value, Int):
        raise error("a type's argument must be a constant integer", "write a number such as 4", syntax.span)
    return value.value


def _float(call: tree.Call, evaluate: Evaluate) -> FloatType:
    given = match_arguments(call, ["exp", "man", "special", "bias"], required=["exp", "man"])
    exp, man = (_integer(argument, evaluate) for argument in given[:2] if argument)
    if exp < 1 or man < 0 or 1 + exp + man > 8:
        message = f"a sign, {exp} exponent bits and {man} mantissa bits do not make a float of at most 8 bits"
        raise error(message, "keep exp >= 1, man >= 0 and exp + man <= 7", call.span)
    special = show_syntax(given[2]) if given[2] else "finite"
    if given[2] and special not in get_args(Special):
        message = f"'{special}' is not a kind of special values"
        raise error(message, choose_from(special, get_args(Special)), given[2].span)
    bias = _integer(given[3], evaluate) if given[3] else (1 << exp - 1) - 1
    element = FloatType(exp, man, bias, cast(Special, special))
    if element.largest_code == 0:
        raise error("this type has no number but zero", "give it more bits, or special = finite", call.span)
    if abs(bias) > 300 or element.largest > FLOAT32.largest or element.value(1) < FLOAT32.value(1):
        raise error(f"with a bias of {bias}, this type's values do not fit float32", "move it nearer 0", call.span)
    return element


def _table(call: tree.Call, evaluate: Evaluate) -> TableType:
    def entry(argument: tree.Argument) -> float:
        if argument.keyword:
            raise error("the entries of a table have no names", "write only the number", argument.span)
        expr = evaluate(argument.value)
        value = numbers.to_float32(numbers.evaluate(expr, {})) if numbers.is_constant(expr) else math.nan
        if not math.isfinite(value):
            raise error("a table's entry must be a constant that is finite in float32", "write a number", argument.span)
        return value

    if len(call.arguments) not in _TABLE_LENGTHS:
        message = f"a table has 2, 4, 8, ... or 256 entries, not {len(call.arguments)}"
        raise error(message, "repeat an entry to fill the unused codes", call.span)
    return TableType(each(entry, call.arguments))
