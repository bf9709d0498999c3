"""The tensor-core kernel's tilings: those that fit and meet the pins, why each other one does not, and their ranks."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from garrison_dsl.errors import Error, error
from garrison_dsl.hardware.instructions import Family, Instruction
from garrison_dsl.hardware.targets import KIB, Target
from garrison_dsl.ir.expr import constant, op
from garrison_dsl.ir.kernels import Pin
from garrison_dsl.passes.schedule import resources, tensor_memory
from garrison_dsl.passes.schedule.costs import estimate
from garrison_dsl.passes.schedule.pins import STAGES, meeting_pins, yielding_pins
from garrison_dsl.passes.schedule.planner import Planner
from garrison_dsl.passes.schedule.problem import Problem, launched, problems_of
from garrison_dsl.passes.schedule.routes import Route, routed, routes_of, stored_bits_by_tma
from garrison_dsl.plan.operands import MOST_BOX_LINES, SWIZZLE_BYTES, StoredMatrix
from garrison_dsl.plan.packing import HALF_K_TILE, K_TILE, PACKED_ROWS, WARP_ROWS
from garrison_dsl.plan.resources import TMEM_COLUMNS
from garrison_dsl.plan.results import Packed, Rejection, Scheduled, TensorCores, extend
from garrison_dsl.plan.tiling import WARP, WARPGROUP, Estimate, Tiling

BLOCK_MS = (8, 16, 32, 64, 128, 256)
GROUPED_BLOCK_MS = (48, 96)  # groups of about 32 or 64 rows would as often as not spill into a second tile
SPLITS = (1, 2, 3, 4, 6, 8, 16)
MOST_STAGES = 8
FEWEST_STAGES, QUEUE_US = 4, 0.9  # beyond the fewest, a pipeline has as many stages as DRAM fills in this time


class TensorCorePlanner(Planner):
    summary = "A and B are multiplied on tensor cores, in their carriers"

    def candidates(self, plan: Packed) -> Scheduled:
        pins = plan.request.pins
        try:
            return _candidates(plan, pins)
        except Error as unmet:
            if not (aside := yielding_pins(plan)):
                raise
            why = Rejection(f"the pins of {' and '.join(aside)}", unmet.diagnostics[0].message)
            kept = {name: pin for name, pin in pins.items() if name not in aside}
            return _candidates(replace(plan, rejections=(*plan.rejections, why)), kept)

    def choose(self, plan: Scheduled) -> Scheduled:
        cores, pin = resources.cores_of(plan), plan.request.pins.get("split_k")
        splits = (pin.value,) if pin else (1,) if plan.gemms[0].span else SPLITS
        problems = tuple(problems_of(plan, cores).items())
        ranking = _rank(problems, plan.candidates, splits, cores.instructions, plan.request.target)
        return replace(plan, tiling=ranking[0][0], ranking=ranking)

    def template(self, tiling: Tiling) -> str:
        return "cuda.gemm"

    def instruction(self, plan: Scheduled) -> str:
        return resources.cores_of(plan).instruction_of(plan.tiling).opcode(plan.tiling.mma_n)


def _candidates(plan: Packed, pins: dict[str, Pin]) -> Scheduled:
    cores, fit, dropped = resources.cores_of(plan), [], []
    for own, shape in _shapes(plan, cores, _block_k(plan, cores, pins.get("block_k"))):
        tiling = replace(shape, stages=pins["stages"].value if "stages" in pins else _stages(own, shape))
        tiling = _with_out_stages(own, tiling, may_shorten="stages" not in pins)
        if why := _why_unfit(own, tiling):
            dropped.append((tiling, why))
        else:
            fit.append(tiling)
    fit = meeting_pins(plan, fit, dropped, pins)
    rejections = tuple(Rejection(str(tiling), why) for tiling, why in dropped)
    return extend(plan, Scheduled, tiling=fit[0], candidates=tuple(fit), ranking=(), dropped=rejections)


def any_fits(plan: Packed) -> bool:
    """Without pins. It stops at the first tiling that does."""
    shapes = _shapes(plan, resources.cores_of(plan), HALF_K_TILE)
    return any(not _why_unfit(own, replace(shape, stages=_stages(own, shape))) for own, shape in shapes)


@lru_cache(maxsize=512)
def _rank(
    problems: tuple[tuple[Route, Problem], ...],
    fit: tuple[Tiling, ...],
    splits: tuple[int, ...],
    offered: tuple[Instruction, ...],
    target: Target,
) -> tuple[tuple[Tiling, Estimate], ...]:
    instructions: dict[str | None, Instruction] = {instruction.family: instruction for instruction in offered}
    lowest = min(tiling.block_m for tiling in fit)
    ranking, by_route = [], dict(problems)
    for tiling in fit:
        problem = by_route[tiling.swapped, tiling.as_stored]
        if tiling.block_m > lowest and tiling.block_m >= 4 * max(problem.rows + 2 * problem.spread, 4):
            continue  # the tile would be at least three quarters empty
        tiles, k_tiles = problem.tiles(tiling), problem.k_tiles_of(tiling)
        seen = set()  # values of split_k that divide the work alike are ranked once
        for split_k in splits:
            launch = launched(problem, tiling, split_k, target)
            outcome = min(launch.ctas, tiles % launch.ctas * split_k), split_k > 1 and problem.is_gathered
            if outcome not in seen and (split_k <= k_tiles or len(splits) == 1):
                seen.add(outcome)
                ranking.append((launch, estimate(problem, launch, instructions[tiling.family], target)))
    return tuple(sorted(ranking, key=lambda entry: entry[1].microseconds))


def _why_unfit(plan: Packed, tiling: Tiling) -> str | None:
    encoding, registers = resources.cores_of(plan).encoding, resources.registers(plan, tiling)
    if (size := resources.shared_memory(plan, tiling).bytes) > (room := _shared_room(plan, tiling)):
        return f"shared memory: needs {size} bytes, and a CTA has {room}"
    if (needed := resources.needed_registers(plan, tiling)) > registers.consumer:
        return f"registers: needs about {needed}, and a thread has {registers.consumer}"
    if (widest := resources.widest_instruction(plan, tiling)) > registers.at_launch:
        return f"registers: one instruction needs {widest}, and a thread starts with {registers.at_launch}"
    if (tmem := tensor_memory.columns(plan, tiling)) and tmem.allocated > TMEM_COLUMNS:
        return f"tensor memory: needs {tmem.allocated} columns, and a CTA has {TMEM_COLUMNS}"
    stored = (b.origin for b in plan.b_plans if isinstance(b.origin, StoredMatrix) and b.copy == "TMA")
    if (lines := max((each.boxes(tiling.block_n, tiling.k_tile).lines for each in stored), default=0)) > MOST_BOX_LINES:
        return f"TMA: B needs boxes of {lines} lines, and one can have {MOST_BOX_LINES}"
    if tiling.stages not in STAGES:
        return "stages: the pipeline needs 2 to 32"
    if tiling.k_slices > 1 and (tiling.stages % tiling.k_slices or tiling.stages < 2 * tiling.k_slices):
        return "sliced-K: each slice needs the same number of stages, and at least two"
    if encoding and tiling.block_n % constant(encoding.run):
        return f"output scales: {constant(encoding.run)} columns share one"
    return None


def _shared_room(plan: Packed, tiling: Tiling) -> int:
    return plan.request.target.shared_bytes // tiling.ctas_per_sm - KIB


def _stages(plan: Packed, tiling: Tiling) -> int:
    """As many pipeline stages as fit and are useful, rounded down to a multiple of the K slices."""
    one, two = (resources.shared_memory(plan, replace(tiling, stages=stages)).bytes for stages in (1, 2))
    most = min((_shared_room(plan, tiling) - one) // (two - one) + 1, _useful_stages(plan, tiling))
    return max(most // tiling.k_slices * tiling.k_slices, 2)


def _with_out_stages(plan: Packed, tiling: Tiling, may_shorten: bool) -> Tiling:
    """The room that the pipeline leaves goes to the output. Where that is little, a stage is given up for more."""
    if not tiling.out_stages:
        return tiling
    boxes = (
        tiling.mma_tiles * tiling.block_n * stored_bits_by_tma(plan, resources.cores_of(plan)) // (8 * SWIZZLE_BYTES)
    )
    spare = _shared_room(plan, tiling) - resources.shared_memory(plan, tiling).bytes
    out_stages = min(boxes, 1 + max(spare, 0) // (tiling.slice_threads // WARP * WARP_ROWS * SWIZZLE_BYTES))
    if may_shorten and 2 * out_stages < boxes and tiling.stages > 3 and tiling.k_slices == 1:
        return _with_out_stages(plan, replace(tiling, stages=tiling.stages - 1), may_shorten=False)
    return replace(tiling, out_stages=out_stages)


def _useful_stages(plan: Packed, tiling: Tiling) -> int:
    """With more weights in flight than DRAM's latency calls for, some CTAs starve the others and all end late."""
    target = plan.request.target
    in_flight = tiling.ctas_per_sm * tiling.block_n // PACKED_ROWS * sum(b.tile_bytes for b in plan.b_plans)
    enough = FEWEST_STAGES + int(QUEUE_US * target.dram_bytes_per_us / target.sm_count / in_flight)
    return max(min(enough, MOST_STAGES) if tiling.block_m <= 64 else MOST_STAGES, 3 * tiling.k_slices)


