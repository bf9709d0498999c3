"""Decoding an operand a run at a time, so that what the elements of a run share is read and computed once."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from garrison_dsl.ir.expr import Expr, Int, op, product, substitute
from garrison_dsl.ir.lowered import Guarded, Var
from garrison_dsl.ir.ranges import interval
from garrison_dsl.ir.simplify import simplify
from garrison_dsl.plan.stages import Product
from garrison_dsl.templates.compat import Buffer, T
from garrison_dsl.templates.declarations import Index, let
from garrison_dsl.templates.tiles import Tile

RUN = 8  # whole bytes of codes at any width


class Runs:
    """Each method writes a run's values to `to`, from element `first` on, `stride` apart."""

    def __init__(self, tile: Tile, product: Product) -> None:
        """Searches the segments and reads the ids now, and not for each run."""
        self.tile, self.scope, self.product = tile, tile.scope, product
        column, k = _anywhere("$column", tile.stage.column.extent), _anywhere("$k", product.k.extent)
        conditions = [guard.condition for guard in _outermost_guards(tile.b(product, column, k))]
        tile.prefetched.update(self.scope.prefetch(conditions, {column.text, k.text}))

    def along_row(self, row: Index, run: Index, length: int, to: Buffer, first: Index) -> None:
        value = partial(self.tile.a, self.product, self.tile.row(row))
        self._decode(value, self.product.k.extent, run, length, to, first, 1)

    def along_column(self, offset: Index, run: Index, length: int, to: Buffer, first: Index) -> None:
        value = partial(self.tile.b, self.product, self.tile.column(offset))
        self._decode(value, self.product.k.extent, run, length, to, first, 1)

    def across_columns(self, run: Index, k: Index, to: Buffer, first: Index, stride: int) -> None:
        """One position along K, for the tile's columns from `run * RUN` on."""
        extent, position = self.tile.stage.column.extent, self.scope.symbol(let("position", k))

        def value(column: Expr) -> Expr:
            return self.tile.b(self.product, op("min", column, extent - 1), position)

        self._decode(value, extent, self.scope.count(self.tile.first_column // RUN) + run, RUN, to, first, stride)

    @T.inline
    def _decode(
        self,
        value: Callable[[Expr], Expr],
        extent: Expr,
        run: Index,
        length: int,
        to: Buffer,
        first: Index,
        stride: int,
    ) -> None:
        """Values inside separate guards share nothing, so a run that passes all its guards is decoded without them."""
        scope, whole_runs = self.scope, simplify(extent // length)
        position = _anywhere("$position", whole_runs * length)
        passes, bare = _without_guards(value(position), position)
        if scope.holds(op("<", scope.symbol(run), whole_runs) * passes):
            start = scope.below(run, whole_runs) * length
            values = scope.evaluate_all(
                [substitute(bare, {position: start + i}) for i in tuple(range(length))], "float32"
            )
            for i in tuple(range(length)):
                to[first + i * stride] = values[i]
        else:
            for j in T.unroll(length):
                to[first + j * stride] = scope.evaluate(value(scope.symbol(run * length + j)), "float32")


def _anywhere(name: str, extent: Expr) -> Var:
    """Stands for any index below `extent` while an expression is taken apart."""
    return Var(name, max(interval(extent)[1] - 1, 1))


def _without_guards(expr: Expr, varying: Var) -> tuple[Expr, Expr]:
    """A condition that does not vary, and what the expression comes to where that holds."""
    guards = [each for each in _outermost_guards(expr) if varying.text not in each.condition.indices]
    if not guards:
        return Int(1), expr
    outer = product(*dict.fromkeys(guard.condition for guard in guards))
    inner, bare = _without_guards(substitute(expr, {guard: guard.value for guard in guards}), varying)
    return outer if inner == Int(1) else Guarded(outer, inner), bare


def _outermost_guards(root: Expr) -> Iterator[Guarded]:
    seen, waiting = {root}, [root]
    while waiting:
        expr = waiting.pop()
        if isinstance(expr, Guarded):
            yield expr
        else:
            waiting += [child for child in dict.fromkeys(expr.children) if child not in seen]
            seen.update(expr.children)
