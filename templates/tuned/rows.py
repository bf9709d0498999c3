"""From a tile to its rows and its weight matrix. Ragged and routed rows go through a table that each block builds."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import dataclass

from garrison_dsl.ir.addresses import flat_index, split_index
from garrison_dsl.ir.expr import Expr, Int, Segment, op, substitute
from garrison_dsl.ir.lowered import Call, Pointer, Slot, Var
from garrison_dsl.ir.plan import product
from garrison_dsl.ir.ranges import interval
from garrison_dsl.ir.simplify import simplify
from garrison_dsl.templates.tuned.context import Context

SORTED_ROWS = "$sorted_rows"
_BATCH = 8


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
        self.matrices, self.block_m = context.tuned.matrices, context.tiling.block_m
        self.extents = [axis.extent for axis in self.plan.rows]
        self.total = self._on_host("$rows", self.plan.row_count)

    def count_tiles(self) -> Expr:
        """How many tiles of rows there are. Every thread of the block must come here."""
        if self.matrices.groups:
            self._build_table()
            return self.context.shared_integer("row_tiles", self._entry("first_tile", Int(self.matrices.groups)))
        batches = product(*self.extents[: self.matrices.batch_axes])
        return self._on_host("$row_tiles", batches * op("cdiv", self._batch_rows, self.block_m))

    def tile(self, row_tile: Expr) -> TileRows:
        body, matrices = self.body, self.matrices
        if matrices.groups:
            return self._grouped_tile(row_tile)
        if matrices.kind == "flat":
            first = body.let("first_row", row_tile * self.block_m)
            return TileRows(first, self._count(self.total - first), Int(0), Int(1), {})
        per_batch = self._on_host("$batch_tiles", op("cdiv", self._batch_rows, self.block_m))
        batch, within = (
            body.let("batch", row_tile // per_batch),
            body.let("within", row_tile % per_batch * self.block_m),
        )
        axes = self.plan.rows[: matrices.batch_axes]
        fixed: dict[Expr, Expr] = dict(zip(axes, split_index(batch, self.extents[: len(axes)])))
        valid, matrix = self._choice(fixed)
        valid, rows = body.let("valid", valid), self._on_host("$batch_rows", self._batch_rows)
        matrix = body.let("matrix", op("where", valid, matrix, 0), matrices.count - 1)
        return TileRows(body.let("first_row", batch * rows + within), self._count(rows - within), matrix, valid, fixed)

    def places(self, rows: TileRows, offset: Expr, inside: bool = False) -> dict[Expr, Expr]:
        """The row axes at an offset into the tile. Unless it is known to be inside, it stops at the last row."""
        highest = interval(self.plan.row_count)[1] - 1
        if inside:
            row = rows.first + offset
        else:
            row = self.body.let("position", rows.first + op("min", offset, rows.count - 1), highest)
        if self.matrices.kind == "routed":
            row = self.body.let("row", Call("load_written", (Pointer(SORTED_ROWS), row), "int32", highest, 0))
        return {**dict(zip(self.plan.rows, split_index(row, self.extents))), **rows.fixed}

    def sort_rows(self, first_tile: Expr, last_tile: Expr) -> None:
        """List, in their own order, the rows of each matrix that this block's tiles belong to."""
        body, context = self.body, self.context
        warps = context.tiling.threads // 32
        own_total = self._entry("warp_total", context.warp)

        @contextmanager
        def each_row(group: Expr) -> Generator[tuple[Expr, Expr]]:
            with self._routed_rows() as (row, found):
                yield row, body.let("belongs", op("<", row, self.total) * op("==", found, group))

        tile = body.variable("next_tile", first_tile)
        with body.block(f"while {tile} <= {body.text(last_tile)}"):
            group = self._search(body.let("row_tile", tile))
            body.assign(tile, context.shared_integer("end_tile", self._entry("first_tile", group + 1)))
            place = body.variable("place", 0)
            with each_row(group) as (_, belongs):
                body.line(f"{place} += {body.call('count_lanes', belongs, dtype='int32')}")
            with body.when(op("==", context.lane, 0)):
                body.do("write_shared", own_total, place)
            body.do("sync_block")
            body.assign(place, context.shared_integer("start", self._entry("start", group)))
            with body.loop("other", warps, "unroll") as other:
                total = context.shared_integer("total", self._entry("warp_total", other))
                body.line(f"{place} += {body.text(op('where', op('<', other, context.warp), total, 0))}")
            with each_row(group) as (row, belongs):
                at = body.let("at", f"{place} + {body.call('count_lower_lanes', belongs, dtype='int32')}")
                with body.when(belongs):
                    body.do("store32", body.pointer(SORTED_ROWS, written=True), at, row)
                body.line(f"{place} += {body.call('count_lanes', belongs, dtype='int32')}")
            body.do("sync_block")

    @property
    def _batch_rows(self) -> Expr:
        return product(*self.extents[self.matrices.batch_axes :])

    def _on_host(self, key: str, value: Expr) -> Expr:
        return self.body.on_host(key, value) if value.children else value

    def _count(self, remaining: Expr) -> Expr:
        return self.body.let("row_count", op("min", remaining, self.block_m), self.block_m, 1)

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
    def _routed_rows(self) -> Generator[tuple[Expr, Expr]]:
        """Each row with its group; a warp takes a run of them, in order. Reads are batched, to hide their latency."""
        body, context = self.body, self.context
        trips = self._on_host("$sort_trips", op("cdiv", self.plan.row_count, context.tiling.threads * _BATCH))
        with body.loop("trip", trips) as trip:
            first = body.let("first_row", (context.warp * trips + trip) * _BATCH * 32)
            with body.when(op("<", first, self.total)):
                groups = body.array("groups", _BATCH, "int32")
                with body.loop("each", _BATCH, "unroll") as each:
                    row = body.let("read_row", op("min", first + each * 32 + context.lane, self.total - 1))
                    body.assign(body.at(groups, each), self._group_of(row))
                with body.loop("each", _BATCH, "unroll") as each:
                    group = body.let("group", body.at(groups, each), self.matrices.count)
                    yield body.let("row", first + each * 32 + context.lane), group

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
            with self._routed_rows() as (row, group), body.when(op("<", row, self.total)):
                body.do("count_in_shared", self._entry("count", group))
            body.do("sync_block")
        with body.when(op("==", context.warp, 0)):
            carries = {name: body.variable(f"{name}_so_far", 0) for name in ("first_tile", "start")[: 2 - ragged]}
            with body.loop("trip", -(-(groups + 1) // 32)) as trip:
                group = body.let("group", trip * 32 + context.lane)
                count = context.shared_integer("count", self._entry("count", op("min", group, groups)))
                for name, carry in carries.items():
                    own = body.let("own", op("cdiv", count, self.block_m) if name == "first_tile" else count)
                    end = body.let("end", f"{carry} + {body.call('running_total', own, dtype='int32')}")
                    with body.when(op("<=", group, groups)):
                        body.do("write_shared", self._entry(name, group), end - own)
                    body.line(f"{carry} = {body.call('from_lane', end, 31, dtype='int32')}")
        body.do("sync_block")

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
        """The last group that starts at or before a tile."""
        body, groups = self.body, self.matrices.groups
        group: Expr = Int(0)
        for power in reversed(range((groups - 1).bit_length())):
            probe = body.let("probe", op("min", group + (1 << power), groups - 1))
            start = self.context.shared_integer("probe_tile", self._entry("first_tile", probe))
            group = Var(body.variable("group", op("where", op("<=", start, row_tile), probe, group)), groups - 1)
        return group

    def _grouped_tile(self, row_tile: Expr) -> TileRows:
        body, context, matrices = self.body, self.context, self.matrices
        group = self._search(row_tile)
        start, count, first_tile = (
            context.shared_integer(n, self._entry(n, group)) for n in ("start", "count", "first_tile")
        )
        within = body.let("within", (row_tile - first_tile) * self.block_m)
        valid = body.let("valid", op(">", group, 0) * op("<=", group, min(matrices.count, matrices.groups - 2)))
        matrix = body.let("matrix", op("where", valid, group - 1, 0), matrices.count - 1)
        fixed: dict[Expr, Expr] = {}
        if len(matrices.selectors) == 1:
            fixed = {matrices.selectors[0]: matrix, simplify(matrices.selectors[0].holds): valid}
        return TileRows(body.let("first_row", start + within), self._count(count - within), matrix, valid, fixed)
