"""Give an operand that reads arrays a code of its own for each element, which the usual recipes can decode.

The part of the value that changes from element to element may take few values, however intricately they are stored: a
row of a grid times a sign, or a digit in base 3. The packer then stores each element's rank among those values.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from functools import lru_cache

from garrison_dsl.ir.expr import Aggregate, Bitcast, Expr, Int, Lookup, Op, Real, Round, product, walk
from garrison_dsl.ir.kernels import Tensor
from garrison_dsl.ir.lowered import Code, Guarded, Slot, guarded
from garrison_dsl.ir.numbers import apply, to_float32
from garrison_dsl.ir.ranges import interval
from garrison_dsl.ir.types import FLOAT32, TableType, all_values
from garrison_dsl.passes.contract import factors_of

_MOST_VALUES, _MOST_COMBINATIONS = 256, 1 << 14


def recoded(value: Expr, tensors: Mapping[str, Tensor], is_shared: Callable[[Expr], bool]) -> Expr:
    """The same value. `is_shared` says which factors whole groups share, and so stay as scales."""
    if not _reads_arrays(value, tensors):
        return value
    kept, own = [], []
    for factor in factors_of(value):
        if isinstance(factor, Guarded):
            kept.append(guarded(factor.condition, recoded(factor.value, tensors, is_shared)))
        else:
            (kept if is_shared(factor) else own).append(factor)
    core = product(*own)
    if not _reads_arrays(core, tensors):
        return product(*kept, core)
    table = ranks_of(core) or FLOAT32  # without one, it is decoded when it is packed
    return product(*kept, Bitcast(table, Code(core, table, overflows=table == FLOAT32)))


def ranks_of(expr: Expr) -> TableType | None:
    """The few values that it can take, in rising order."""
    values = values_taken(expr)
    if values is None or any(to_float32(each) != each for each in values):
        return None
    entries = sorted(map(float, values))
    return TableType((*entries, *entries[-1:] * ((1 << max(len(entries) - 1, 1).bit_length()) - len(entries))))


@lru_cache(maxsize=1 << 12)
def values_taken(expr: Expr) -> frozenset[float] | None:
    """A few finite numbers among which the value lies, as float32 computes it; None if there are none such."""
    values = _from_parts(expr)
    if values is None and expr.integer:
        low, high = interval(expr)
        return frozenset(range(low, high + 1)) if high - low < _MOST_VALUES else None
    return values


def _from_parts(expr: Expr) -> frozenset[float] | None:
    match expr:
        case Int(value) | Real(value):
            found = {value if expr.integer else to_float32(value)}
        case Slot(type=element) if element.bits <= 8:
            found = set(all_values(element))
        case Lookup(listing, position):
            places = values_taken(position) or range(len(listing.values))
            found = {listing.values[int(place)] for place in places if 0 <= place < len(listing.values)}
        case Op("where", (_, *branches)):
            either = [values_taken(branch) for branch in branches]
            found = None if None in either else set().union(*filter(None, either))
        case Op() | Round() | Bitcast() if not isinstance(expr, Op) or expr.name != "random":
            found = _combined(expr)
        case _:
            found = None
    return frozenset(found) if found and len(found) <= _MOST_VALUES and all(map(math.isfinite, found)) else None


def _combined(expr: Expr) -> set[float] | None:
    operands = [values for child in expr.children if (values := values_taken(child))]
    if len(operands) < len(expr.children) or math.prod(map(len, operands)) > _MOST_COMBINATIONS:
        return None
    try:
        results = {apply(expr, list(each)) for each in itertools.product(*operands)}
    except (ArithmeticError, ValueError):
        return None
    return results if expr.integer else set(map(to_float32, results))


def _reads_arrays(expr: Expr, tensors: Mapping[str, Tensor]) -> bool:
    if not expr.kinds.isdisjoint((Lookup, Aggregate)):
        return True
    slots = (each for each in walk(expr) if isinstance(each, Slot) and each.tensor in tensors)
    return any(tensors[slot.tensor].format.paths[slot.field].free_axes for slot in slots)
