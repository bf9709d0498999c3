"""Panels for a core in which one code picks a row of a constant grid for several weights.

An element's code is then put together in registers. It has some bits for each factor of the core, which rank that
factor's values. A grid's ranks are gathered from a table, and those of the other factors are stored for each element.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from functools import lru_cache, reduce

from garrison_dsl.ir.expr import Bitcast, Expr, Int, product
from garrison_dsl.ir.lowered import Axis, Code, word
from garrison_dsl.ir.numbers import evaluate, is_function_of, to_float32
from garrison_dsl.ir.ranges import interval
from garrison_dsl.ir.simplify import group_size
from garrison_dsl.ir.types import TableType
from garrison_dsl.passes.contract import factors_of
from garrison_dsl.passes.factor import code_bits
from garrison_dsl.passes.recode import ranks_of
from garrison_dsl.passes.unpack.panel_fields import PanelFields
from garrison_dsl.passes.unpack.runs import Term, term_of
from garrison_dsl.plan.panels import MOST_TABLE_BITS, QUAD

_MOST_INDEX_BITS = 12  # such a table takes 16 KiB, and stays in L1
_LEAST_SAVING = 0.5  # bits for each element, which make a gather worth its time


@dataclass(frozen=True)
class _Grid:
    term: Term
    ranks: TableType
    rows: tuple[int, ...]  # a word of ranks for each index


@dataclass(frozen=True)
class Grids:
    own: Code | None  # the rank of all the other factors' product, which takes the lowest bits
    grids: tuple[_Grid, ...]

    @staticmethod
    def of(core: Expr, k: Axis) -> Grids | None:
        """For a core that `recode` has given a code for each element, from what that code stands for."""
        match core:
            case Bitcast(_, Code(value)):
                found = {factor: _grid_of(factor, k) for factor in factors_of(value)}
            case _:
                return None
        grids = tuple(filter(None, found.values()))
        if not grids or len(found) < len(factors_of(value)):
            return None
        own = None
        if rest := [factor for factor, grid in found.items() if grid is None]:
            if (ranks := ranks_of(product(*rest))) is None:
                return None
            own = Code(product(*rest), ranks)
        whole = Grids(own, grids)
        return whole if whole.bits + sum(grid.ranks.bits for grid in grids) <= MOST_TABLE_BITS else None

    @property
    def code(self) -> Expr:
        return self.own or Int(0)

    @property
    def bits(self) -> int:
        """That are stored for each element."""
        return self.own.type.bits if self.own else 0

    @property
    def values(self) -> tuple[float, ...]:
        """The core's, for each code."""
        types = [*([self.own.type] if self.own else []), *(grid.ranks for grid in self.grids)]
        levels = [[each.value(code) for code in range(1 << each.bits)] for each in reversed(types)]
        return tuple(reduce(lambda a, b: to_float32(a * b), each) for each in itertools.product(*levels))

    def parts(self, quad: int, fields: PanelFields) -> list[Expr]:
        """Words that hold the grids' bits of a quad's codes."""
        parts, first_bit = list[Expr](), self.bits
        for grid in self.grids:
            length, rows = grid.term.length, tuple(row << first_bit for row in grid.rows)
            for position in range(quad * QUAD, (quad + 1) * QUAD, length):
                row = fields.gather(rows, fields.joined(grid.term.index, position))
                parts.append(word("lane_bits", row, _place(position % length) - _place(position % QUAD), 0x0F0F0F0F))
            first_bit += grid.ranks.bits
        return parts


@lru_cache(maxsize=64)
def _grid_of(factor: Expr, k: Axis) -> _Grid | None:
    term, ranks = term_of(factor, k), ranks_of(factor)
    if not term or not ranks or term.index.bits > _MOST_INDEX_BITS:
        return None
    stored = sum(code_bits(leaf) / (group_size(leaf, k) or math.inf) for leaf in term.index.parts)
    if stored > ranks.bits - _LEAST_SAVING or not is_function_of(factor, (*term.index.parts, k), with_lookups=True):
        return None
    rank_of, rows = {value: rank for rank, value in enumerate(ranks.entries)}, []
    for index in range(1 << term.index.bits):
        # An index that no weight has must not read past the end of the grid.
        numbers = term.index.numbers_of(index).items()
        known = {leaf: min(number, interval(leaf)[1]) if leaf.integer else number for leaf, number in numbers}
        values = [evaluate(factor, {**known, k: position}, in_float32=True) for position in range(term.length)]
        if not rank_of.keys() >= set(values):
            return None
        rows.append(sum(rank_of[value] << _place(position) for position, value in enumerate(values)))
    return _Grid(term, ranks, tuple(rows))


def _place(position: int) -> int:
    """Of a rank in its row's word, which is laid out as a plane of four bits is."""
    return position % QUAD * 8 + position // QUAD * 4
