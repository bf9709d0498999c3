"""Reading a panel and running its recipe, on a vector of columns on the CPU and on a thread's column on Metal."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from garrison_dsl.hardware.instructions import Carrier
from garrison_dsl.ir.addresses import flat_index
from garrison_dsl.ir.expr import Expr, Int, walk
from garrison_dsl.ir.lowered import Call, Within, guarded
from garrison_dsl.plan.panels import RUN, PanelField, field_value, run_word
from garrison_dsl.plan.stages import PanelStage
from garrison_dsl.templates.compat import PrimExpr, T, tirx
from garrison_dsl.templates.declarations import Index, divide, let, local
from garrison_dsl.templates.intrinsics import function
from garrison_dsl.templates.scope import Scope
from garrison_dsl.templates.tiles import Tile, row_places

_LOOK_UPS = ("lane_look_up", "lane_look_up_bytes", "lane_gather")


class Lanes:
    """The types of a vector, and the operations of `garrison/lanes.h`."""

    def __init__(self, count: int) -> None:
        self.count, suffix = count, f"x{count}" if count > 1 else ""
        self.floats, self.words = f"float32{suffix}", f"uint32{suffix}"

    def real(self, name: str, *args: Index) -> PrimExpr:
        return function(f"lane_{name}", self.floats, *args)

    def word(self, name: str, *args: Index) -> PrimExpr:
        return function(f"lane_{name}", self.words, *args)

    def pairs(self, carrier: Carrier, values: list[PrimExpr]) -> list[PrimExpr]:
        """Floats, rounded to a 16-bit carrier, two to a word."""
        return [self.word(f"to_{carrier}_pair", *pair) for pair in zip(values[::2], values[1::2])]


@dataclass(frozen=True)
class Run:
    """A run of a column's codes, in the packed tile that begins at `start`."""

    start: PrimExpr
    number: Index
    column: Index
    word: Callable[[int], PrimExpr]


