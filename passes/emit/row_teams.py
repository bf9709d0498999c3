"""Which statements share a launch: neighbours that need only their own row, such as an add, a norm and a quantizer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from garrison_dsl.hardware.targets import Target
from garrison_dsl.ir.arrays import has_search, is_long, term_of
from garrison_dsl.ir.expr import (
    Aggregate,
    Bitcast,
    Expr,
    Int,
    Segment,
    Size,
    op,
    outermost,
    product,
    rewrite,
    substitute,
    walk,
)
from garrison_dsl.ir.kernels import Tensor
from garrison_dsl.ir.lowered import Axis, Code, Guarded, Register, Slot
from garrison_dsl.ir.ranges import interval
from garrison_dsl.ir.simplify import simplify
from garrison_dsl.passes.emit.maps import LONE_THREAD_ELEMENTS, read_in_vectors, stored_parts
from garrison_dsl.passes.emit.signatures import Signature
from garrison_dsl.passes.select.encoding import encoding_of, needs_encoding
from garrison_dsl.passes.select.rotations import rotating_sum
from garrison_dsl.plan.encoding import CHUNK, MOST_THREADS_PER_RUN, VECTOR_CHUNK, Elementwise, Encoding
from garrison_dsl.plan.launch import Launch
from garrison_dsl.plan.stages import RowStage, TeamReduction, TransposingStage
from garrison_dsl.plan.tiling import WARP

_ROWS = Size("$rows")
_MOST_STATEMENTS = 8  # each computes again what it reads of the others
_LONGEST_ROW = 1 << 15  # without a reduction, a longer row is better spread over many CTAs
_LONGEST_STRIDED_LOOP = 256


@dataclass
class Group:
    """Consecutive statements. Without `rows` or `tiles` there is one, which has a launch to itself."""

    statements: list[Elementwise]  # as they were written
    rows: tuple[Axis, ...] | None = None
    reductions: dict[Aggregate, Register] = field(default_factory=dict)
    inlined: list[Elementwise] = field(default_factory=list)  # over `rows`, and reading no tensor of the group
    why_it_ends: str = ""  # what keeps the next statement out
    tiles: TransposingStage | None = None  # set if they share tiles of a matrix, and not rows

    def join(self, statement: Elementwise, target: Target) -> str | None:
        """Adds the statement, or says why it cannot share this launch."""
        assert self.rows is not None
        rows, axes, name = self.rows, statement.axes, statement.tensor.name
        if len(self.statements) == _MOST_STATEMENTS:
            return f"a launch takes at most {_MOST_STATEMENTS} statements"
        if target.instructions and rotating_sum(statement):
            return f"'{name}' holds a rotation, whose blocks a launch of its own shares out"
        if len(axes) > len(rows) + 1 or statement.tensor.shape[: len(rows)] != tuple(axis.extent for axis in rows):
            return "its rows are not those of the statement before"
        own = (*rows, Axis("$column", axes[-1].extent)) if len(axes) > len(rows) else rows
        values = [simplify(substitute(each, dict(zip(axes, own)))) for each in (statement.value, *statement.further)]
        if why := self._why_not_own_row(name, values):
            return why
        value, *further = (self._inlined(each) for each in values)
        reductions = dict(self.reductions)
        if own == rows:
            for each in _for_a_team(replace(statement, axes=own, value=value)):
                reductions.setdefault(each, Register(f"$total{len(reductions)}"))
        joined = replace(statement, axes=own, value=substitute(value, reductions), further=tuple(further))
        if why := _why_not_stored(joined, own == rows, target):
            return why
        if statement.updates and any(each.updates for each in self.statements):
            return "a launch updates only one tensor in place"
        if any(slot.subscripts != tuple(map(simplify, own)) for slot in _slots_of(name, joined.value)):
            return f"it needs elements of '{name}' that other threads overwrite"
        self.statements.append(statement)
        self.inlined.append(joined)
        self.reductions = reductions
        return None

    def _why_not_own_row(self, name: str, values: Sequence[Expr]) -> str | None:
        own_row = tuple(map(simplify, self.rows or ()))
        before = (*self.reductions, *(part for each in self.inlined for part in (each.value, *each.further)))
        if any(slot.subscripts[: len(own_row)] != own_row for slot in _slots_of(name, *before)):
            return f"an earlier statement reads other rows of '{name}', which it overwrites"
        for earlier in self.inlined:
            other, slots = earlier.tensor.name, _slots_of(earlier.tensor.name, *values)
            if slots and (earlier.tensor.format.element is None or Aggregate in earlier.value.kinds):
                return f"it reads '{other}', which costs too much to compute again"
            if any(slot.subscripts[: len(own_row)] != own_row for slot in slots):
                return f"it reads other rows of '{other}'"
            if any(isinstance(each, Segment) and each.offsets == other for each in walk(*values)):
                return f"it searches '{other}'"
        return None

    def _inlined(self, value: Expr) -> Expr:
        return simplify(rewrite(value, self._inline))

    def _inline(self, expr: Expr) -> Expr:
        """A read of an earlier statement's tensor becomes that statement's value, rounded as it is stored."""
        for earlier in self.inlined:
            if isinstance(expr, Slot) and expr.tensor == earlier.tensor.name:
                value = substitute(earlier.value, dict(zip(earlier.axes, expr.subscripts)))
                return Bitcast(expr.type, Code(simplify(value), expr.type, earlier.overflows))
        return expr


def first_group(statements: Sequence[Elementwise], target: Target) -> Group:
    first = statements[0]
    group = Group([], first.axes if _for_a_team(first) else first.axes[:-1])
    for statement in statements:
        if why := group.join(statement, target):
            group.why_it_ends = why if group.statements else f"it follows '{first.tensor.name}', and {why}"
            break
    return group if len(group.statements) > 1 or group.reductions else Group([first], why_it_ends=group.why_it_ends)


def row_launch(name: str, group: Group, target: Target, tensors: Mapping[str, Tensor]) -> tuple[Launch, set[str]]:
    """The launch, and the names of the tensors that must be zeroed first."""
    assert group.rows is not None
    signature, updated = Signature(tensors), {each.tensor.name for each in group.statements if each.updates}
    reductions = tuple(_team_reduction(*each, target, tensors) for each in group.reductions.items())
    signature.read(*group.rows, *(each.reduction for each in reductions))
    stores: list[Elementwise | tuple[Encoding, Expr]] = []
    # What is updated in place is stored last, since the others compute its new value from the old.
    for each in sorted(group.inlined, key=lambda each: each.tensor.name in updated):
        signature.read(each.value)
        if each.axes == group.rows:
            stores.append(each)
        else:
            encoding = encoding_of(each, target)
            signature.read(*stored_parts(encoding))
            value = read_in_vectors(each.value, each.last_axis, encoding.width, tensors, encoding.copied_types)
            stores.append((encoding, value))
    for each in group.inlined:
        signature.write(each.tensor)

    encodings = [each[0] for each in stores if isinstance(each, tuple)]
    lengths = [(each.reduction.variable.size, each.width) for each in reductions]
    lengths += [(each.elementwise.last_axis.extent, each.width) for each in encodings]
    chunks = max(1, *(interval(op("cdiv", length, width))[1] for length, width in lengths))
    threads = min(MOST_THREADS_PER_RUN, target.threads)
    team = min(1 << (chunks - 1).bit_length(), threads)
    threads = team if team > WARP else threads  # a barrier then joins one team
    rows_per_cta = threads // team if threads > 1 else max(LONE_THREAD_ELEMENTS // (chunks * CHUNK), 1)
    count = simplify(product(*(axis.extent for axis in group.rows)))
    if not isinstance(count, Int):
        signature.derive({_ROWS: count})
    rows = count if isinstance(count, Int) else _ROWS
    stage = RowStage(group.rows, reductions, tuple(stores), rows, rows_per_cta, team, threads)
    launch = signature.launch(name, stage, simplify(op("cdiv", count, rows_per_cta)), exact=True)
    return launch, {each.elementwise.tensor.name for each in encodings if each.needs_zeroes}


def _for_a_team(statement: Elementwise) -> list[Aggregate]:
    """The statement's reductions that are worth a team of threads for each element."""

    def is_strided(reduction: Aggregate) -> bool:
        """Whether neighbouring elements read neighbours, and neighbouring steps do not."""
        lasts = (each.subscripts[-1].indices for each in walk(reduction) if isinstance(each, Slot) and each.subscripts)
        return any(statement.last_axis.name in each and reduction.variable.name not in each for each in lasts)

    found = outermost(statement.value, lambda each: isinstance(each, Aggregate | Guarded))
    long = (each for each in found if isinstance(each, Aggregate) and not each.integer and is_long(each))
    worth = (each for each in long if interval(each.variable.size)[1] > _LONGEST_STRIDED_LOOP or not is_strided(each))
    return [] if needs_encoding(statement.tensor) else list(worth)


