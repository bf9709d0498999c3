"""Programs that compute a tensor element by element and encode it. A team of threads takes one run of a row."""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from garrison_dsl.hardware.targets import Target
from garrison_dsl.ir.addresses import split_index
from garrison_dsl.ir.expr import Encoded, Expr, Int, Reduce, Round, op, product, substitute, walk
from garrison_dsl.ir.kernels import Tensor
from garrison_dsl.ir.lowered import Axis, Pointer, Register, Slot, Var, field_key, real, word
from garrison_dsl.ir.program import Program, Scratch
from garrison_dsl.ir.ranges import interval
from garrison_dsl.ir.simplify import simplify
from garrison_dsl.ir.storage import Storage
from garrison_dsl.ir.types import INT64
from garrison_dsl.plan.results import Elementwise
from garrison_dsl.templates.body import Body
from garrison_dsl.templates.conversions import load
from garrison_dsl.templates.encoding import CHUNK, Encoding
from garrison_dsl.templates.store import store_values

THREADS = 256
_TALLY_BYTES = {"cpu": 16, "cuda": 16, "metal": 88}  # of one mean: two doubles, or the words of metal_mean.h
Source = Callable[[Expr], Expr]  # from a position along the last axis to the value there


@dataclass(frozen=True)
class Steps:
    programs: tuple[Program, ...]
    scratch: tuple[Scratch, ...]
    needs_zeroes: bool


def elementwise_steps(name: str, step: Elementwise, target: Target, tensors: Mapping[str, Tensor]) -> Steps:
    encoding = Encoding.of(step)
    programs, scratch = [], []
    for number, reduction in enumerate(encoding.wide):
        slot_bytes = _TALLY_BYTES[target.backend] if reduction.kind == "mean" else 4
        scratch.append(
            Scratch(_table(encoding, reduction), encoding.slot_number(reduction.field)[1] * slot_bytes, True)
        )
        programs.append(_program(Body(f"{name}_reduce{number}", target, tensors), encoding, reduction))
    body = Body(name, target, tensors)
    programs.append(_program(body, encoding, None))
    return Steps(tuple(programs), tuple(scratch), needs_zeroes(body, encoding))


def needs_zeroes(body: Body, encoding: Encoding) -> bool:
    return "or8" in body.functions or encoding.has_padding


