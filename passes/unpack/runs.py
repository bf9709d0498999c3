"""Recipes that decode a run of 2, 4 or 8 weights from one code, which picks a row of a table in shared memory.

The core is a sum of such rows, times a sign for each element. A table is whatever the format computes from the code and
from the place in the run: a constant grid, a stored codebook, or two values with their places.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial, reduce

from garrison_dsl.hardware.instructions import PTX_NAMES
from garrison_dsl.ir.expr import Bitcast, Expr, Int, Lookup, Op, Round, lift, op, product, rewrite, substitute
from garrison_dsl.ir.lowered import Axis, Code, Slot, Var, word
from garrison_dsl.ir.numbers import contains_type, holds_exactly
from garrison_dsl.ir.ranges import interval
from garrison_dsl.ir.simplify import at, group_size, is_multiple, simplify
from garrison_dsl.ir.types import FloatType
from garrison_dsl.passes.contract import factors_of
from garrison_dsl.passes.factor import is_coarse
from garrison_dsl.passes.recode import values_taken
from garrison_dsl.passes.select.cores import Joined, tabulate
from garrison_dsl.passes.unpack.dealt_scales import from_holder
from garrison_dsl.passes.unpack.decoders import Decoder
from garrison_dsl.passes.unpack.extraction import plan_extraction
from garrison_dsl.passes.unpack.group_fields import GroupFields
from garrison_dsl.passes.unpack.leaves import narrowest_leaves
from garrison_dsl.plan.packing import QUARTER, TABLE_COLUMN, TABLE_LINE, TABLE_ROW, THREAD_CODES, Table, table_word
from garrison_dsl.plan.results import Form, Operand

_LENGTHS = (8, 4, 2)
_MOST_TERMS, _MOST_TABLE_BYTES = 4, 32 << 10  # with one copy of each row
_MOST_SPREAD_BYTES = 128 << 10  # with a copy of each row in every bank
_LONGEST_CHOICE = 8


@dataclass(frozen=True)
class Term:
    """A value that follows from a code for each run, and from the place in the run."""

    value: Expr
    length: int  # of a run
    index: Joined

    @property
    def is_packed(self) -> bool:
        """A table that cannot have a copy in every bank takes less of the banks' time with two bits for a value."""
        is_ternary = (values := values_taken(self.value)) and values <= {-1, 0, 1}
        return self.length == 8 and TABLE_LINE << self.index.bits > _MOST_SPREAD_BYTES and bool(is_ternary)

    @property
    def row_words(self) -> int:
        return 1 if self.is_packed else self.length // 2

    def entry(self, k: Axis, position: Expr) -> Expr:
        parts = self.index.parts_of(TABLE_ROW % (1 << self.index.bits))
        # A row that no code picks must not read past the end of a codebook.
        inside = {part: op("min", own, interval(part)[1]) if part.integer else own for part, own in parts.items()}
        value = substitute(self.value, inside)
        return op("*", simplify(rewrite(substitute(value, {k: position}), _as_choice)), 1.0)


