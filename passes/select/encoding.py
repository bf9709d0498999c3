"""A format's `encode`, applied to one tensor: the reductions that a run's own threads can do, and the stores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from garrison_dsl.ir.addresses import flat_index
from garrison_dsl.ir.expr import (
    Encoded,
    Expr,
    FieldValue,
    Index,
    Int,
    Op,
    Reduce,
    Round,
    op,
    product,
    rewrite,
    substitute,
    walk,
)
from garrison_dsl.ir.formats import Assignment, Field
from garrison_dsl.ir.kernels import Tensor
from garrison_dsl.ir.lowered import Axis, Slot, Var, real
from garrison_dsl.ir.ranges import interval
from garrison_dsl.ir.simplify import Linear, at, group_size, simplify
from garrison_dsl.ir.storage import Storage
from garrison_dsl.plan.encoding import CHUNK, Elementwise, Encoding, WideReduction
from garrison_dsl.plan.stores import stores_of


def encoding_of(elementwise: Elementwise) -> Encoding:
    tensor = elementwise.tensor
    slots, values = _fields(elementwise)
    reductions = [each for each in walk(*values.values()) if isinstance(each, Reduce)]
    runs = {
        each: run for each in reductions if each.kind != "mean" and (run := _run(slots[each.field], elementwise.axes))
    }
    run = min(runs.values(), key=lambda each: interval(each)[1], default=Int(CHUNK))
    local = tuple(each for each in reductions if runs.get(each) == run)
    others = (each for each in reductions if each not in local)
    wide = tuple(_wide(tensor, each, slots[each.field], number) for number, each in enumerate(others))
    encoding = Encoding(elementwise, run, local, wide)
    stores = []
    for name, value in values.items():
        chunk = [(encoding.in_chunk(slots[name], i), encoding.in_chunk(value, i)) for i in range(CHUNK)]
        stores += stores_of(
            tensor, [(slot, each) for slot, each in chunk if isinstance(slot, Slot)], elementwise.overflows
        )
    needs_zeroes = any(store.shares_byte for store in stores) or _has_padding(tensor)
    return replace(encoding, stores=tuple(stores), needs_zeroes=needs_zeroes)


def needs_encoding(output: Tensor) -> bool:
    """Whether a store holds more than one of the tensor's values, so that a GEMM cannot store it from registers."""
    return output.format.element is None or output.format.element.bits < 8


def _fields(elementwise: Elementwise) -> tuple[dict[str, Slot], dict[str, Expr]]:
    """Each field's slot for an element, and its value before rounding, in terms of `Encoded` and `Reduce`."""
    tensor, format = elementwise.tensor, elementwise.tensor.format
    storage, leading = Storage(format, tensor.shape), elementwise.axes[: tensor.leading]
    known: dict[Expr, Expr] = dict(zip(format.sizes, tensor.shape[tensor.leading :]))
    known.update(zip(map(Index, format.indices), elementwise.axes[tensor.leading :]))
    slots, values = {}, {}
    for assignment in format.encode or (Assignment("", Encoded()),):
        field = format.paths[assignment.field].field
        value = simplify(substitute(rewrite(assignment.value, _divide_or_zero), known))
        rounded: Expr = Round(field.type, value)
        if field.bound is not None:
            value = rounded = op("clamp", rounded, 0, storage.sized(field.bound) - 1)
        values[field.name] = value
        known[FieldValue(field.name, field.type)] = rounded
    for name, path in format.paths.items():
        subscripts = (simplify(substitute(each, known)) for each in path.subscripts)
        slots[name] = Slot(tensor.name, name, path.field.type, (*leading, *subscripts))
    return slots, values


def _wide(tensor: Tensor, reduction: Reduce, slot: Slot, number: int) -> WideReduction:
    storage, members = Storage(tensor.format, tensor.shape), tensor.format.paths[reduction.field].members
    extents = [*storage.leading, *(extent for member in members for extent in storage.extents(member))]
    table = f"${tensor.name.lstrip('$')}_{reduction.kind}{number}"
    return WideReduction(reduction, table, flat_index(slot.subscripts, extents), simplify(product(*extents)))


def _has_padding(tensor: Tensor) -> bool:
    """Whether some stored bits may belong to no element."""
    storage = Storage(tensor.format, tensor.shape)
    for member in tensor.format.members:
        if not isinstance(member, Field):
            return True
        axes = [s.args[0] if isinstance(s, Op) and s.name == "//" else s for s in member.subscripts]
        if len(set(axes)) < len(axes) or not all(isinstance(axis, Index) for axis in axes):
            return True
        length = storage.extents(member)[member.along] if member.subscripts else Int(1)
        if simplify(length * member.type.bits % member.word.bits) != Int(0):
            return True
    return False


def _divide_or_zero(expr: Expr) -> Expr:
    if isinstance(expr, Op) and expr.name == "/":
        return real("divide_or_zero", *(op("*", arg, 1.0) if arg.integer else arg for arg in expr.args))
    return expr


def _run(slot: Slot, axes: Sequence[Axis]) -> Expr | None:
    """The run's length, if the elements that share a slot are exactly one run of one row."""
    if not axes or any(isinstance(each, Encoded) for each in walk(slot)):
        return None
    *rows, last = axes
    length = group_size(slot, last)
    if length % CHUNK:
        return None
    if not length:
        return last.extent if _determines(slot.subscripts, rows) else None
    number = Var("$run", interval(op("cdiv", last.extent, length))[1] - 1)
    subscripts = [at(subscript, {last: number * length}) for subscript in slot.subscripts]
    return Int(length) if _determines(subscripts, [*rows, number]) else None


def _determines(subscripts: Sequence[Expr], variables: Sequence[Expr]) -> bool:
    """Whether the subscripts hold every digit of every variable, in a mixed radix that can be read back."""
    digits: list[tuple[Expr, int, int]] = []
    for subscript in subscripts:
        reach, terms = 0, Linear.of(subscript).terms
        for term, factor in sorted(terms.items(), key=lambda item: abs(item[1])):
            if abs(factor) <= reach:
                break
            low, high = interval(term)
            reach += abs(factor) * (high - low)
        else:
            digits += map(_digit, terms)
    for variable in variables:
        covered = 1
        for _, first, end in sorted((each for each in digits if each[0] == variable), key=lambda each: each[1]):
            if covered % first == 0:
                covered = max(covered, end)
        if covered <= interval(variable)[1]:
            return False
    return True


def _digit(term: Expr) -> tuple[Expr, int, int]:
    """A term `variable // first % radix` as the variable, `first` and `first * radix`."""
    match term:
        case Op("%", (Op("//", (variable, Int(first))), Int(radix))):
            return variable, first, first * radix
        case Op("%", (variable, Int(radix))):
            return variable, 1, radix
        case Op("//", (variable, Int(first))):
            return variable, first, 1 << 62
    return term, 1, 1 << 62
