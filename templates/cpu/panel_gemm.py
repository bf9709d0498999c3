"""The GEMM over panels: decode a strip of a packed tile into L1, and run every block of rows past it in registers."""

from __future__ import annotations

from garrison_dsl.plan.packing import K_TILE
from garrison_dsl.plan.panels import RUN, SMALLEST_GROUP, register_block
from garrison_dsl.plan.stages import PanelStage
from garrison_dsl.templates.compat import Buffer, PrimExpr, T
from garrison_dsl.templates.cpu.dots import PanelKernel, Sums, run_of
from garrison_dsl.templates.declarations import Index, divide, local
from garrison_dsl.templates.lanes import Group, Groups, Panel
from garrison_dsl.templates.scope import Scope
from garrison_dsl.templates.tiles import Tile, for_each_tile

_MOST_UNROLLED = 4


def kernel(scope: Scope, stage: PanelStage, block: Index, tid: Index) -> None:
    for_each_tile(scope, stage, block, PanelGemm(scope, stage).compute)


class PanelGemm(PanelKernel):
    """Floats are decoded whole. Integers are multiplied as they are, and each group's sums are then promoted."""

    def __init__(self, scope: Scope, stage: PanelStage) -> None:
        self.height, self.width = register_block(stage.panels.vectors, stage.panels.dot_of(stage.tiling))
        super().__init__(scope, stage, spare_rows=self.height - 1)
        self.summed = self.group_size if self.dot.sums_integers else K_TILE
        self.strip = local("b_strip", (K_TILE // self.dot.k, self.width), self.operand_dtype)

    @T.inline
    def add_k_tile(self, tile: Tile, panel: Panel, k_tile: Index, totals: Buffer) -> None:
        start, groups = panel.tile_start(k_tile), Groups(panel, K_TILE // self.summed * self.width)
        for strip in T.serial(self.vectors // self.width):
            self.prefetch(panel, start, strip, self.vectors // self.width)
            self._decode(panel, groups, start, strip * self.width)
            for block in T.serial(divide(tile.rows + (self.height - 1), self.height)):
                record = self.record(tile, k_tile, block * self.height)
                for group in T.serial(K_TILE // self.summed):
                    sums = self._multiply(panel, record, group)
                    for row in T.unroll(self.height):
                        for vector in T.unroll(self.width):
                            place = block * self.height + row, strip * self.width + vector
                            added = sums.sums[row * self.width + vector]
                            if self.dot.sums_integers:
                                shared = groups[group * self.width + vector]
                                at = row * self.records.bytes + self.records.scale_offset(group)
                                totals[place] = self.promoted(shared, added, totals[place], record, at)
                            else:
                                totals[place] = self.lanes.real("add", added, totals[place])

    @T.inline
    def _decode(self, panel: Panel, groups: Groups, start: PrimExpr, first: Index) -> None:
        for vector in T.serial(self.width):
            column = (first + vector) * self.lanes.count
            for run in T.serial(K_TILE // RUN):
                for k in tuple(range(0, RUN, SMALLEST_GROUP)):
                    registers = panel.registers(run_of(panel, start, run, first + vector), k, SMALLEST_GROUP)
                    if not self.dot.sums_integers:
                        registers = self._in_carrier(panel.group(start, run * RUN + k, column), registers)
                    for step, register in list(enumerate(registers, k // self.dot.k)):
                        self.strip[run * (RUN // self.dot.k) + step, vector] = register
            if self.dot.sums_integers:
                for number in T.serial(K_TILE // self.summed):
                    groups.read(number * self.width + vector, start, number * self.summed, column)

    def _in_carrier(self, group: Group, registers: list[PrimExpr]) -> list[PrimExpr]:
        values = [group.decoded(each) for each in registers]
        return values if self.dot.k == 1 else self.lanes.pairs(self.dot.b_type, values)

    @T.inline
    def _multiply(self, panel: Panel, record: PrimExpr, group: Index) -> Sums:
        sums, steps = Sums(self, panel, self.height * self.width, self.summed), self.summed // self.dot.k
        unrolled = min(sums.steps, _MOST_UNROLLED) if sums.short is None else sums.steps
        for trip in T.serial(steps // unrolled):
            for turn in T.unroll(unrolled):
                step = group * steps + trip * unrolled + turn
                for row in T.unroll(self.height):
                    a = self.broadcast(record, row * self.records.bytes + step * 4)
                    for vector in T.unroll(self.width):
                        sums.add(row * self.width + vector, self.strip[step, vector], a)
            for index in T.unroll(sums.count):
                sums.widen(index)
        return sums