@dataclass(frozen=True)
class Runs:
    form: Form
    terms: tuple[Term, ...]
    sign: Expr | None  # a bit of each element, which is set where it is negated
    carrier: FloatType

    @staticmethod
    def of(operand: Operand, carrier: FloatType) -> Runs | None:
        """For an operand that `recode` has given a code for each element, from what that code stands for."""
        match operand.form:
            case Form(Bitcast(_, Code(core)), None, scales, None):
                form = _affine(product(core, *scales), operand.along)
            case _:
                return None
        factors = factors_of(form.core)
        flips = {each: bit for each in factors if form.offset is None and (bit := _sign_bit(each))}
        rest, sign = factors, None
        if flips and len(factors) > 1:
            flip, (sign, unflipped) = next(iter(flips.items()))
            rest = [*(each for each in factors if each != flip), Int(unflipped)]
        terms = _terms(product(*(each for each in rest if each != Int(1))), operand.along, carrier)
        return Runs(form, terms, sign, carrier) if terms else None

    @property
    def roundings(self) -> int:
        """The rows may be rounded to the carrier, and so may each sum of reals."""
        exact = all(_is_exact(term.value, self.carrier) for term in self.terms)
        return (not exact) + (0 if all(term.value.integer for term in self.terms) else len(self.terms) - 1)

    @property
    def gap(self) -> int:
        return -1 if self._is_packed else 0

    @property
    def held(self) -> Expr:
        """What a register holds for an element, before any scale."""
        rows = (Round(self.carrier, op("*", term.value, 2.0**-self.gap)) for term in self.terms)
        total: Expr = reduce(lambda a, b: Round(self.carrier, op("+", a, b)), rows)
        return total if self.sign is None else op("where", self.sign, op("neg", total), total)

    @property
    def size(self) -> Expr:
        """The core's magnitude, as the error bound counts it."""
        if self.form.core.integer:
            return op("abs", self.form.core)
        return reduce(partial(op, "+"), (op("abs", term.value) for term in self.terms))

    def tables(self, k: Axis) -> tuple[Table, ...]:
        return tuple(Table(1 << term.index.bits, term.row_words, self._table_word(term, k)) for term in self.terms)

    def decoder(self, fields: GroupFields) -> Decoder:
        name, signs = PTX_NAMES[self.carrier], plan_extraction(() if self.sign is None else (15,), 16)

        def register(number: int) -> Expr:
            rows = (self._looked_up(table, fields, number) for table in range(len(self.terms)))
            total = reduce(lambda a, b: word(f"add_{name}x2", a, b), rows)
            half, own = divmod(number, THREAD_CODES // 2)
            for fetch in signs.fetches[own]:
                total = word("lop3_and_xor", signs.shifted(fetch, half), 0x80008000, total)
            return total

        lengths = " + ".join(str(term.length) for term in self.terms)
        return Decoder(f"table rows of {lengths}", signs, (), tuple(map(register, range(THREAD_CODES))), self.gap)

    @property
    def _is_packed(self) -> bool:
        return self.terms[0].is_packed

    def _table_word(self, term: Term, k: Axis) -> Expr:
        if not term.is_packed:
            pair = (term.entry(k, TABLE_COLUMN % term.row_words * 2 + each) for each in range(2))
            return word(f"cvt_{PTX_NAMES[self.carrier]}x2", *pair)
        # In either carrier, the top two bits of 2, 0 and -2 are all that is set. Each half gets four such pairs.
        row: Expr = Int(0)
        for position in range(term.length):
            top = Code(op("*", term.entry(k, Int(position)), 2.0), self.carrier) // (1 << 14)
            row = word("deposit", row, top, position % 2 * 16 + 14 - position // 2 * 2)
        return row

    def _looked_up(self, table: int, fields: GroupFields, number: int) -> Expr:
        term, (eighth, which) = self.terms[table], divmod(number, 2)
        index = partial(fields.dealt, simplify(term.index.code), term.index.bits, term.length)
        if term.is_packed:
            # A lane looks up the runs of its own quarter, and passes those of both rows on in one word.
            first, second = (table_word(table, index("quarters", eighth % (QUARTER // 8) * 2 + r)) for r in range(2))
            both = from_holder(word("deposit", word("shr", second, 8), first, 0), 8 * eighth)
            return word("lop3_and_or", word("shl_by_lane", both, 8 * which), 0xC000C000, 0)
        if term.length == 8:
            return table_word(table, index("ldmatrix", number // 4), number % 4)
        return table_word(table, index("runs", number))


def _affine(expr: Expr, k: Axis) -> Form:
    """With what whole groups share taken out. A sum of integers stays whole, since it is exact."""
    factors = factors_of(expr)
    scales, rest = tuple(each for each in factors if is_coarse(each, k)), [f for f in factors if not is_coarse(f, k)]
    terms = _addends(rest[0]) if len(rest) == 1 and not rest[0].integer else []
    added = [each for each in terms if is_coarse(each, k)]
    if not added or len(added) == len(terms):
        return Form(product(*rest), None, scales)
    inner = _affine(reduce(partial(op, "+"), (each for each in terms if each not in added)), k)
    offset = reduce(partial(op, "+"), filter(None, (inner.offset, *added)))
    return Form(inner.core, None, inner.scales + scales, product(op("*", offset, 1.0), *scales))


def _addends(expr: Expr) -> list[Expr]:
    match expr:
        case Op("+", (a, b)):
            return _addends(a) + _addends(b)
        case Op("-", (a, b)):
            return [*_addends(a), op("neg", b)]
    return [expr]


def _sign_bit(factor: Expr) -> tuple[Expr, int] | None:
    """If one bit decides between 1 and -1: that bit, and the value where it is clear."""
    leaves = narrowest_leaves(factor, lambda each: not each.indices and Slot not in each.kinds, lambda _: True)
    if not leaves or (bit := Joined(leaves)).bits != 1 or Lookup in substitute(factor, bit.parts_of(TABLE_ROW)).kinds:
        return None
    clear, flipped = tabulate(factor, bit)
    return (simplify(bit.code), int(clear)) if abs(clear) == 1 and flipped == -clear else None


def _terms(core: Expr, k: Axis, carrier: FloatType) -> tuple[Term, ...] | None:
    """Each addend gets a table, since several small ones take less room than one for all their codes."""
    addends = _addends(core)
    if core.integer and sum(max(map(abs, interval(each))) for each in addends) > 2 << carrier.man:
        addends = [core]  # the carrier might round a partial sum
    terms = tuple(filter(None, (term_of(each, k) for each in addends)))
    if len(terms) < len(addends) or any(term.is_packed for term in terms):
        terms = tuple(filter(None, [term_of(core, k)]))
    size = sum(4 * term.row_words << term.index.bits for term in terms)
    return terms if 0 < len(terms) <= _MOST_TERMS and size <= _MOST_TABLE_BYTES else None


def term_of(value: Expr, k: Axis) -> Term | None:
    for length in (each for each in _LENGTHS if is_multiple(k.extent, each)):
        leaves = narrowest_leaves(
            value,
            partial(_is_place_in_run, k=k, length=length),
            lambda each, length=length: group_size(each, k) % length == 0,
            reads_slots=True,
        )
        if leaves and 0 < Joined(leaves).bits <= 16:
            return Term(value, length, Joined(leaves))
    return None


def _is_place_in_run(expr: Expr, k: Axis, length: int) -> bool:
    """Whether it is the same in every run of every row."""
    return Slot not in expr.kinds and at(expr, {k: Var("$run") * length + Var("$at", length - 1)}).indices <= {"$at"}


def _is_exact(value: Expr, carrier: FloatType) -> bool:
    if isinstance(value, Slot):
        return contains_type(carrier, value.type)
    return bool(values := values_taken(value)) and holds_exactly(carrier, values)


def _as_choice(expr: Expr) -> Expr:
    """A short list is chosen from in registers. A second load would delay the table by memory's latency again."""
    if not isinstance(expr, Lookup) or len(values := expr.listing.values) > _LONGEST_CHOICE:
        return expr
    numbers = [lift(int(value) if expr.integer else float(value)) for value in values]
    return reduce(
        lambda rest, at: op("where", op("==", expr.position, at), numbers[at], rest), range(1, len(values)), numbers[0]
    )
