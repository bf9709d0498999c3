"""Turns a plan's expressions into TIR. A value that is needed twice in one translation is computed once.

Nothing is remembered from one translation to the next, so a value that reads a variable is never stale.
"""

from __future__ import annotations

import math
from collections import ChainMap, Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from garrison_dsl.hardware.instructions import PTX_NAMES
from garrison_dsl.ir.addresses import locate
from garrison_dsl.ir.arrays import has_loose_index, term_of
from garrison_dsl.ir.expr import (
    COMPARISONS,
    INTEGER_OPS,
    Aggregate,
    Bitcast,
    Expr,
    Int,
    Lookup,
    Op,
    Real,
    Round,
    Segment,
    Size,
    op,
    substitute,
    walk,
)
from garrison_dsl.ir.kernels import Tensor
from garrison_dsl.ir.lowered import (
    INT32_MAX,
    Call,
    Code,
    Guarded,
    Number,
    Pointer,
    Register,
    Slot,
    Var,
    Within,
    bit_field,
    real,
    word,
)
from garrison_dsl.ir.numbers import float_bits, to_float32
from garrison_dsl.ir.ranges import interval
from garrison_dsl.ir.simplify import simplify
from garrison_dsl.templates.compat import Buffer, PrimExpr, T, build, tirx
from garrison_dsl.templates.conversions import Conversions, stored_code
from garrison_dsl.templates.declarations import let, variable
from garrison_dsl.templates.intrinsics import function

_MOST_INLINE_OPERATIONS = 6  # a longer expression gets a name, so that lines stay readable
_REAL_FUNCTIONS = {"/": "divide", "<": "less", "<=": "at_most", "==": "equal", "!=": "differ"}


class Environment(Protocol):
    """What gives an expression's leaves their values."""

    tensors: dict[str, Tensor]
    conversions: Conversions
    fuses_products: bool

    def value_of(self, leaf: Expr) -> PrimExpr: ...

    def symbol(self, value: Any, high: int = ..., low: int = ...) -> Expr: ...

    def prints_exactly(self, value: float) -> bool: ...


class _Translated(NamedTuple):
    value: PrimExpr
    operations: int  # since the last named value


class _Tally(NamedTuple):
    reduction: Aggregate
    total: Buffer  # so far; of an argmin, the least value
    winner: Buffer | None


