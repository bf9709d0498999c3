"""From a tile to its rows and its weight matrix. Ragged and routed rows go through a table that each block builds."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import dataclass

from garrison_dsl.ir.addresses import flat_index, split_index
from garrison_dsl.ir.expr import Expr, Int, Segment, op, product, substitute
from garrison_dsl.ir.lowered import Call, Pointer, Slot, Var
from garrison_dsl.ir.ranges import interval
from garrison_dsl.ir.simplify import simplify
from garrison_dsl.templates.tuned.context import Context

SORTED_ROWS = "$sorted_rows"


@dataclass(frozen=True)
class TileRows:
    first: Expr  # a position among the rows, which are sorted by matrix if they are routed
    count: Expr
    matrix: Expr  # 0 where there is none
    valid: Expr
    fixed: dict[Expr, Expr]  # what is the same for all of the tile's rows


class RowMap:
    def __init__(self, context: Context) -> None:
        self.context, self.body, self.plan = context, context.body, context.plan
        self.matrices, self.block_m = context.tensor_cores.matrices, context.tiling.block_m
        self.extents = [axis.extent for axis in self.plan.rows]
        self.total = self._on_host("$rows", self.plan.row_count)
        self.last_row = interval(self.plan.row_count)[1] - 1  # at any size
        # The copy engine takes several times as long over a row past the end, so tiles are of equal height instead.
        tiles = op("max", op("cdiv", self._batch_rows, self.block_m), 1)
        height = (
            op("min", self.plan.row_count, self.block_m)
            if self.matrices.groups
            else op("cdiv", self._batch_rows, tiles)
        )
        self.height = self.body.on_host("$tile_rows", height)

    def count_tiles(self) -> Expr:
        """How many tiles of rows there are. Every thread of the block must come here."""
        if self.matrices.groups:
            self._build_table()
            return self.context.agreed_integer("row_tiles", self._entry("first_tile", Int(self.matrices.groups)))
        batches = product(*self.extents[: self.matrices.batch_axes])
        return self._on_host("$row_tiles", batches * op("cdiv", self._batch_rows, self.block_m))

    def tile(self, row_tile: Expr) -> TileRows:
        body, matrices = self.body, self.matrices
        if matrices.groups:
            return self._grouped_tile(row_tile)
        if matrices.kind == "flat":
            first = body.let("first_row", row_tile * self.height)
            return TileRows(first, self._count(self.total - first), Int(0), Int(1), {})
        per_batch = self._on_host("$batch_tiles", op("cdiv", self._batch_rows, self.block_m))
        batch, within = (
            body.let("batch", row_tile // per_batch),
            body.let("within", row_tile % per_batch * self.height),
        )
        axes = self.plan.rows[: matrices.batch_axes]
        fixed: dict[Expr, Expr] = dict(zip(axes, split_index(batch, self.extents[: len(axes)])))
        valid, matrix = self._choice(fixed)
        valid, rows = body.let("valid", valid), self._on_host("$batch_rows", self._batch_rows)
        matrix = body.let("matrix", op("where", valid, matrix, 0), matrices.count - 1)
        return TileRows(body.let("first_row", batch * rows + within), self._count(rows - within), matrix, valid, fixed)

    def places(self, rows: TileRows, offset: Expr) -> dict[Expr, Expr]:
        """The row axes at an offset into the tile."""
        return self.places_of(rows, self.row_at(rows, offset))

    def places_of(self, rows: TileRows, row: Expr) -> dict[Expr, Expr]:
        return {**dict(zip(self.plan.rows, split_index(row, self.extents))), **rows.fixed}

    def deal_rows(self, rows: TileRows) -> str:
        """An array in which each lane has every 32nd of the tile's rows."""
        body, count = self.body, -(-self.block_m // 32)
        dealt = body.array("dealt_rows", count, "int32")
        with body.loop("each", count, "unroll") as each:
            body.assign(body.at(dealt, each), self.row_at(rows, each * 32 + self.context.lane))
        return dealt

    def row_at(self, rows: TileRows, offset: Expr) -> Expr:
        """It stops at the tile's last row."""
        row = self.body.let("position", rows.first + op("min", offset, rows.count - 1), self.last_row)
        if self.matrices.kind != "gathered":
            return row
        return self.body.let("row", Call("load_written", (Pointer(SORTED_ROWS), row), "int32", self.last_row, 0))

    def sort_rows(self, first_tile: Expr, last_tile: Expr) -> None:
        """List the rows of each matrix that this block's tiles belong to. Every block puts them in the same order."""
        body, context = self.body, self.context
        tile = body.variable("next_tile", first_tile)
        with body.block(f"while {tile} <= {body.text(last_tile)}"):
            group = self._search(body.let("row_tile", tile))
            body.assign(tile, context.agreed_integer("end_tile", self._entry("first_tile", group + 1)))
            listed = body.variable("listed", context.shared_integer("start", self._entry("start", group)))
            with self._routed_rows() as batch:
                count = body.variable("count", 0)
                with self._each_row(*batch) as (_, found):
                    body.line(f"{count} += {body.text(op('==', found, group))}")
                place = self._claim(listed, count)
                with self._each_row(*batch) as (row, found), body.when(op("==", found, group)):
                    body.do("store32", body.pointer(SORTED_ROWS, written=True), place, row)
                    body.line(f"{place} += 1")
                body.do("sync_block")

    def _claim(self, listed: str, count: str) -> str:
        """Where this thread's `count` places start, after those of all lower threads. `listed` moves past them all."""
        body, context, lane, warps = self.body, self.context, self.context.lane, self.context.tiling.threads // 32
        in_warp = body.let("in_warp", body.call("running_total", count, dtype="int32"))
        with body.when(op("==", lane, 31)):
            body.do("write_shared", self._entry("warp_total", context.warp), in_warp)
        body.do("sync_block")
        stored = context.shared_integer("stored", self._entry("warp_total", op("min", lane, warps - 1)))
        total = body.let("total", op("where", op("<", lane, warps), stored, 0))
        end = body.let("end", f"{listed} + {body.call('running_total', total, dtype='int32')}")
        body.line(f"{listed} = {body.call('from_lane', end, 31, dtype='int32')}")
        warp_start = body.let("warp_start", body.call("from_lane", end - total, context.warp, dtype="int32"))
        return body.variable("place", warp_start + in_warp - Var(count))

    @property
    def _batch_rows(self) -> Expr:
        return product(*self.extents[self.matrices.batch_axes :])

    def _on_host(self, key: str, value: Expr) -> Expr:
        return self.body.on_host(key, value) if value.children else value

    def _count(self, remaining: Expr) -> Expr:
        return self.body.let("row_count", op("min", remaining, self.height), self.block_m, 1)

    def _choice(self, places: dict[Expr, Expr]) -> tuple[Expr, Expr]:
        """Whether these rows have a matrix, and which."""
        selectors = self.matrices.selectors
        matrix = flat_index([selector.value for selector in selectors], [selector.size for selector in selectors])
        return substitute(product(*(selector.holds for selector in selectors)), places), substitute(matrix, places)

    def _group_of(self, row: Expr) -> Expr:
        valid, matrix = self._choice(dict(zip(self.plan.rows, split_index(row, self.extents))))
        return self.body.let("group", op("where", valid, matrix + 1, 0), self.matrices.count)

    def _entry(self, column: str, index: Expr) -> Expr:
        number = ("count", "start", "first_tile", "warp_total").index(column)
        return self.context.base + self.context.shared.table + (index + number * (self.matrices.groups + 1)) * 4

    @contextmanager
    def _spread(self, stem: str, count: Expr) -> Generator[Expr]:
        """Each of `count` items once, over the threads of the block."""
        threads = self.context.tiling.threads
        with self.body.loop("trip", op("cdiv", count, threads)) as trip:
            item = self.body.let(stem, trip * threads + self.context.thread)
            with self.body.when(op("<", item, count)):
                yield item

    @contextmanager
    def _routed_rows(self) -> Generator[tuple[Expr, str]]:
        """A warp's first row and its lanes' groups, in batches that hide the reads' latency. Past the end, -1."""
        body, context, span = self.body, self.context, self._batch * 32
        trips = self._on_host("$sort_trips", op("cdiv", self.plan.row_count, context.tiling.threads * self._batch))
        with body.loop("trip", trips) as trip:
            first = body.let("first_row", (trip * (context.tiling.threads // 32) + context.warp) * span)
            groups = body.array("groups", self._batch, "int32")
            with body.when(op("<", first, self.total)), body.loop("each", self._batch, "unroll") as each:
                row = body.let("row", first + each * 32 + context.lane)
                group = self._group_of(body.let("read_row", op("min", row, self.total - 1)))
                body.assign(body.at(groups, each), op("where", op("<", row, self.total), group, -1))
            yield first, groups

    @contextmanager
    def _each_row(self, first: Expr, groups: str) -> Generator[tuple[Expr, Expr]]:
        body = self.body
        with body.when(op("<", first, self.total)), body.loop("each", self._batch, "unroll") as each:
            group = body.let("group", body.at(groups, each), self.matrices.count, -1)
            yield body.let("row", first + each * 32 + self.context.lane), group

    @property
    def _batch(self) -> int:
        """Tall tiles are picked for many rows."""
        return 16 if self.block_m >= 64 else 8 if self.block_m >= 32 else 4

    def _build_table(self) -> None:
        body, context, groups = self.body, self.context, self.matrices.groups
        body.comment("Count the rows of each matrix, then add up where each one's rows and tiles start.")
        ragged = self.matrices.kind == "ragged"
        with self._spread("group", Int(groups + 1)) as group:
            count: Expr = Int(0)
            if ragged:
                start, end = self._offset(group), self._offset(group + 1)
                body.do("write_shared", self._entry("start", group), start)
                count = op("max", end - start, 0)
            body.do("write_shared", self._entry("count", group), count)
        body.do("sync_block")
        if not ragged:
            with self._routed_rows() as batch, self._each_row(*batch) as (_, group), body.when(op(">=", group, 0)):
                body.do("count_in_shared", self._entry("count", group))
            body.do("sync_block")
        # A warp for each total. Each lane takes a run of groups.
        for warp, column in enumerate(("first_tile", "start")[: 2 - ragged]):
            with body.when(op("==", context.warp, warp)):
                total = body.variable("total", 0)
                with self._own_groups(column) as (_, amount):
                    body.line(f"{total} += {body.text(amount)}")
                body.line(f"{total} = {body.call('running_total', total, dtype='int32')} - {total}")
                with self._own_groups(column) as (group, amount):
                    with body.when(op("<=", group, groups)):
                        body.do("write_shared", self._entry(column, group), total)
                    body.line(f"{total} += {body.text(amount)}")
        body.do("sync_block")

    @contextmanager
    def _own_groups(self, column: str) -> Generator[tuple[Expr, Expr]]:
        """A lane's run of groups, each with what it adds to a column of the table."""
        body, groups = self.body, self.matrices.groups
        run = -(-(groups + 1) // 32)
        with body.loop("each", run, "unroll" if run <= 16 else "serial") as each:
            group = body.let("group", self.context.lane * run + each)
            count = self.context.shared_integer("count", self._entry("count", op("min", group, groups)))
            yield group, op("cdiv", count, self.block_m) if column == "first_tile" else count

    def _offset(self, group: Expr) -> Expr:
        """Where a group of ragged rows starts. Clamping keeps bad offsets from reaching outside the rows."""
        segment, last = self.matrices.selectors[0].value, self.matrices.segments
        assert isinstance(segment, Segment)
        element = self.plan.tensors[segment.offsets].format.paths[""].field.type
        stored = op("clamp", Slot(segment.offsets, "", element, (op("clamp", group - 1, 0, last),)), 0, self.total)
        return self.body.let(
            "offset", op("where", op("==", group, 0), 0, op("where", op(">", group, last + 1), self.total, stored))
        )

    def _search(self, row_tile: Expr) -> Expr:
        """The last group that starts at or before a tile. A warp probes 32 places at a time."""
        body, groups = self.body, self.matrices.groups
        group: Expr = Int(0)
        for power in reversed(range(0, (groups - 1).bit_length(), 5)):
            probe = body.let("probe", group + self.context.lane * (1 << power))
            start = self.context.shared_integer("probe_tile", self._entry("first_tile", op("min", probe, groups)))
            passed = body.call("count_lanes", op("<", probe, groups) * op("<=", start, row_tile), dtype="int32")
            group = Var(
                body.variable("group", group + (body.let("passed", passed, 32, 1) - 1) * (1 << power)), groups - 1
            )
        return group

    def _grouped_tile(self, row_tile: Expr) -> TileRows:
        body, context, matrices = self.body, self.context, self.matrices
        group = self._search(row_tile)
        start, count, first_tile = (
            context.agreed_integer(n, self._entry(n, group)) for n in ("start", "count", "first_tile")
        )
        within = body.let("within", (row_tile - first_tile) * self.block_m)
        valid = body.let("valid", op(">", group, 0) * op("<=", group, min(matrices.count, matrices.groups - 2)))
        matrix = body.let("matrix", op("where", valid, group - 1, 0), matrices.count - 1)
        fixed: dict[Expr, Expr] = {}
        if len(matrices.selectors) == 1:
            fixed = {matrices.selectors[0]: matrix, simplify(matrices.selectors[0].holds): valid}
        return TileRows(body.let("first_row", start + within), self._count(count - within), matrix, valid, fixed)
