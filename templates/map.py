"""Computes a tensor element by element and encodes it. Neighbouring threads share each run of a row."""

from __future__ import annotations

from garrison_dsl.ir.addresses import split_index
from garrison_dsl.ir.expr import Expr, op, product, substitute
from garrison_dsl.plan.stages import MapStage
from garrison_dsl.templates.compat import T
from garrison_dsl.templates.declarations import Index, let
from garrison_dsl.templates.encoder import Encoder
from garrison_dsl.templates.scope import Scope


@T.macro
def kernel(scope: Scope, stage: MapStage, block: Index, tid: Index) -> None:
    runs_at_once, runs = stage.threads // stage.threads_per_run, scope.count(stage.runs)
    first = block * stage.runs_per_cta
    for trip in T.serial(T.min(runs - first, stage.runs_per_cta) if stage.runs_per_cta > runs_at_once else 1):
        wanted = first + trip + tid // stage.threads_per_run
        # Threads past the end repeat the last run, so that they all come to the shuffles and barriers.
        encoder = _encoder(scope, stage, T.min(wanted, runs - 1), tid % stage.threads_per_run)
        if stage.reduces is None:
            encoder.encode(True)
        else:
            encoder.contribute(stage.reduces, wanted < runs)


def _encoder(scope: Scope, stage: MapStage, item: Index, lane: Index) -> Encoder:
    elementwise = stage.encoding.elementwise
    extents, item = [axis.extent for axis in elementwise.axes[:-1]], scope.below(let("item", item), stage.runs)
    row = scope.below(let("row", scope.count(item // op("max", stage.runs_per_row, 1))), product(*extents))
    run = scope.below(let("run", scope.count(item % op("max", stage.runs_per_row, 1))), stage.runs_per_row)
    places: dict[Expr, Expr] = dict(zip(elementwise.axes, split_index(row, extents)))

    def source(position: Expr) -> Expr:
        return substitute(elementwise.value, {**places, elementwise.last_axis: position})

    return Encoder(scope, stage.encoding, places, run, lane, stage.threads_per_run, source)