class Translation:
    """With `counts` set, the expressions are counts that are known to fit int32, whatever their ranges suggest."""

    def __init__(self, environment: Environment, roots: list[Expr], counts: bool = False) -> None:
        self._environment, self._counts = environment, counts
        self._known: ChainMap[Expr, _Translated] = ChainMap()
        self._reused: set[Expr] = set()
        self._operations = 0
        self._loops = _loops_in(roots)  # the reductions that the current block of code needs
        self._share(*roots)

    def value(self, expr: Expr, dtype: str | None = None) -> PrimExpr:
        if isinstance(expr, Int) and dtype == "float32":
            expr = Real(float(expr.value))
        elif isinstance(expr, Int):
            return tirx.const(expr.value, dtype or self._integer_dtype(expr))
        elif dtype == "int64" and isinstance(expr, Op) and expr.name == "+" and expr not in self._reused:
            # Each term is widened by itself, so that the constant ones can become part of an instruction's address.
            return self.value(expr.args[0], dtype) + self.value(expr.args[1], dtype)
        value = self._named_if_needed(expr)
        return value if dtype in (None, str(value.dtype)) else T.cast(value, dtype)

    def condition(self, expr: Expr) -> Any:
        match expr:
            case Op(name, (a, b)) if name in COMPARISONS and a.integer and b.integer:
                dtype = self._integer_dtype(a, b)
                return tirx.convert(INTEGER_OPS[name](self.value(a, dtype), self.value(b, dtype)))
            case Op("*", (a, b)) if expr.integer:
                return tirx.And(self.condition(a), self.condition(b))
            case Int(value):
                return tirx.const(bool(value), "bool")
        return self.condition(op("!=", expr if expr.integer else op("!=", expr, 0.0), 0))

    def _share(self, *roots: Expr) -> None:
        uses = Counter([*roots, *(child for expr in walk(*roots) for child in expr.children)])
        self._reused.update(expr for expr, count in uses.items() if count > 1)

    def _named_if_needed(self, expr: Expr) -> PrimExpr:
        if expr not in self._known:
            outer, self._operations = self._operations, 0
            value = self._translate(expr)
            operations, self._operations = self._operations + bool(expr.children), outer
            is_load = isinstance(expr, Call) and expr.name.startswith("ld_")
            if expr.children and (is_load or expr in self._reused or operations > _MOST_INLINE_OPERATIONS):
                value, operations = let(_name_for(expr), value), 0
            self._known[expr] = _Translated(value, operations)
        self._operations += self._known[expr].operations
        return self._known[expr].value

    def _lowered(self, expr: Expr) -> PrimExpr:
        """An expression that stands for another in simpler terms."""
        self._share(expr)
        return self.value(expr)

    def _translate(self, expr: Expr) -> PrimExpr:
        conversions = self._environment.conversions
        match expr:
            case Real(value) if self._environment.prints_exactly(value):
                return T.float32(to_float32(value))  # nvcc warns of a literal with more bits than its type
            case Real(value):
                return self.value(real("as_float", float_bits(value)))
            case Var() | Register() | Size() | Number() | Pointer():
                return self._environment.value_of(expr)
            case Call("join_halves", (Code() as low, Code() as high)):
                return self._lowered(self._joined(low, high))
            case Call("deposit", (Call("deposit", (rest, Code() as low, Int(at))), Code() as high, Int(above))) if (
                above == at + 8 and at % 16 == 0 and (pair := self._fp8_pair(low, high))
            ):
                return self._lowered(word("deposit", rest, pair, at))
            case Call(name, args, dtype):
                return function(name, dtype, *map(self._argument, args))
            case Within(value):
                return self.value(value, self._integer_dtype(expr))
            case Slot(type=element):
                return self._lowered(conversions.value_of(element, Code(expr, element)))
            case Code():
                return self._lowered(self._code(expr))
            case Round(element, value):
                self._reused.add(Code(value, element))
                return self._lowered(conversions.value_of(element, Code(value, element)))
            case Bitcast(element, code):
                return self._lowered(conversions.value_of(element, code))
            case Guarded():
                return self._guarded(expr, self._integer_dtype(expr) if expr.integer else "float32")
            case Segment():
                return self._segment(expr)
            case Lookup(listing, position):
                return self._lowered(conversions.look_up(listing, position))
            case Aggregate():
                return self._aggregate(expr)
            case Op("random", args):
                return self._lowered(_random(*args))
            case Op("where", (condition, a, b)):
                dtype = self._integer_dtype(a, b) if expr.integer else "float32"
                return T.Select(self.condition(condition), self.value(a, dtype), self.value(b, dtype))
            case Op(name, args) if expr.integer and name != "exponent" and all(arg.integer for arg in args):
                return self._integer_operation(expr)
            case Op():
                return self._real_operation(expr)
        raise AssertionError(f"cannot translate {expr}")

    def _code(self, code: Code) -> Expr:
        """The code of a slot that has the wanted type already is its stored bits."""
        if isinstance(code.value, Slot) and code.value.type == code.type:
            return stored_code(locate(self._environment.tensors[code.value.tensor], code.value))
        return self._environment.conversions.code_of(code.type, code.value, code.overflows)

    def _joined(self, low: Code, high: Code) -> Expr:
        """One instruction converts two values to a 16-bit float."""
        match self._code(low), self._code(high):
            case Call("to_float16" | "to_bfloat16" as name, (first,)), Call(other, (second,)) if name == other:
                return word(f"cvt_{PTX_NAMES[low.type]}x2", first, second)
        return word("deposit", low, high, 16)

    def _fp8_pair(self, low: Code, high: Code) -> Expr | None:
        """One instruction converts two values to FP8."""
        match self._code(low), self._code(high):
            case Call("to_e4m3" | "to_e5m2" as name, (first,)), Call(other, (second,)) if name == other:
                return word(f"cvt_{PTX_NAMES[low.type]}x2", first, second)
        return None

    def _argument(self, expr: Expr) -> PrimExpr:
        is_word = isinstance(expr, Int) and INT32_MAX < expr.value < 1 << 32
        return self.value(expr, "uint32" if is_word else None)

    def _integer_dtype(self, *exprs: Expr) -> str:
        ends = (end for expr in exprs if isinstance(expr, Int) or not self._counts for end in interval(expr))
        return "int32" if all(abs(end) <= INT32_MAX for end in ends) else "int64"

    def _integer_operation(self, expr: Op) -> PrimExpr:
        name, args = expr.name, expr.args
        if name in COMPARISONS:
            return T.cast(self.condition(expr), "int32")
        if (simpler := _in_simpler_terms(expr)) is not None:
            return self._lowered(simpler)
        dtype = self._integer_dtype(expr, *args)
        a, b = (self.value(arg, dtype) for arg in args)
        is_shift = isinstance(args[1], Int) and args[1].value.bit_count() == 1
        if name in ("//", "%") and not is_shift and (self._counts or interval(args[0])[0] >= 0):
            return T.truncdiv(a, b) if name == "//" else T.truncmod(a, b)
        return {**INTEGER_OPS, "min": T.min, "max": T.max}[name](a, b)

    def _real_operation(self, expr: Op) -> PrimExpr:
        name, args = expr.name, expr.args
        if name == "exp2" and args[0].integer:
            return self.value(real("exp2_integer", args[0]))
        if name == "*" and Real(1.0) in args:
            return self.value(args[args[0] == Real(1.0)], "float32")
        values = [self.value(arg, "float32") for arg in args]
        if name == "*" and not self._environment.fuses_products:
            return function("rounded_product", "float32", *values)
        if name in ("+", "-", "*"):
            return INTEGER_OPS[name](*values)
        if name in (">", ">="):
            name, values = name.replace(">", "<"), values[::-1]
        # TileLang would rewrite comparisons and quotients in ways that hold for real numbers only.
        return function(_REAL_FUNCTIONS.get(name, name), "int32" if expr.integer else "float32", *values)

    def _in_branch(self, translate: Callable[..., Any], *args: Any) -> Any:
        """What is named inside a branch is forgotten after it."""
        loops, self._loops, self._known = self._loops, [], self._known.new_child()
        result = translate(*args)
        self._loops, self._known = loops, self._known.parents
        return result

    @T.inline
    def _guarded(self, expr: Guarded, dtype: str) -> PrimExpr:
        guarded = T.alloc_var(dtype, init=0)
        if self.condition(expr.condition):
            guarded = self._in_branch(self.value, expr.value, dtype)
        return guarded

    def _aggregate(self, wanted: Aggregate) -> PrimExpr:
        """Reductions of one length that do not need each other share a loop, and with it their loads."""
        for inner in _loops_in([wanted.body]):
            self.value(inner)  # it does not vary with the index, so it is computed before the loop
        together = [wanted]
        for other in self._loops:
            is_new = other not in together and other not in self._known and other.variable.size == wanted.variable.size
            if is_new and all(inner in self._known for inner in _loops_in([other.body])):
                together.append(other)
        tallies = [self._tally(each) for each in together]
        self._loop(wanted.variable.size, tallies)
        for each in tallies:
            total = (each.total if each.winner is None else each.winner)[0]
            if each.reduction.kind == "mean":
                total = self._lowered(op("/", self._environment.symbol(total), wanted.variable.size))
            self._known[each.reduction] = _Translated(let("reduced", total), 0)
        return self._known[wanted].value

    def _tally(self, reduction: Aggregate) -> _Tally:
        term, kind = term_of(reduction), reduction.kind
        if term.integer:
            low, high = interval(term if kind == "argmin" else reduction)
            dtype, ends = self._integer_dtype(term, reduction), (Int(low), Int(high))
        else:
            dtype, ends = "float32", (Real(-math.inf), Real(math.inf))
        first = self.value(Int(0) if kind in ("sum", "mean") else ends[kind != "max"], dtype)
        return _Tally(reduction, variable("total", first, dtype), variable("winner", 0) if kind == "argmin" else None)

    @T.inline
    def _loop(self, size: Expr, tallies: Sequence[_Tally]) -> None:
        for step in T.serial(self.value(size, "int32")):
            self._in_branch(self._step, tallies, step, interval(size)[1] - 1)

    def _step(self, tallies: Sequence[_Tally], step: PrimExpr, last: int) -> None:
        position = self._environment.symbol(step, min(last, INT32_MAX))
        terms = [simplify(substitute(term_of(each.reduction), {each.reduction.variable: position})) for each in tallies]
        self._share(*terms)
        self._loops = _loops_in(terms)
        for (reduction, total, winner), term in zip(tallies, terms):
            new, old = let("term", self.value(term, str(total.dtype))), total[0]
            if winner is not None:
                wins = let("wins", new < old if term.integer else function("less", "int32", new, old) != 0)
                build.buffer_store(winner, T.Select(wins, step, winner[0]), 0)
                new = T.Select(wins, new, old)
            elif reduction.kind in ("sum", "mean"):
                new = old + new
            elif term.integer:
                new = T.max(old, new) if reduction.kind == "max" else T.min(old, new)
            else:
                new = function(reduction.kind, "float32", old, new)
            build.buffer_store(total, new, 0)

    def _segment(self, segment: Segment) -> PrimExpr:
        offsets = self._environment.tensors[segment.offsets]
        passed = self._environment.symbol(self._offsets_up_to(offsets, segment.position))
        return self._lowered(op("where", op("<", passed, offsets.shape[0]), passed - 1, -1))

    @T.inline
    def _offsets_up_to(self, offsets: Tensor, position: Expr) -> PrimExpr:
        """A binary search for how many offsets lie at or before the position."""
        low = T.alloc_var("int32", init=0)
        high = T.alloc_var("int32", init=self.value(offsets.shape[0], "int32"))
        while low < high:
            middle = low + (high - low) // 2
            offset = Slot(offsets.name, "", offsets.format.paths[""].field.type, (self._environment.symbol(middle),))
            if self._in_branch(self.condition, op("<=", offset, position)):
                low = middle + 1
            else:
                high = middle
        return low