def scratch_for(tensor: Tensor, zeroed: bool) -> list[Scratch]:
    stored = Storage(tensor.format, tensor.shape).tensors.items()
    return [Scratch(field_key(tensor.name, n), product(*t.shape) * (t.word.bits // 8), zeroed) for n, t in stored]


@contextmanager
def each_item(body: Body, count: Expr, per_block: int) -> Generator[Expr]:
    """The items of this block: one a thread on a GPU, where the last is repeated to fill the block."""
    block = Var("block", interval(op("cdiv", count, per_block))[1] - 1 if isinstance(count, Int) else 2**31 - 2)
    if body.target.backend == "cpu":
        with body.loop("item", op("min", count - block * per_block, per_block)) as item:
            yield block * per_block + item
    else:
        body.line("thread = T.get_thread_binding()")
        yield op(
            "min", block * per_block + Var("thread", THREADS - 1) // (THREADS // per_block), op("max", count - 1, 0)
        )


def team_size(run: Expr) -> int:
    chunks = interval(op("cdiv", run, CHUNK))[1]
    return THREADS if chunks > 128 else min(1 << (chunks - 1).bit_length(), 32)


def _program(body: Body, encoding: Encoding, reduction: Reduce | None) -> Program:
    step, on_cpu = encoding.step, body.target.backend == "cpu"
    *rows, last = step.axes or (Axis("$only", Int(1)),)
    runs = Int(1) if encoding.run == last.extent else simplify(op("cdiv", last.extent, encoding.run))
    count = simplify(product(*(axis.extent for axis in rows), runs, op("min", last.extent, 1)))
    lanes = 1 if on_cpu else team_size(encoding.run)
    per_block = max(1, 8192 // max(interval(encoding.run)[1], 1)) if on_cpu else THREADS // lanes
    count = count if isinstance(count, Int) else body.on_host("$runs", count)
    with each_item(body, count, per_block) as item:
        number = body.let("run", item % runs)
        row = body.let("row", item // runs, interval(product(*(axis.extent for axis in rows)))[1] - 1)
        subscripts = split_index(row, [axis.extent for axis in rows])
        places: dict[Expr, Expr] = dict(zip(rows, subscripts))
        lane = Int(0) if on_cpu else Var("thread", THREADS - 1) % lanes
        team = Team(
            body, encoding, places, number, lane, lanes, lambda at: substitute(step.value, {**places, last: at})
        )
        if reduction is None:
            team.encode()
        else:
            unrepeated = (
                Int(1) if on_cpu else op("<", Var("block") * per_block + Var("thread", THREADS - 1) // lanes, count)
            )
            team.contribute(reduction, unrepeated)
    return body.finish(
        simplify(op("cdiv", body.derived.get("$runs", count), per_block)), THREADS, fuses_multiply_add=False
    )


def _table(encoding: Encoding, reduction: Reduce) -> str:
    return f"${encoding.step.tensor.name.lstrip('$')}_{reduction.kind}{encoding.wide.index(reduction)}"


class Team:
    """`lanes` threads on run `number` of one row. A thread that has nothing left repeats the last chunk."""

    def __init__(
        self,
        body: Body,
        encoding: Encoding,
        places: Mapping[Expr, Expr],
        number: Expr,
        lane: Expr,
        lanes: int,
        source: Source,
    ) -> None:
        self.body, self.encoding, self.places, self.source = body, encoding, places, source
        self.number, self.lane, self.lanes = number, lane, lanes
        self.last = encoding.step.axes[-1] if encoding.step.axes else Axis("$only", Int(1))
        self.reduced: dict[Expr, Expr] = {}

    def encode(self, wanted: Expr = Int(1)) -> None:  # noqa: B008 (expressions are frozen)
        encoding = self.encoding
        self._reduce_locally(*encoding.values.values())
        with self.body.when(wanted), self._chunks() as (positions, _):
            fields = [
                [(self._at(encoding.slots[name], position), self._at(value, position)) for position in positions]
                for name, value in encoding.values.items()
            ]
            self.body.share(*(value for field in fields for _, value in field))
            for field in fields:
                store_values(
                    self.body,
                    [(slot, value) for slot, value in field if isinstance(slot, Slot)],
                    encoding.step.overflows,
                )

    def contribute(self, reduction: Reduce, unrepeated: Expr) -> None:
        """Add this run's elements to a wide reduction's table."""
        body, slot = self.body, self.encoding.slot_number(reduction.field)[0]
        table = body.pointer(_table(self.encoding, reduction), written=True)
        self._reduce_locally(reduction.body, slot)
        with self._chunks() as (positions, fresh):
            by_slot: dict[Expr, Expr] = {}
            for position, is_fresh in zip(positions, fresh):
                number, value = self._at(slot, position), self._at(_maximized(reduction), position)
                if reduction.kind == "mean":
                    with body.when(unrepeated * is_fresh):
                        body.do("tally", table, number, value)
                else:
                    by_slot[number] = op("max", by_slot[number], value) if number in by_slot else value
            for number, value in by_slot.items():
                body.do("raise", table, number, word("rank", value))

    def _reduce_locally(self, *roots: Expr) -> None:
        body = self.body
        for reduction in (each for each in walk(*roots) if isinstance(each, Reduce) and each in self.encoding.local):
            best = body.variable("best", -float("inf"), "float32")
            with self._chunks() as (positions, _):
                value: Expr = Register(best)
                for position in positions:
                    value = op("max", value, self._at(_maximized(reduction), position))
                body.assign(best, value, "float32")
            if self.lanes > 1:
                body.line(f"{best} = {body.call('team_max', best, min(self.lanes, 32), dtype='float32')}")
            if self.lanes > 32:
                self._across_warps(best)
            total = body.fresh(reduction.kind)
            body.line(f"{total} = {best}")
            self.reduced[reduction] = _restored(reduction, Register(total))

    def _across_warps(self, best: str) -> None:
        body, warps = self.body, self.lanes // 32
        shared = body.array("warp_best", warps, "float32", "shared")
        with body.when(op("==", self.lane % 32, 0)):
            body.line(f"{body.at(shared, self.lane // 32)} = {best}")
        body.do("sync_block")
        body.line(f"{best} = {body.call('team_max', body.at(shared, self.lane % warps), warps, dtype='float32')}")

    @contextmanager
    def _chunks(self) -> Generator[tuple[list[Expr], list[Expr]]]:
        """The positions of this thread's next elements, and for each whether it is not a repeat."""
        length, run = self.last.extent, self.encoding.run
        chunks, in_row = simplify(op("cdiv", run, CHUNK)), simplify(op("cdiv", length, CHUNK))
        trips = simplify(op("cdiv", chunks, self.lanes))
        few = self.lanes > 1 and interval(trips)[1] <= 4
        with self.body.loop("trip", trips, "unroll" if few else "serial") as trip:
            wanted = trip * self.lanes + self.lane
            chunk = self.body.let("chunk", op("min", op("min", wanted, chunks - 1), in_row - 1 - self.number * chunks))
            first = (self.number * chunks + chunk) * CHUNK
            whole = simplify(length % CHUNK) == Int(0)
            positions = [first + i if whole else op("min", first + i, length - 1) for i in range(CHUNK)]
            fresh = [op("==", chunk, wanted) * op("<", first + i, length) for i in range(CHUNK)]
            yield positions, fresh

    def _at(self, expr: Expr, position: Expr) -> Expr:
        value = self.source(position)
        plain = self.encoding.step.tensor.format.element is not None
        known = {**self.places, **self.reduced, self.last: position}
        known[Encoded()] = value if plain or not value.integer else op("*", value, 1.0)
        for reduction in self.encoding.wide:
            key, number = (
                _table(self.encoding, reduction),
                substitute(self.encoding.slot_number(reduction.field)[0], known),
            )
            total = (
                real("mean", Pointer(key), number)
                if reduction.kind == "mean"
                else real("unrank", load(key, 32, number))
            )
            known[reduction] = _restored(reduction, total)
        return simplify(substitute(expr, known))


def _maximized(reduction: Reduce) -> Expr:
    """A minimum is the negated maximum of the negated values."""
    value = op("*", reduction.body, 1.0) if reduction.body.integer else reduction.body
    return op("neg", value) if reduction.kind == "min" else value


def _restored(reduction: Reduce, total: Expr) -> Expr:
    total = op("neg", total) if reduction.kind == "min" else total
    return Round(INT64, total) if reduction.integer else total