def _why_not_stored(statement: Elementwise, is_number: bool, target: Target) -> str | None:
    """Why a team cannot store this, as one number for each row or as a whole row."""
    name, length = statement.tensor.name, statement.last_axis.extent
    if is_number:
        return f"the rows of '{name}' share bytes or scales" if needs_encoding(statement.tensor) else None
    if any(isinstance(each, Aggregate) and is_long(each) for each in walk(statement.value)):
        return f"each element of '{name}' takes a long reduction of its own"
    if not isinstance(length, Int) or not 0 < length.value <= _LONGEST_ROW:
        return f"the rows of '{name}' do not have a fixed length from 1 to {_LONGEST_ROW}"
    if statement.transposes:
        return f"'{name}' is a transpose"
    if has_search(statement.tensor.format):
        return f"the encode of '{name}' searches"
    encoding = encoding_of(statement, target)
    return f"a scale of '{name}' needs more than one row, or a mean" if encoding.wide or encoding.height > 1 else None


def _team_reduction(
    reduction: Aggregate, result: Register, target: Target, tensors: Mapping[str, Tensor]
) -> TeamReduction:
    variable = reduction.variable
    in_vectors = target.backend == "cuda" and simplify(variable.size % VECTOR_CHUNK) == Int(0)
    width = VECTOR_CHUNK if in_vectors else CHUNK
    body = read_in_vectors(term_of(reduction), variable, width, tensors)
    return TeamReduction(result, replace(reduction, body=body), width)


def _slots_of(name: str, *exprs: Expr) -> list[Slot]:
    return [each for each in walk(*exprs) if isinstance(each, Slot) and each.tensor == name]
