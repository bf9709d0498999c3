"""What every part of the tuned template refers to."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from garrison_dsl.hardware.instructions import Instruction
from garrison_dsl.ir.expr import Expr, constant, op
from garrison_dsl.plan.packing import K_TILE, PACKED_ROWS
from garrison_dsl.plan.results import Scheduled, TensorCores
from garrison_dsl.plan.tiling import Tiling
from garrison_dsl.templates.body import Body
from garrison_dsl.templates.tuned.shared import SharedMemory


@dataclass(frozen=True)
class Context:
    body: Body
    plan: Scheduled
    tensor_cores: TensorCores
    shared: SharedMemory
    base: Expr  # the address of shared memory
    warp: Expr  # in the block, or in its team for a consumer
    lane: Expr
    thread: Expr  # likewise
    team: Expr

    @property
    def tiling(self) -> Tiling:
        return self.plan.tiling

    @cached_property
    def instruction(self) -> Instruction:
        return next(each for each in self.tensor_cores.instructions if each.family == self.tiling.family)

    @property
    def steps(self) -> int:
        """Stages in a whole sum."""
        return constant(op("cdiv", self.plan.gemms[0].axis.extent, K_TILE))

    @property
    def column_tiles(self) -> int:
        return constant(op("cdiv", self.plan.column.extent, self.tiling.block_n))

    @property
    def accumulators(self) -> int:
        """Of one thread: for each sum and each rep, two columns of a quarter of the rows."""
        return len(self.plan.gemms) * self.tiling.mma_tiles * self.tiling.block_m // 2

    def rows_at(self, stage: Expr) -> Expr:
        return self.base + stage * self.shared.row_bytes

    def scales_at(self, stage: Expr) -> Expr:
        return self.base + self.shared.scales + stage * self.shared.scale_bytes

    def blob_at(self, stage: Expr, gemm: int, blob: Expr | int) -> Expr:
        packings, blobs = self.plan.packings, self.tiling.block_n // PACKED_ROWS
        before = blobs * sum(packing.packed_tile_bytes for packing in packings[:gemm])
        return (
            self.base
            + stage * self.shared.weight_bytes
            + self.shared.weights
            + before
            + blob * packings[gemm].packed_tile_bytes
        )

    def full(self, stage: Expr) -> Expr:
        return self.base + self.shared.barriers + stage * 16

    def empty(self, stage: Expr) -> Expr:
        return self.full(stage) + 8

    def shared_integer(self, stem: str, address: Expr, high: int = 2**31 - 1) -> Expr:
        return self.body.let(stem, self.body.call("shared_integer", address, dtype="int32"), high)

    def agreed_integer(self, stem: str, address: Expr) -> Expr:
        """One that the whole warp reads. Taken from one lane, it can live in ptxas's uniform registers."""
        return self.body.let(stem, self.body.call("from_lane", self.shared_integer("read", address), 0, dtype="int32"))


class Ring:
    """A role's place in the ring of stages, of which a team takes every `stride`th. `phase` flips on each lap."""

    def __init__(self, context: Context, phase: int, stride: int = 1) -> None:
        self.body, self.stages, self.stride = context.body, context.tiling.stages, stride
        self._stage = self.body.variable("next_stage", context.team)
        self._phase = self.body.variable("next_phase", phase)

    def take(self) -> tuple[Expr, Expr]:
        body = self.body
        stage, phase = body.let("stage", self._stage, self.stages - 1), body.let("phase", self._phase, 1)
        wraps = op(">=", stage, self.stages - self.stride)
        body.assign(self._stage, op("where", wraps, stage - self.stages, stage) + self.stride)
        body.assign(self._phase, op("where", wraps, 1 - phase, phase))
        return stage, phase
