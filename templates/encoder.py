"""Encodes one run of a row on a few threads. The map template and the GEMM's epilogue both use it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from garrison_dsl.ir.expr import Expr, Reduce, op, substitute, walk
from garrison_dsl.ir.lowered import word
from garrison_dsl.ir.ranges import interval
from garrison_dsl.ir.simplify import simplify
from garrison_dsl.plan.encoding import CHUNK, Encoding, WideReduction, maximized
from garrison_dsl.plan.tiling import WARP
from garrison_dsl.templates import intrinsics as ops
from garrison_dsl.templates.compat import PrimExpr, T
from garrison_dsl.templates.declarations import Index, let
from garrison_dsl.templates.scope import Scope

_ELEMENTS = tuple(range(CHUNK))


class Encoder:
    """`source` gives the value at a position of the row. A thread that has nothing left repeats the last chunk."""

    def __init__(
        self,
        scope: Scope,
        encoding: Encoding,
        places: dict[Expr, Expr],
        run: Expr,
        lane: Index,
        threads: int,
        source: Callable[[Expr], Expr],
    ) -> None:
        self.scope, self.encoding, self.run, self.source = scope, encoding, run, source
        self.lane, self.threads = let("run_lane", lane), threads
        self._known = dict(places)
        self._chunks = simplify(op("cdiv", encoding.run, CHUNK))

    @T.inline
    def encode(self, wanted: Any) -> None:
        for reduction in self.encoding.local:
            self._reduce(reduction)
        if wanted:
            for trip in self._trips():
                known = self._in_chunk(self._chunk(trip))
                self.scope.store([self._store_at(store, known) for store in self.encoding.stores])

    @T.inline
    def contribute(self, wide: WideReduction, is_new: Any) -> None:
        """Add this run's elements to a wide reduction's table. A mean must not count a repeated element."""
        for reduction in [each for each in self.encoding.local if each in walk(wide.reduction.body, wide.slot)]:
            self._reduce(reduction)
        for trip in self._trips():
            chunk = self._chunk(trip)
            entries = self._entries(wide, chunk)
            if wide.reduction.kind == "mean":
                for element in _ELEMENTS:
                    if self.scope.holds(self._is_first_visit(trip, chunk, element)) and is_new:
                        ops.tally(self.scope.tensor(wide.table), *self.scope.evaluate_all(entries[element]))
            else:
                for entry in _largest_of_each_slot(entries):
                    ops.red_max_u32(self.scope.tensor(wide.table), *self.scope.evaluate_all(entry))

    @T.inline
    def _reduce(self, reduction: Reduce) -> None:
        best = T.alloc_var("float32", init=self.scope.evaluate(op("neg", float("inf"))))
        for trip in self._trips():
            best = self._largest(best, maximized(reduction), self._chunk(trip))
        if self.threads > 1:
            best = ops.subwarp_max(best, min(self.threads, WARP))
        if self.threads > WARP:
            warp_best = self.scope.shared("warp_best", (self.threads // WARP,), "float32")
            if self.lane % WARP == 0:
                warp_best[self.lane // WARP] = best
            ops.sync_block()
            best = ops.subwarp_max(warp_best[self.lane % (self.threads // WARP)], self.threads // WARP)
        maximum = best
        self._known.update({self.encoding.maximum(reduction): self.scope.symbol(maximum)})

    def _trips(self) -> Any:
        trips = simplify(op("cdiv", self._chunks, self.threads))
        few = self.threads > 1 and interval(trips)[1] <= 4 and not trips.children
        return (T.unroll if few else T.serial)(self.scope.count(trips))

    def _wanted(self, trip: Index) -> Expr:
        trips = simplify(op("cdiv", self._chunks, self.threads))
        return self.scope.below(trip, trips) * self.threads + self.scope.below(self.lane, self.threads)

    def _chunk(self, trip: Index) -> Expr:
        """The number of this thread's next chunk within the run."""
        in_row = op("cdiv", self.encoding.elementwise.last_axis.extent, CHUNK)
        chunk = op("min", op("min", self._wanted(trip), self._chunks - 1), in_row - 1 - self.run * self._chunks)
        return self.scope.below(let("chunk", self.scope.count(chunk)), self._chunks)

    def _in_chunk(self, chunk: Expr) -> dict[Expr, Expr]:
        """What the leaves that `Encoding.in_chunk` leaves open stand for."""
        encoding, is_plain = self.encoding, self.encoding.elementwise.tensor.format.element is not None
        known = {**self._known, encoding.chunk: self.run * self._chunks + chunk}
        for element in _ELEMENTS:
            value = self.source(simplify(substitute(encoding.position(element), known)))
            known[encoding.element(element)] = value if is_plain or not value.integer else op("*", value, 1.0)
        return known

    def _store_at(self, store: Any, known: dict[Expr, Expr]) -> Any:
        return replace(store, index=substitute(store.index, known), word=substitute(store.word, known))

    def _largest(self, best: PrimExpr, value: Expr, chunk: Expr) -> PrimExpr:
        largest, known = self.scope.symbol(best), self._in_chunk(chunk)
        for element in _ELEMENTS:
            largest = op("max", largest, substitute(self.encoding.in_chunk(value, element), known))
        return self.scope.evaluate(largest, "float32")

    def _entries(self, wide: WideReduction, chunk: Expr) -> list[list[Expr]]:
        """Each element's slot in the table, and its value."""
        known, parts = self._in_chunk(chunk), (wide.slot, maximized(wide.reduction))
        return [[simplify(substitute(self.encoding.in_chunk(each, i), known)) for each in parts] for i in _ELEMENTS]

    def _is_first_visit(self, trip: Index, chunk: Expr, element: int) -> Expr:
        position = (self.run * self._chunks + chunk) * CHUNK + element
        return op("==", chunk, self._wanted(trip)) * op("<", position, self.encoding.elementwise.last_axis.extent)


def _largest_of_each_slot(entries: list[list[Expr]]) -> list[tuple[Expr, Expr]]:
    """Elements that share a slot need only one atomic. Its operand is a rank, which orders as the floats do."""
    largest: dict[Expr, Expr] = {}
    for slot, value in entries:
        largest[slot] = op("max", largest[slot], value) if slot in largest else value
    return [(slot, word("rank", value)) for slot, value in largest.items()]
