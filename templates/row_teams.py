"""Runs several statements row by row. A team of threads first shares out a row's reductions, and then its stores."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from garrison_dsl.ir.addresses import split_index
from garrison_dsl.ir.arrays import has_loose_index
from garrison_dsl.ir.expr import Expr, Int, Real, chain, op, substitute, walk
from garrison_dsl.ir.lowered import Call, Register
from garrison_dsl.ir.simplify import simplify
from garrison_dsl.plan.encoding import MOST_HELD_CHUNKS, VECTOR_CHUNK, Elementwise, Encoding
from garrison_dsl.plan.stages import RowStage, TeamReduction
from garrison_dsl.plan.stores import stores_of
from garrison_dsl.plan.tiling import WARP
from garrison_dsl.templates import intrinsics as ops
from garrison_dsl.templates.compat import Buffer, PrimExpr, T, build
from garrison_dsl.templates.declarations import Index, let, local
from garrison_dsl.templates.encoder import Encoder
from garrison_dsl.templates.scope import Scope


@T.macro
def kernel(scope: Scope, stage: RowStage, block: Index, tid: Index) -> None:
    first, rows = block * stage.rows_per_cta, scope.count(stage.row_count)
    for trip in T.serial(T.min(rows - first, stage.rows_per_cta) if stage.threads == 1 else 1):
        wanted = first + trip + tid // stage.team
        # Teams past the end repeat the last row, so that all threads come to the shuffles and barriers.
        Team(scope, stage, let("row", T.min(wanted, rows - 1)), tid, wanted < rows).run()


class Team:
    """Thread `lane` takes chunks `lane`, `lane + team`, ... in every pass over the row.

    If those are few, it loads all of their vectors first and keeps them, so that the launch waits for memory once.
    """

    def __init__(self, scope: Scope, stage: RowStage, row: Index, tid: Index, stores: Any) -> None:
        self.scope, self.stage, self.tid, self.stores = scope, stage, tid, stores
        self.lane = let("lane", tid % stage.team)
        places = split_index(scope.below(row, stage.row_count), [axis.extent for axis in stage.rows])
        self._known: dict[Expr, Expr] = dict(zip(stage.rows, places))
        self._held_chunks: dict[Expr, list[Expr]] = {}  # by a row's length
        self._words: dict[Expr, Expr] = {}  # what stands for each load that has been made

    def run(self) -> None:
        for each in self.stage.reductions:
            self._load(each.reduction.body, each.reduction.variable, each.reduction.variable.size, each.width)
        for each in self.stage.stores:
            if isinstance(each, tuple) and self._can_hold(each[0]):
                last = each[0].elementwise.last_axis
                self._load(each[1], last, last.extent, each[0].width)
        for each in self.stage.reductions:
            self._known[each.result] = self._result(each)
        for each in self.stage.stores:
            elementwise = each[0].elementwise if isinstance(each, tuple) else each
            if elementwise.updates and self.stage.team > 1:
                self.scope.sync()  # the others must have read the old values
            if not isinstance(each, tuple):
                self._store_number(each)
            elif self._can_hold(each[0]) and elementwise.last_axis.extent in self._held_chunks:
                self._store_held_row(*each)
            else:
                self._store_row(*each)

    def _load(self, value: Expr, index: Expr, length: Expr, width: int) -> None:
        trips = self._trip_count(length, width)
        if width != VECTOR_CHUNK or not isinstance(trips, Int) or not 0 < trips.value <= MOST_HELD_CHUNKS:
            return
        if length not in self._held_chunks:
            self._held_chunks[length] = [self._chunk(Int(trip), length, width) for trip in range(trips.value)]
        elements = (each for chunk in self._held_chunks[length] for each in self._elements(value, index, chunk))
        loads = [each for each in walk(*elements) if _is_vector_load(each)]
        for load, word in zip(loads, self.scope.evaluate_all(loads)):
            self._words[load] = self.scope.symbol(word)

    def _elements(self, value: Expr, index: Expr, chunk: Expr) -> list[Expr]:
        """The value at each position of a held chunk."""
        places = ({**self._known, index: chunk * VECTOR_CHUNK + step} for step in range(VECTOR_CHUNK))
        return [substitute(simplify(substitute(value, place)), self._words) for place in places]

    def _trip_count(self, length: Expr, width: int) -> Expr:
        return simplify(op("cdiv", length, width * self.stage.team))

    def _wanted(self, trip: Expr) -> Expr:
        return trip * self.stage.team + self.scope.below(self.lane, self.stage.team)

    def _chunk(self, trip: Expr, length: Expr, width: int) -> Expr:
        """Past the end of the row, a thread takes the last chunk again."""
        chunks = simplify(op("cdiv", length, width))
        return self.scope.below(let("chunk", self.scope.count(op("min", self._wanted(trip), chunks - 1))), chunks)

    def _result(self, shared: TeamReduction) -> Expr:
        """A minimum is the negated maximum of the negated values."""
        kind, total = shared.reduction.kind, self.scope.symbol(self._total(shared))
        if kind == "mean":
            return op("/", total, shared.reduction.variable.size)
        return op("neg", total) if kind == "min" else total

    @T.inline
    def _total(self, shared: TeamReduction) -> PrimExpr:
        team, size = self.stage.team, shared.reduction.variable.size
        across = ops.subwarp_sum if _adds(shared) else ops.subwarp_max
        total = T.alloc_var("float32", init=self.scope.evaluate(_neutral(shared)))
        if shared.width == VECTOR_CHUNK and size in self._held_chunks:
            total = self._of_held_chunks(shared)
        else:
            for trip in T.serial(self.scope.count(self._trip_count(size, shared.width))):
                total = self._with_chunk(total, shared, self.scope.below(trip, self._trip_count(size, shared.width)))
        if team > 1:
            total = across(total, min(team, WARP))
        if team > WARP:
            warp_totals = self.scope.shared("warp_totals", (team // WARP,), "float32")
            if self.tid % WARP == 0:
                warp_totals[self.tid // WARP] = total
            self.scope.sync()
            total = across(warp_totals[self.tid % (team // WARP)], team // WARP)
        return let("total", total)

    def _of_held_chunks(self, shared: TeamReduction) -> PrimExpr:
        variable, chunks = shared.reduction.variable, self._held_chunks[shared.reduction.variable.size]
        terms = (self._elements(shared.reduction.body, variable, chunk) for chunk in chunks)
        parts = [self._of_chunk(shared, Int(trip), own) for trip, own in enumerate(terms)]
        return self.scope.evaluate(_combined(shared, parts), "float32")

    def _with_chunk(self, total: PrimExpr, shared: TeamReduction, trip: Expr) -> PrimExpr:
        variable, width, terms = shared.reduction.variable, shared.width, []
        first, is_whole = self._chunk(trip, variable.size, width) * width, simplify(variable.size % width) == Int(0)
        for position in (first + step for step in range(width)):
            place = position if is_whole else op("min", position, variable.size - 1)
            term = substitute(shared.reduction.body, {**self._known, variable: place})
            # A repeated element changes no maximum.
            counts = Int(1) if is_whole or not _adds(shared) else op("<", position, variable.size)
            terms.append(op("where", counts, term, 0.0))
        return self.scope.evaluate(_combined(shared, [self.scope.symbol(total), self._of_chunk(shared, trip, terms)]))

    def _of_chunk(self, shared: TeamReduction, trip: Expr, terms: list[Expr]) -> Expr:
        terms = [op("neg", term) for term in terms] if shared.reduction.kind == "min" else terms
        is_new = op("<", self._wanted(trip), op("cdiv", shared.reduction.variable.size, shared.width))
        return op("where", is_new, _combined(shared, terms), _neutral(shared))

    @T.inline
    def _store_number(self, statement: Elementwise) -> None:
        if self.stores and self.lane == 0:
            value = simplify(substitute(statement.value, self._known))
            self.scope.store(stores_of(statement.tensor, [(statement.slot(self._known), value)], statement.overflows))

    def _threads_of_a_run(self, encoding: Encoding) -> int:
        """At most a warp if a row has several runs, so that no barrier stands in the loop over them."""
        team = self.stage.team
        return team if _runs(encoding) == Int(1) and encoding.local else min(encoding.threads_per_run, team, WARP)

    def _can_hold(self, encoding: Encoding) -> bool:
        """Whether the encoder gives each thread the chunks that the team does. A float32 holds no wide integer."""
        threads, length = self._threads_of_a_run(encoding), encoding.elementwise.last_axis.extent
        is_whole_row = threads == self.stage.team and encoding.run == length
        is_alike = is_whole_row or encoding.run == Int(threads * encoding.width)
        return is_alike and encoding.width == VECTOR_CHUNK and not encoding.elementwise.value.integer

    def _store_held_row(self, encoding: Encoding, value: Expr) -> None:
        last = encoding.elementwise.last_axis
        chunks = self._held_chunks[last.extent]
        for trip, own in enumerate([chunks] if _runs(encoding) == Int(1) else [[chunk] for chunk in chunks]):
            held = local("held", (len(own), VECTOR_CHUNK), "float32")
            elements = (each for chunk in own for each in self._elements(value, last, chunk))
            for place, element in enumerate(self.scope.evaluate_all(elements, "float32")):
                build.buffer_store(held, element, list(divmod(place, VECTOR_CHUNK)))
            self._store_run(encoding, value, trip, held)

    @T.inline
    def _store_row(self, encoding: Encoding, value: Expr) -> None:
        at_once = self.stage.team // self._threads_of_a_run(encoding)
        for trip in T.serial(self.scope.count(op("cdiv", _runs(encoding), at_once))):
            self._store_run(encoding, value, trip, None)

    @T.inline
    def _store_run(self, encoding: Encoding, value: Expr, trip: Index, held: Buffer | None) -> None:
        scope, threads, runs = self.scope, self._threads_of_a_run(encoding), self.scope.count(_runs(encoding))
        wanted = trip * (self.stage.team // threads) + self.lane // threads
        run = scope.below(let("run", T.min(wanted, runs - 1)), _runs(encoding))
        source = partial(self._at, value, encoding.elementwise.last_axis)
        Encoder(scope, encoding, self._known, run, self.tid, threads, source, held).encode(
            self.stores and wanted < runs
        )

    def _at(self, value: Expr, index: Expr, position: Expr) -> Expr:
        return substitute(value, {**self._known, index: position})


def _runs(encoding: Encoding) -> Expr:
    return simplify(op("cdiv", encoding.elementwise.last_axis.extent, encoding.run))


def _is_vector_load(expr: Expr) -> bool:
    """One that needs neither a reduction's index nor its result."""
    is_load = isinstance(expr, Call) and expr.name == "ld_global_word"
    return is_load and not has_loose_index(expr) and Register not in expr.kinds


def _adds(shared: TeamReduction) -> bool:
    return shared.reduction.kind in ("sum", "mean")


def _combined(shared: TeamReduction, terms: list[Expr]) -> Expr:
    return chain("+" if _adds(shared) else "max", terms)


def _neutral(shared: TeamReduction) -> Expr:
    return Real(0.0 if _adds(shared) else -math.inf)
