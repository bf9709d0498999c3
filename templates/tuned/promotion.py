"""Adding a run's partial sums to the float32 totals, times the scales that hold for that run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from garrison_dsl.ir.expr import Expr, Int, op, product
from garrison_dsl.ir.lowered import Register, real
from garrison_dsl.plan.packing import K_TILE
from garrison_dsl.plan.results import Packed, TensorCores
from garrison_dsl.plan.tiling import Tiling
from garrison_dsl.templates.tuned.context import Context
from garrison_dsl.templates.tuned.decode import Decoder
from garrison_dsl.templates.tuned.work import Piece


@dataclass(frozen=True)
class Part:
    """Some of a thread's partial sums. They lie tile after tile, from `first` on."""

    tiles: range
    rows: range
    first: int = 0

    @property
    def size(self) -> int:
        return len(self.tiles) * len(self.rows) // 2


@dataclass(frozen=True)
class Parts:
    """Where wgmma promotes, it multiplies one tile by some of the rows at a time. Tall tiles then fit the registers."""

    rows: int
    sets: int  # of partial sums
    rows_ahead: int  # whose scales wait in registers while their part is multiplied
    looks_ahead: bool  # the next step's first weights are decoded while the last part is multiplied

    @property
    def sums(self) -> int:
        return self.sets * self.rows // 2

    @property
    def registers(self) -> int:
        """Half of a part's scales take about as many as reading them late would."""
        return self.sums + (self.rows_ahead == self.rows) * self.sums // 2


def parts_of(plan: Packed, tuned: TensorCores, tiling: Tiling) -> Parts | None:
    if not tuned.promotion or tiling.family != "wgmma":
        return None
    rows, tiles = min(tiling.block_m, 128), len(plan.gemms) * tiling.mma_tiles
    several_runs = tuned.promotion < K_TILE
    sets = 2 if rows <= 64 and (tiles > 1 or several_runs) else 1
    has_room = tiles * tiling.block_m <= (64 if several_runs else 128)
    if tuned.source.scale is None:
        return Parts(rows, sets, 0, tiles <= sets)
    is_lean = tiles == 1 and not several_runs and (not plan.recipes[0].scales or plan.recipes[0].shares_scales)
    return Parts(rows, sets, rows if has_room else rows // 2 * is_lean, False)


class Promoter:
    def __init__(self, context: Context, decoder: Decoder, sums: str, totals: str) -> None:
        self.context, self.body, self.decoder = context, context.body, decoder
        self.sums, self.totals = sums, totals
        self._of_columns: list[list[Expr]] = []

    def promote_all(self, piece: Piece, stage: Expr, run: int) -> None:
        self.prepare(piece, stage, run, Part(range(self.decoder.tiles), range(self.context.tiling.block_m)))()

    def prepare(self, piece: Piece, stage: Expr, run: int, part: Part, rows_ahead: int = 0) -> Callable[[], None]:
        """Reads scales now. Call the result once the part's sums are ready. A tile's parts must come in order."""
        body, bands, ahead = self.body, len(part.rows) // 8, rows_ahead // 8
        if part.rows.start == 0:
            self._of_columns = [self._column_scales(piece, stage, run, tile) for tile in part.tiles]
        column_scales = self._of_columns
        row_scales = (
            "" if self.context.tensor_cores.source.scale is None else body.array("row_scales", 2 * bands, "uint32")
        )
        if ahead:
            with body.loop("band", ahead, "unroll") as band:
                self._read_row_scales(row_scales, stage, run, part, band)

        def promote() -> None:
            with body.loop("band", bands, "unroll") as band:
                if row_scales and ahead < bands:
                    with body.when(op("<", band + ahead, bands)):
                        self._read_row_scales(row_scales, stage, run, part, band + ahead)
                for row in range(2):
                    stored = [Register(body.at(row_scales, band * 2 + row), "uint32")] if row_scales else []
                    for tile, scales in zip(part.tiles, column_scales):
                        self._add(part, tile, band * 4 + row, scales, [real("as_float", each) for each in stored])

        return promote

    def _add(self, part: Part, tile: int, index: Expr, column_scales: list[Expr], factors: list[Expr]) -> None:
        """One row of a thread's two columns."""
        body = self.body
        if len(column_scales) == 1:
            both: Expr = Register(body.variable("scale", product(*column_scales, *factors), "float32"))
            column_scales, factors = [], [both]
        for which in range(2):
            partial = self._as_real(index + which * 2 + part.first + (tile - part.tiles.start) * len(part.rows) // 2)
            total = body.at(
                self.totals, index + which * 2 + (tile * self.context.tiling.block_m + part.rows.start) // 2
            )
            body.line(f"{total} += {body.text(product(partial, *column_scales[which : which + 1], *factors))}")

    def _column_scales(self, piece: Piece, stage: Expr, run: int, tile: int) -> list[Expr]:
        """Of a thread's two columns. There is only one if they share it, and none if there is nothing to apply."""
        gemm, rep = divmod(tile, self.context.tiling.mma_tiles)
        recipe = self.context.plan.recipes[gemm]
        scales = recipe.scales[run][: 1 if recipe.shares_scales else 2] if recipe.scales else ()
        values = self.decoder.read(scales, piece, stage, gemm, Int(rep))
        return [Register(self.body.variable("scale", value, "float32")) for value in values]

    def _read_row_scales(self, array: str, stage: Expr, run: int, part: Part, band: Expr) -> None:
        context, tuned = self.context, self.context.tensor_cores
        line = run * (tuned.promotion or K_TILE) // tuned.source.scale_group_size
        row = line * context.tiling.block_m + part.rows.start + band * 8 + context.lane % 4 * 2
        self.body.do("read_shared", self.body.address(array, band * 2, "w"), context.scales_at(stage) + row * 4, 8)

    def _as_real(self, index: Expr) -> Expr:
        if self.context.instruction.sums_integers:
            return real("small_integer_to_float", Register(self.body.at(self.sums, index), "int32"))
        return Register(self.body.at(self.sums, index))