def _loops_in(roots: Sequence[Expr]) -> list[Aggregate]:
    """The reductions that can be computed here: those under no guard, and that need no index of another."""
    if not any(Aggregate in root.kinds for root in roots):
        return []
    nodes = walk(*roots, stop=lambda each: isinstance(each, Guarded))
    return [each for each in nodes if isinstance(each, Aggregate) and not has_loose_index(each)]


def _random(seed: Expr, *integers: Expr) -> Expr:
    *outer, last = integers
    counter = [*outer, last // 8, *[Int(0)] * (3 - len(outer))]
    lane = bit_field(word("philox", seed, *counter, last % 8 // 2), last % 2 * 16, 16)
    return simplify(op("*", lane, 2.0**-16))


def _name_for(expr: Expr) -> str:
    if isinstance(expr, Call):
        return "bits" if expr.name.startswith("ld_") else "word" if expr.dtype == "uint32" else "value"
    return "code" if isinstance(expr, Code) else "index" if expr.integer else "value"


def _in_simpler_terms(expr: Op) -> Expr | None:
    match expr.name, expr.args:
        case "neg", (a,):
            return Op("-", (Int(0), a))
        case "abs", (a,):
            return op("max", a, Op("-", (Int(0), a)))
        case "relu", (a,):
            return op("max", a, 0)
        case "clamp", (a, low, high):
            return op("min", op("max", a, low), high)
        case "cdiv", (a, b):
            return (a + (b - 1)) // b
        case "extract", (a, Int(first), Int(count)):
            shifted = a // (1 << min(first, 62))
            return shifted % (1 << count) if count < 63 else shifted
        case "extract", args:
            return Call("extract", args, "int64")
    return None