def _shapes(plan: Packed, cores: TensorCores, block_k: int) -> Iterator[tuple[Packed, Tiling]]:
    """Every tiling that is worth a look, with its number of stages still open, and the plan as routed for it."""
    target = plan.request.target
    for swapped, as_stored in routes_of(plan, cores):
        own = routed(plan, Tiling.of_route(swapped, as_stored))
        for shape in _swapped_shapes(own, cores, block_k) if swapped else _unswapped_shapes(own, cores):
            tiling = replace(shape, swapped=swapped, as_stored=as_stored)
            tiling = replace(tiling, producers=shape.producers + WARP * resources.producer_warps(own, tiling))
            # setmaxnreg needs a whole warpgroup of producers. With three such CTAs on an SM, each would spill.
            cramped = resources.needed_registers(own, tiling) > resources.registers(own, tiling).consumer
            if (cramped or not swapped) and target.has_setmaxnreg and tiling.ctas_per_sm < 3:
                tiling = replace(tiling, producers=-(-tiling.producers // WARPGROUP) * WARPGROUP)
            if tiling.threads * tiling.ctas_per_sm <= target.threads:
                yield from ((own, each) for each in _with_clusters(own, cores, tiling))
        if swapped and not target.has_setmaxnreg:
            yield from ((own, replace(each, as_stored=as_stored)) for each in _shapes_that_load(own, cores, block_k))


def _shapes_that_load(plan: Packed, cores: TensorCores, block_k: int) -> Iterator[Tiling]:
    """With no producer warps, eight consumer warps can have 255 registers each. They would stall to load scales."""
    if plan.a_plans[0].scales or resources.producers_fill_fields(plan):
        return
    occupancies = (2, 1, 1), (1, 1, 2), (1, 2, 1), (2, 1, 2), (2, 2, 1), (1, 4, 1), (4, 1, 1)
    mma_tiles = (2,) if cores.transposed else (1, 2, 4)
    for block_m, tiles, (groups, ctas_per_sm, k_slices), pair_table in itertools.product(
        BLOCK_MS[1:5], mma_tiles, occupancies, _tables(plan)
    ):
        own_block_k = min(block_k, 2 * cores.instruction.k) if tiles == 4 else block_k
        yield _swapped_shape("mma", block_m, own_block_k, groups, tiles, k_slices, ctas_per_sm, pair_table)


def _swapped_shape(
    family: Family,
    block_m: int,
    block_k: int,
    warpgroups: int,
    mma_tiles: int,
    k_slices: int,
    ctas_per_sm: int,
    pair_table: bool,
) -> Tiling:
    """Each K slice has this many warpgroups, and each of those has this many tiles."""
    return Tiling(
        block_m=block_m,
        block_n=PACKED_ROWS * warpgroups * mma_tiles,
        block_k=block_k,
        consumers=WARPGROUP * warpgroups * k_slices,
        family=family,
        ctas_per_sm=ctas_per_sm,
        pair_table=pair_table,
        k_slices=k_slices,
    )


def _tables(plan: Packed) -> tuple[bool, ...]:
    return (False, True) if _has_one_table(plan) or any(b.recipe.tables for b in plan.b_plans) else (False,)


def _has_one_table(plan: Packed) -> bool:
    return len({recipe.pairs for recipe in plan.recipes}) == 1 and bool(plan.recipes[0].pairs)


def _with_clusters(plan: Packed, cores: TensorCores, tiling: Tiling) -> Iterator[Tiling]:
    """Two CTAs can share the loads of one operand. A kernel that decodes B, or scales each column, gains nothing."""
    yield tiling
    if tensor_memory.may_pair(plan, tiling):
        yield replace(tiling, cluster_n=2)
    scales_columns = any(each.scales and not each.shares_scales for each in plan.recipes)
    if tiling.swapped or scales_columns or plan.a_plans[0].copy != "TMA":
        return
    if constant(op("cdiv", plan.column.extent, tiling.block_n)) % 2 == 0:
        yield replace(tiling, cluster_n=2)
    if cores.matrices.kind == "flat":
        yield replace(tiling, cluster_m=2)


def _unswapped_shapes(plan: Packed, cores: TensorCores) -> Iterator[Tiling]:
    """A stage holds one box along K."""
    block_k, out_stages = SWIZZLE_BYTES * 8 // cores.instruction.bits, int(stored_bits_by_tma(plan, cores) > 0)
    for (groups, tiles), block_n in itertools.product(((2, 1), (2, 2), (3, 1)), (64, 128, 192, 256)):
        block_m = PACKED_ROWS * groups * tiles
        yield Tiling(block_m, block_n, block_k, WARPGROUP * groups, family="wgmma", out_stages=out_stages)
    # A small tile needs more warpgroups to fill the pauses in which each promotes.
    for groups, slices in ((2, 2), (1, 2), (1, 4)) if cores.promotion else ():
        shape = Tiling(PACKED_ROWS * groups, PACKED_ROWS, block_k, WARPGROUP * groups * slices, k_slices=slices)
        yield replace(shape, family="wgmma", out_stages=out_stages)


def _swapped_shapes(plan: Packed, cores: TensorCores, block_k: int) -> Iterator[Tiling]:
    mma_tiles, one_table, tables = (2,) if cores.transposed else (1, 2), _has_one_table(plan), _tables(plan)
    if cores.instruction.uses_tensor_memory:
        for shape, pair_table in itertools.product(tensor_memory.shapes(plan, BLOCK_MS[1:], block_k), tables):
            yield replace(shape, pair_table=pair_table)
        return
    # Where instructions set the pace even of a GEMV, two tiles are worth sharing those of the loop itself.
    sliced = mma_tiles if any(recipe.bits <= 2 or recipe.per_k_tile for recipe in plan.recipes) else mma_tiles[:1]
    has_no_scales = not cores.promotion and not cores.instruction.scale
    heights = BLOCK_MS + GROUPED_BLOCK_MS if cores.matrices.groups and has_no_scales else BLOCK_MS
    for instruction, block_m, groups, tiles in itertools.product(cores.instructions, heights, (1, 2, 4), mma_tiles):
        # More warps hide more latency. They come from other CTAs, or from K slices within one.
        occupancies = [(ctas_per_sm, 1) for ctas_per_sm in (1, 2, 3, 4)]
        occupancies += [(1, slices) for slices in (2, 3, 4) if groups * slices <= 4 and tiles in sliced]
        occupancies += [(2, slices) for slices in (2, 3) if groups == 1 and block_m <= 64 and tiles in sliced]
        for (ctas_per_sm, k_slices), pair_table in itertools.product(occupancies, tables):
            yield _swapped_shape(instruction.family, block_m, block_k, groups, tiles, k_slices, ctas_per_sm, pair_table)
    if cores.transposed:
        # Two warpgroups share a packed tile's width, which leaves them the registers for the tallest tile.
        # Each warp then has its own code, which fits the instruction cache only if a table is looked up in pairs.
        for instruction in cores.instructions:
            yield Tiling(256, K_TILE, block_k, 2 * WARPGROUP, family=instruction.family, pair_table=one_table)


def _block_k(plan: Packed, cores: TensorCores, pin: Pin | None) -> int:
    """How much of K is decoded at a time. A pipeline stage always holds a whole K tile."""
    instruction, name, target = cores.instruction, plan.request.kernel.name, plan.request.target.name
    if pin is None:
        return HALF_K_TILE
    least = HALF_K_TILE if cores.transposed else instruction.k
    possible = [block_k for block_k in range(least, K_TILE + 1, least) if K_TILE % block_k == 0]
    if pin.value in possible:
        return pin.value
    if pin.value % instruction.k:
        why = f"is not a multiple of {instruction.k}, the K of the {instruction.shape()} instruction that '{name}' uses"
    else:
        why = f"does not divide a K tile of {K_TILE} into parts that '{name}' can decode"
    below = [block_k for block_k in possible if block_k < pin.value]
    above = [block_k for block_k in possible if block_k > pin.value]
    nearest = " or ".join(map(str, below[-1:] + above[:1]))
    raise error(f"block_k = {pin.value} {why} on {target}", f"use {nearest}, or remove the pin", pin.span)