class Panel:
    """The packed tiles of one product that an output tile reads. `column` counts within the panel."""

    def __init__(self, scope: Scope, stage: PanelStage, number: int, matrix: Index, panel: Index) -> None:
        self.scope, self.number, self.lanes = scope, number, Lanes(stage.panels.vectors.lanes)
        self.recipe, self.packing = stage.panels.recipes[number], stage.panels.packings[number]
        _, panels, self.k_tiles = self.packing.shape
        self.tensor = scope.tensor(self.packing.key)
        self._first_tile = let("first_tile", (T.cast(matrix, "int64") * panels + panel) * self.k_tiles)
        recipe = self.recipe
        steps = walk(*recipe.registers, *filter(None, (recipe.zero, recipe.scale, recipe.offset)))
        for name in sorted({each.name for each in steps if isinstance(each, Call)} & {*_LOOK_UPS}):
            entries = recipe.gathered if name == "lane_gather" else recipe.table
            definition = f"GQ_{name.upper()}({number}, {', '.join(map(hex, entries))})"
            if definition not in scope.definitions:
                scope.definitions.append(definition)

    def tile_start(self, k_tile: Index) -> PrimExpr:
        return let("tile_start", (self._first_tile + k_tile) * self.packing.packed_tile_bytes)

    def registers(self, run: Run, first: int, count: int) -> list[PrimExpr]:
        """The registers of `count` positions of a run, from `first` on."""
        per_register = RUN // len(self.recipe.registers)
        exprs = self.recipe.registers[first // per_register : (first + count) // per_register]
        used = set(walk(*exprs))
        known: dict[Expr, PrimExpr] = {
            run_word(i): let("word", run.word(i)) for i in range(self.recipe.bits) if run_word(i) in used
        }
        for number, field in enumerate(self.recipe.group_fields):
            for k in range(0, RUN, field.group_size):
                if (value := field_value(number, field, k)) in used:
                    known[value] = let("field", self._field(number, field, run.start, run.number * RUN + k, run.column))
        for each in walk(*exprs):
            if isinstance(each, Call) and each.name == "lane_gather":  # the compiler would repeat it for each use
                known[each] = self._evaluate(each, dict(known), "grid_row")
        return [self._evaluate(each, dict(known), "register") for each in exprs]

    def group(self, start: PrimExpr, k: Index, column: Index) -> Group:
        """What the group at position `k` of a K tile shares."""
        recipe = self.recipe
        known: dict[Expr, PrimExpr] = {
            field_value(number, field): self._field(number, field, start, k, column)
            for number, field in enumerate(recipe.group_fields)
        }
        parts = {"zero": recipe.zero, "scale": recipe.scale, "offset": recipe.offset}
        values = (None if part is None else self._evaluate(part, known, name) for name, part in parts.items())
        return Group(self.lanes, *values)

    def _field(self, number: int, field: PanelField, start: PrimExpr, k: Index, column: Index) -> PrimExpr:
        group = divide(k, field.group_size)
        offset = self.packing.field_offset(number, field, group, column)
        if field.bits > 8:
            return self.lanes.real(f"ld_{field.type}", self.tensor, start, offset)
        byte = self.lanes.word("ld_uint8", self.tensor, start, offset)
        if field.bits == 8:
            return byte
        return self.lanes.word("bits", byte, group % field.in_an_entry * field.bits, (1 << field.bits) - 1)

    def _evaluate(self, root: Expr, known: dict[Expr, PrimExpr], name: str) -> PrimExpr:
        for expr in walk(root):
            match expr:
                case Int(value):
                    known[expr] = tirx.const(value, "uint32" if value >> 31 > 0 else "int32")
                case Call(called, args) if expr not in known:
                    called += str(self.number) if called in _LOOK_UPS else ""
                    dtype = self.lanes.words if expr.integer else self.lanes.floats
                    known[expr] = function(called, dtype, *(known[arg] for arg in args))
        return let(name, known[root])


class Group:
    """The zero point, the scale and the offset of a group, each of which may be None."""

    def __init__(self, lanes: Lanes, zero: PrimExpr | None, scale: PrimExpr | None, offset: PrimExpr | None) -> None:
        self.lanes, self.zero, self.scale, self.offset = lanes, zero, scale, offset

    def centred(self, register: PrimExpr) -> PrimExpr:
        """The difference is exact, so a weight that equals its zero point adds no error."""
        return register if self.zero is None else self.lanes.real("sub", register, self.zero)

    def scaled(self, value: PrimExpr, offset: PrimExpr | None) -> PrimExpr:
        if self.scale is None:
            return value if offset is None else self.lanes.real("add", value, offset)
        if offset is None:
            return self.lanes.real("mul", value, self.scale)
        return self.lanes.real("fma", value, self.scale, offset)

    def decoded(self, register: PrimExpr) -> PrimExpr:
        return self.scaled(self.centred(register), self.offset)

    def factor(self, register: PrimExpr) -> PrimExpr:
        """What Metal's GEMV multiplies. Without an offset, the scale can wait for the group's sum."""
        return self.centred(register) if self.offset is None else self.decoded(register)

    def promoted(self, partial: PrimExpr, total: PrimExpr) -> PrimExpr:
        """Adds a group's sum of products with `factor` to a total."""
        return self.scaled(partial, total) if self.offset is None else self.lanes.real("add", partial, total)


class Groups:
    """Some groups' zero points, scales and offsets, which are read once and then kept."""

    def __init__(self, panel: Panel, count: int) -> None:
        recipe, self.panel = panel.recipe, panel
        parts = {"zeros": recipe.zero, "scales": recipe.scale, "offsets": recipe.offset}
        self._kept = [
            None if part is None else local(name, (count,), panel.lanes.floats) for name, part in parts.items()
        ]

    @T.inline
    def read(self, index: Index, start: PrimExpr, k: Index, column: Index) -> None:
        group = self.panel.group(start, k, column)
        for kept, value in list(zip(self._kept, (group.zero, group.scale, group.offset))):
            if kept is not None:
                kept[index] = value

    def __getitem__(self, index: Index) -> Group:
        return Group(self.panel.lanes, *(None if kept is None else kept[index] for kept in self._kept))


def matrix_of(tile: Tile, stage: PanelStage) -> Index:
    """The number of the matrix that the tile's rows meet, or -1 if they name none."""
    selectors = stage.panels.selectors
    if not selectors:
        return 0
    number = flat_index(selectors, [each.size for each in selectors]) + 1
    # An inner gather's guard comes first, so that an outer one reads only what is in range.
    for gather in reversed([each for each in walk(*selectors) if isinstance(each, Within)]):
        number = guarded(gather.holds, number)
    places = row_places(tile.scope, stage, tile.first_row)
    return let("matrix", tile.scope.evaluate(tile.scope.at(number, places), "int32") - 1)
