"""Which steps of which tiles a block computes.

Blocks first take whole tiles in turn. The steps of the tiles that would not fill another round are laid end to end
and cut into equal shares, so split K and stream-K are the same thing here:

    tiles   | 0 | 1 | 2 |     3     |     4     |
    blocks  | 0 | 1 | 2 |   0   |   1   |   2   |      block 1 ends tile 3 and starts tile 4

A block goes through its share from the last tile to the first, so that it sends its sums before it waits for any.

L2 serves reads of the same rows together if they come at the same time. Pieces that start or end a tile keep pace by
themselves. One from the middle starts at a multiple of the share and wraps round, so that it keeps pace too.
"""

from __future__ import annotations

from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import dataclass

from garrison_dsl.ir.expr import Expr, Int, Size, op
from garrison_dsl.ir.lowered import Var
from garrison_dsl.plan.tiling import Tiling
from garrison_dsl.templates.tuned.context import Context
from garrison_dsl.templates.tuned.rows import RowMap, TileRows
from garrison_dsl.templates.writer import BLOCKS

SPLIT_K = "$split_k"
_ONE = 1 << 20  # of a share's fraction, which saves a division. It is exact for 1024 blocks, and fits for 2047


def band_of(tiling: Tiling, routed: bool) -> int:
    """The tiles of rows that run side by side, so that they share their weights in L2."""
    return 1 if routed or tiling.block_m <= 32 else 8


@dataclass(frozen=True)
class Piece:
    tile: Expr
    column_tile: Expr
    rows: TileRows
    first_step: Expr
    steps: Expr
    skipped: Expr  # steps at its start that are left for last

    def step(self, number: Expr) -> Expr:
        """The one that is taken after `number` others."""
        if self.skipped == Int(0):
            return self.first_step + number
        turned = number + self.skipped
        return self.first_step + op("where", op("<", turned, self.steps), turned, turned - self.steps)


class Work:
    def __init__(self, context: Context, row_map: RowMap) -> None:
        self.context, self.row_map, self.body = context, row_map, context.body
        body, steps, matrices = self.body, context.steps, context.tensor_cores.matrices
        self.block, self.blocks, split_k = Var("block", 1 << 16), Size(BLOCKS), Size(SPLIT_K)
        self.row_tiles = row_map.count_tiles()

        def value(name: str, expr: Expr) -> Expr:
            return Var(body.variable(name, expr)) if matrices.groups else body.on_host(f"${name}", expr)

        # A block sorts the rows that it needs, so routed tiles are dealt in runs: each block then meets few matrices.
        routed, tiles = matrices.kind == "gathered", value("tiles", self.row_tiles * context.column_tiles)
        self.whole = Int(0) if routed else value("whole", tiles - tiles % self.blocks)
        pieces = (tiles - self.whole) * op("min", split_k, steps)
        sharers = value("sharers", op("max", op("min", self.blocks, pieces), 1))
        self.unit = value("unit", op("where", op("==", split_k, 1), steps, 1)) if routed else Int(1)
        self.units = value("units", (tiles - self.whole) * steps // self.unit)
        self.share = value("share", self.units // sharers)
        self.fraction = value("fraction", op("cdiv", self.units % sharers * _ONE, sharers))
        named = value if matrices.groups else body.let
        self.begin, self.end = named("begin", self.start_of(self.block)), named("end", self.start_of(self.block + 1))
        self.band = band_of(context.tiling, routed)
        if routed:
            per_row_tile = steps * context.column_tiles
            most_tiles = op("cdiv", context.plan.row_count, context.tiling.block_m) + matrices.groups
            body.on_host("$most_steps", most_tiles * per_row_tile)  # for the launch to check that it fits
            with body.when(op("<", self.begin, self.end)):
                row_map.sort_rows(self.begin // per_row_tile, (self.end - 1) // per_row_tile)

    def start_of(self, block: Expr) -> Expr:
        """The longer shares are spread evenly, so that none crosses a tile's end if each tile has as many blocks."""
        start = block * self.share + block * self.fraction // _ONE
        return self.body.let("start", op("min", start, self.units)) * self.unit

    def first_sharer(self, piece: Piece) -> Expr:
        """The block that has the first step of a tile that this one does not start."""
        body, first = self.body, Var(self.body.variable("first_sender", self.block), 1 << 16)
        tile_start = body.let("tile_start", (piece.tile - self.whole) * self.context.steps)
        start = body.variable("sender_start", self.begin)
        with body.block(f"while {start} > {body.text(tile_start)}"):
            body.line(f"{first} -= 1")
            body.assign(start, self.start_of(first))
        return first

    @contextmanager
    def pieces(self) -> Generator[Piece]:
        body, steps = self.body, self.context.steps
        next_tile, cursor = body.variable("next_tile", self.block), body.variable("cursor", self.end)
        with body.block(f"while T.Or({next_tile} < {body.text(self.whole)}, {cursor} > {body.text(self.begin)})"):
            turn, stop = body.let("turn", next_tile), body.let("stop", cursor)
            step = Var(body.variable("step", op("max", self.begin, op("max", stop - 1, 0) // steps * steps)))
            is_whole = body.let("is_whole", op("<", turn, self.whole))
            tile = Var(body.variable("tile", op("where", is_whole, turn, self.whole + step // steps)))
            first = Var(body.variable("first_step", op("where", is_whole, 0, step % steps)), steps - 1)
            count = Var(body.variable("steps", op("where", is_whole, steps, stop - step)), steps, 1)
            body.assign(next_tile, op("where", is_whole, turn + self.blocks, turn))
            body.assign(cursor, op("where", is_whole, stop, step))
            row_tile, column_tile = self._place(tile)
            yield Piece(tile, column_tile, self.row_map.tile(row_tile), first, count, self._skipped(first, count))
            # Otherwise ptxas takes the loop for divergent, and keeps addresses out of its uniform registers.
            body.do("sync_warp")

    def _skipped(self, first: Expr, count: Expr) -> Expr:
        body, steps = self.body, self.context.steps
        if self.band == 1 or self.context.tensor_cores.matrices.groups:
            return Int(0)  # too few rows to matter, or too few blocks that read the same ones
        share = body.let("pace", op("max", self.share, 1), low=1)
        to_multiple = share - 1 - (first + share - 1) % share
        return Var(body.variable("skipped", op("where", op("<", first + count, steps), to_multiple, 0)), steps - 1)

    def _place(self, tile: Expr) -> tuple[Expr, Expr]:
        body, across = self.body, self.context.column_tiles
        top = body.let("top", tile // (self.band * across) * self.band)
        within = body.let("within", tile % (self.band * across))
        height = Int(1) if self.band == 1 else body.let("height", op("min", self.row_tiles - top, self.band), low=1)
        column_tile = Var(body.variable("column_tile", within // height), across - 1)
        return Var(
            body.variable("row_tile", top + (within - column_tile * height if self.band > 1 else 0))
        ), column_tile
