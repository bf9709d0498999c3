"""Which slots' codes can be told from a code that the packer stores. Every combination of them is tried."""

from __future__ import annotations

import torch
from torch import Tensor

from garrison_dsl.ir.expr import Bitcast, Expr, Int, Op, Round, outermost, walk
from garrison_dsl.ir.lowered import Code, Slot
from garrison_dsl.ir.types import TableType
from garrison_dsl.tensors.codes import low_bits, values_of
from garrison_dsl.tensors.evaluation import Evaluator, PlainArithmetic

_MOST_BITS = 16


def inverses_of(code: Expr, bits: int, cores: tuple[float, ...] | None = None) -> dict[Slot, Tensor | None]:
    """For each such slot, a table from the low `bits` of `code` to the slot's code, or None if they are the same.

    `cores` has the value of each entry of a recoding table. A recipe with a table fails on a weight that is not finite,
    so those entries never occur in what it packed, and they may share their codes with others.
    """
    if (slot := _stored_slot(code)) and slot.type.bits == bits:
        return {slot: None}
    leaves = {leaf: _stored_slot(leaf) for leaf in outermost(code, lambda each: not _is_exact(each))}
    slots = list(dict.fromkeys(slot for slot in leaves.values() if slot))
    total = sum(slot.type.bits for slot in slots)
    if None in leaves.values() or not slots or max(total, bits) > _MOST_BITS:
        return {}
    own, rest = {}, torch.arange(1 << total)
    for slot in slots:
        own[slot], rest = rest & (1 << slot.type.bits) - 1, rest >> slot.type.bits
    given = {
        leaf: own[slot] if leaf != slot else values_of(low_bits(own[slot], slot.type.bits), slot.type, torch.float32)
        for leaf, slot in leaves.items()
        if slot
    }
    evaluate = _Codes(PlainArithmetic(torch.float32, torch.device("cpu")), given)
    packed, occurs = evaluate(code) & (1 << bits) - 1, torch.ones(1 << total, dtype=torch.bool)
    match code:
        case Round(_, Bitcast(TableType(), entry)) if cores:
            occurs = torch.tensor(cores, dtype=torch.float64)[evaluate(entry)].isfinite()
    inverses: dict[Slot, Tensor | None] = {}
    for slot, codes in own.items():
        table = torch.zeros(1 << bits, dtype=torch.int64).index_put_((packed[occurs],), codes[occurs])
        if torch.equal(table[packed[occurs]], codes[occurs]):
            inverses[slot] = table
    return inverses


class _Codes(Evaluator[Tensor]):
    def leaf(self, expr: Expr) -> Tensor:
        assert isinstance(expr, Code)
        return self(expr.value).clamp(int(expr.type.lowest), int(expr.type.largest)) & (1 << expr.type.bits) - 1


def _stored_slot(expr: Expr) -> Slot | None:
    """The slot, if the expression is its bits or its whole number."""
    match expr:
        case Code(Slot(type=own) as slot, element) if own == element:
            return slot
        case Slot() if expr.integer:
            return expr
    return None


def _is_exact(expr: Expr) -> bool:
    """Whether this step surely gives the same result in torch as in the packer. Arithmetic on reals might not."""
    match expr:
        case Int():
            return True
        case Op():
            return all(each.integer for each in walk(expr, stop=lambda each: not isinstance(each, Op)))
        case Round(_, Bitcast(TableType())) | Bitcast(TableType()):
            return True
        case Code(value, element):
            return value.integer and Bitcast(element, value).integer and element.bits <= 32 and not _stored_slot(expr)
    return False
