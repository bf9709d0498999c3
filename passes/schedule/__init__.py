"""List the tilings, drop the unfit ones with a reason each, and rank the rest by their estimated time."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

from garrison_dsl.hardware.instructions import Instruction
from garrison_dsl.hardware.targets import Target
from garrison_dsl.ir.expr import Expr, constant, op, product
from garrison_dsl.ir.kernels import Pin
from garrison_dsl.passes.schedule.costs import Problem, estimate
from garrison_dsl.passes.schedule.cuda import general_tiling, tuned_tilings
from garrison_dsl.passes.unpack.decoders import count_steps
from garrison_dsl.plan.packing import K_TILE
from garrison_dsl.plan.results import Packed, Scheduled, TensorCores, extend
from garrison_dsl.plan.tiling import Estimate, Tiling

CPU_TILING = Tiling(block_m=96, block_n=64, block_k=512, consumers=1)
SPLITS = (1, 2, 3, 4, 6, 8, 16)


def run(plan: Packed) -> Scheduled:
    pins = _pins(plan)
    if plan.tensor_cores is None:
        tiling, dropped = general_tiling(plan, pins) if plan.path == "simt" else (CPU_TILING, ())
        unsized = extend(plan, Scheduled, tiling=tiling, candidates=(), ranking=(), dropped=dropped)
        return for_sizes(unsized, plan.request.expected_sizes)
    fit, dropped = tuned_tilings(plan, plan.tensor_cores, pins)
    unranked = extend(plan, Scheduled, tiling=fit[0], candidates=tuple(fit), ranking=(), dropped=dropped)
    return for_sizes(unranked, plan.request.expected_sizes)


def for_sizes(plan: Scheduled, sizes: Mapping[str, int]) -> Scheduled:
    """The same candidates, ranked for other dynamic sizes."""
    plan = replace(plan, request=replace(plan.request, expected_sizes=sizes))
    if plan.path == "metal":
        from garrison_dsl.passes.schedule import metal as metal_schedule

        tiling, dropped = metal_schedule.choose(plan, _pins(plan), sizes)
        return replace(plan, tiling=tiling, dropped=dropped)
    if plan.tensor_cores is None:
        return plan
    pin, problem = _pins(plan).get("split_k"), problem_of(plan, plan.tensor_cores)
    ranking = _rank(
        problem, plan.candidates, (pin.value,) if pin else SPLITS, plan.tensor_cores.instructions, plan.request.target
    )
    return replace(plan, tiling=ranking[0][0], ranking=ranking)


def verify(plan: Scheduled) -> None:
    if plan.tensor_cores:
        assert all(getattr(plan.tiling, name) == pin.value for name, pin in _pins(plan).items())
        assert plan.tiling.stages >= 2 and plan.tiling.ctas >= 1


def describe(plan: Scheduled) -> list[str]:
    lines = [f"tiling: {plan.tiling}"] if plan.gemms else ["no sum to tile"]
    lines += [f"  {time.microseconds:8.1f} us, limited by {time.limit}: {tiling}" for tiling, time in plan.ranking[:5]]
    examples = {rejection.why.split(":")[0]: rejection for rejection in reversed(plan.dropped)}
    lines += [f"dropped {len(plan.dropped)}, such as:"] if plan.dropped else []
    return lines + [f"  {rejection.what}: {rejection.why}" for rejection in examples.values()]


@lru_cache(maxsize=512)
def _rank(
    problem: Problem, fit: tuple[Tiling, ...], splits: tuple[int, ...], offered: tuple[Instruction, ...], target: Target
) -> tuple[tuple[Tiling, Estimate], ...]:
    instructions: dict[str | None, Instruction] = {instruction.family: instruction for instruction in offered}
    ranking, lowest = [], min(tiling.block_m for tiling in fit)
    for tiling in fit:
        tiles, seen = problem.tiles(tiling), set()
        if tiling.block_m > lowest and tiling.block_m >= 4 * max(problem.rows + 2 * problem.spread, 4):
            continue
        for split_k in splits:
            launch = launched(problem, tiling, split_k, target)
            outcome = min(launch.ctas, tiles % launch.ctas * split_k), split_k > 1 and problem.deals_runs
            if outcome not in seen and (split_k <= problem.steps or len(splits) == 1):
                seen.add(outcome)
                ranking.append((launch, estimate(problem, launch, instructions[tiling.family], target)))
    return tuple(sorted(ranking, key=lambda entry: entry[1].microseconds))


def launched(problem: Problem, tiling: Tiling, split_k: int, target: Target) -> Tiling:
    # Routing data can make more tiles than expected, so such kernels get every block that fits.
    wanted = math.inf if problem.depends_on_data else problem.tiles(tiling) * split_k
    return replace(tiling, split_k=split_k, ctas=int(min(target.sm_count * tiling.ctas_per_sm, wanted)))


def problem_of(plan: Packed, tuned: TensorCores, least: bool = False) -> Problem:
    """Rows are rounded up, so that nearby sizes share one ranking; `least` errs on the low side instead."""

    def expected(expr: Expr) -> int:
        return max(constant(expr, plan.request.expected_sizes), 1)

    rows, matrices = expected(plan.row_count), tuned.matrices
    if matrices.groups:
        used, each, spread = _grouped_rows(rows, matrices.count, least)
    else:
        used, spread = expected(product(*(axis.extent for axis in plan.rows[: matrices.batch_axes]))), 0.0
        each = -(-rows // used)
        each = each if least else _round_up(each, bits=2, finest=8)
    both_scaled = bool(plan.recipes[0].scales) and tuned.source.scale is not None
    per_promotion = 1 + both_scaled / (1 + plan.recipes[0].shares_scales) + 2 * tuned.instruction.sums_integers
    decode_steps = sum((recipe.steps + 3 * tuned.transposed) * len(recipe.registers) for recipe in plan.recipes)
    table_steps = sum(count_steps(r.pairs) - count_steps(r.nibbles) - 2 * len(r.pairs) for r in plan.recipes)
    return Problem(
        matrices=used,
        rows=each,
        spread=spread,
        columns=expected(plan.column.extent),
        steps=expected(op("cdiv", plan.gemms[0].axis.extent, K_TILE)),
        sums=len(plan.gemms),
        packed_tile_bytes=sum(packing.packed_tile_bytes for packing in plan.packings),
        decode_steps=decode_steps - table_steps,
        table_steps=table_steps,
        promote_steps=per_promotion * K_TILE / tuned.promotion if tuned.promotion else 0,
        row_scales=0 if tuned.source.scale is None else K_TILE // tuned.source.scale_group_size,
        deals_runs=matrices.kind == "gathered",
        depends_on_data=bool(matrices.groups),
    )


def _grouped_rows(rows: int, count: int, least: bool) -> tuple[int, int, float]:
    """If each row picks its matrix at random: how many get any, and the mean and deviation of their rows."""
    used = max(round(count * (1 - (1 - 1 / count) ** rows)), 1)
    if least:
        return max(used // 2, 1), max(rows // count // 2, 1), 0.0
    each = _round_up(round(rows / used), bits=4, finest=1)
    return used, each, math.sqrt(each * (1 - 1 / used))


def _round_up(rows: int, bits: int, finest: int) -> int:
    """To that many leading bits, in steps of `finest` to 128."""
    grid = min(max(1 << rows.bit_length() >> bits, finest), 128)
    return -(-rows // grid) * grid


def _pins(plan: Packed) -> dict[str, Pin]:
    target, pins = plan.request.target, plan.request.kernel.pins
    return {pin.setting: pin for name in (target.backend, target.name) for pin in pins if pin.target == name}
