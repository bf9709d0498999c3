"""List the tilings, drop the unfit ones with a reason each, and rank the rest by their estimated time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from garrison_dsl.errors import error
from garrison_dsl.hardware.instructions import Instruction
from garrison_dsl.hardware.targets import KIB, Target
from garrison_dsl.ir.expr import Expr, constant, op
from garrison_dsl.ir.kernels import Pin
from garrison_dsl.ir.packing import BLOB_DEPTH, BLOB_ROWS, HALF_DEPTH
from garrison_dsl.ir.plan import Packed, Rejection, Scheduled, Tuned, extend, product
from garrison_dsl.ir.tiling import Estimate, Tiling
from garrison_dsl.passes.costs import Problem, estimate
from garrison_dsl.passes.decoders import count_steps
from garrison_dsl.templates import general
from garrison_dsl.templates.tuned.kernel import consumer_registers, launch_registers
from garrison_dsl.templates.tuned.producer import working_warps
from garrison_dsl.templates.tuned.promotion import parts_of
from garrison_dsl.templates.tuned.shared import TENSOR_COLUMNS, SharedMemory, fused_encoding, tensor_columns

CPU_TILING = Tiling(block_m=96, block_n=64, block_k=512, consumers=1)
GENERAL_TILING = Tiling(block_m=32, block_n=32, block_k=64, consumers=128)
BLOCK_MS = (8, 16, 32, 64, 128, 256)
SPLITS = (1, 2, 3, 4, 6, 8, 16)
MOST_STAGES, SPARE_REGISTERS = 8, 28
FEWEST_STAGES, QUEUE_US = 4, 0.9  # beyond the fewest, as many stages as DRAM fills in this time


def run(plan: Packed) -> Scheduled:
    pins = _pins(plan)
    if plan.tuned is None:
        tiling, dropped = _general(plan, pins) if plan.path == "general" else (CPU_TILING, ())
        unsized = extend(plan, Scheduled, tiling=tiling, candidates=(), ranking=(), dropped=dropped)
        return for_sizes(unsized, plan.request.expected_sizes)
    fit, dropped = _fitting_tilings(plan, plan.tuned, pins)
    unranked = extend(plan, Scheduled, tiling=fit[0], candidates=tuple(fit), ranking=(), dropped=dropped)
    return for_sizes(unranked, plan.request.expected_sizes)


def for_sizes(plan: Scheduled, sizes: Mapping[str, int]) -> Scheduled:
    """The same candidates, ranked for other dynamic sizes."""
    plan = replace(plan, request=replace(plan.request, expected_sizes=sizes))
    if plan.path == "metal":
        from garrison_dsl.passes import metal_schedule

        tiling, dropped = metal_schedule.choose(plan, _pins(plan), sizes)
        return replace(plan, tiling=tiling, dropped=dropped)
    if plan.tuned is None:
        return plan
    pin, problem = _pins(plan).get("split_k"), problem_of(plan, plan.tuned)
    ranking = _rank(
        problem, plan.candidates, (pin.value,) if pin else SPLITS, plan.tuned.instructions, plan.request.target
    )
    return replace(plan, tiling=ranking[0][0], ranking=ranking)


def verify(plan: Scheduled) -> None:
    if plan.tuned:
        assert all(getattr(plan.tiling, name) == pin.value for name, pin in _pins(plan).items())
        assert plan.tiling.stages >= 2 and plan.tiling.blocks >= 1


def describe(plan: Scheduled) -> list[str]:
    lines = [f"tiling: {plan.tiling}"] if plan.gemms else ["no sum to tile"]
    lines += [f"  {time.microseconds:8.1f} us, limited by {time.limit}: {tiling}" for tiling, time in plan.ranking[:5]]
    examples = {rejection.why.split(":")[0]: rejection for rejection in reversed(plan.dropped)}
    lines += [f"dropped {len(plan.dropped)}, such as:"] if plan.dropped else []
    return lines + [f"  {rejection.what}: {rejection.why}" for rejection in examples.values()]


def _fitting_tilings(plan: Packed, tuned: Tuned, pins: dict[str, Pin]) -> tuple[list[Tiling], tuple[Rejection, ...]]:
    target, encoding = plan.request.target, fused_encoding(plan)
    fit, dropped = [], []
    for tiling in _candidates(plan, tuned, _block_k(plan, tuned, pins.get("block_k"))):
        room = target.shared_bytes // tiling.resident - KIB
        one, two = (SharedMemory.of(plan, tuned, replace(tiling, stages=n), encoding is not None).total for n in (1, 2))
        stages = max(
            min((room - one) // (two - one) + 1, _useful_stages(plan, tiling)) // tiling.teams * tiling.teams, 2
        )
        stages = pins["stages"].value if "stages" in pins else stages
        needed, available = _registers(plan, tuned, tiling), consumer_registers(target, tuned, tiling)
        tiling, size, why = replace(tiling, stages=stages), one + (stages - 1) * (two - one), None
        if size > room:
            why = f"shared memory: needs {size} bytes, and a block has {room}"
        elif needed > available:
            why = f"registers: needs about {needed}, and a thread has {available}"
        elif (widest := _widest_instruction(plan, tuned, tiling)) > launch_registers(target, tiling):
            why = f"registers: one instruction needs {widest}, and a thread starts with {launch_registers(target, tiling)}"
        elif tiling.family == "tcgen05" and (columns := tensor_columns(plan, tiling)[1]) > TENSOR_COLUMNS:
            why = f"tensor memory: needs {columns} columns, and a block has {TENSOR_COLUMNS}"
        elif not 2 <= stages <= 32:
            why = "stages: the ring needs 2 to 32"
        elif tiling.teams > 1 and (stages % tiling.teams or stages < 2 * tiling.teams):
            why = "teams: each needs the same number of stages, and at least two"
        elif encoding and tiling.block_n % constant(encoding.run):
            why = f"output scales: {constant(encoding.run)} columns share one"
        if why:
            dropped.append((tiling, why))
        else:
            fit.append(tiling)
    return _meet_pins(plan, tuned, fit, dropped, pins), tuple(Rejection(str(tiling), why) for tiling, why in dropped)


def _useful_stages(plan: Packed, tiling: Tiling) -> int:
    """With more weights in flight than DRAM's latency calls for, some blocks starve the others and all end late."""
    target = plan.request.target
    in_flight = tiling.resident * tiling.block_n // BLOB_ROWS * sum(packing.blob_bytes for packing in plan.packings)
    enough = FEWEST_STAGES + int(QUEUE_US * target.dram_bytes_per_us / target.processors / in_flight)
    return max(min(enough, MOST_STAGES) if tiling.block_m <= 64 else MOST_STAGES, 3 * tiling.teams)


@lru_cache(maxsize=512)
def _rank(
    problem: Problem, fit: tuple[Tiling, ...], splits: tuple[int, ...], offered: tuple[Instruction, ...], target: Target
) -> tuple[tuple[Tiling, Estimate], ...]:
    instructions: dict[str | None, Instruction] = {instruction.family: instruction for instruction in offered}
    ranking = []
    for tiling in fit:
        tiles, seen = problem.tiles(tiling), set()
        if tiling.block_m >= 4 * max(problem.rows, 4) and any(other.block_m < tiling.block_m for other in fit):
            continue
        for split_k in splits:
            launch = launched(problem, tiling, split_k, target)
            outcome = min(launch.blocks, tiles % launch.blocks * split_k), split_k > 1 and problem.deals_runs
            if outcome not in seen and (split_k <= problem.steps or len(splits) == 1):
                seen.add(outcome)
                ranking.append((launch, estimate(problem, launch, instructions[tiling.family], target)))
    return tuple(sorted(ranking, key=lambda entry: entry[1].microseconds))


def launched(problem: Problem, tiling: Tiling, split_k: int, target: Target) -> Tiling:
    # Routing data can make more tiles than expected, so such kernels get every block that fits.
    wanted = math.inf if problem.depends_on_data else problem.tiles(tiling) * split_k
    return replace(tiling, split_k=split_k, blocks=int(min(target.processors * tiling.resident, wanted)))


def problem_of(plan: Packed, tuned: Tuned, least: bool = False) -> Problem:
    """Rows are rounded up, so that nearby sizes share one ranking; `least` errs on the low side instead."""

    def expected(expr: Expr) -> int:
        return max(constant(expr, plan.request.expected_sizes), 1)

    rows, matrices = expected(plan.row_count), tuned.matrices
    used = expected(product(*(axis.extent for axis in plan.rows[: matrices.batch_axes])))
    each = -(-rows // used)
    if matrices.groups:
        used = max(round(matrices.count * (1 - (1 - 1 / matrices.count) ** rows)), 1)
        each = min(rows, math.ceil(rows / used + math.sqrt(rows / used)))  # with room for an uneven spread
        used, each = (max(used // 2, 1), max(rows // matrices.count // 2, 1)) if least else (used, each)
    grid = 1 if least else min(max(8, 1 << each.bit_length() >> 2), 128)
    both_scaled = bool(plan.recipes[0].scales) and tuned.source.scale is not None
    per_promotion = 1 + both_scaled / (1 + plan.recipes[0].shares_scales) + 2 * tuned.instruction.sums_integers
    decode_steps = sum((recipe.steps + 3 * tuned.transposed) * len(recipe.registers) for recipe in plan.recipes)
    table_steps = sum(count_steps(recipe.pairs) - 2 * len(recipe.pairs) for recipe in plan.recipes)
    return Problem(
        matrices=used,
        rows=-(-each // grid) * grid,
        columns=expected(plan.column.extent),
        steps=expected(op("cdiv", plan.gemms[0].axis.extent, BLOB_DEPTH)),
        sums=len(plan.gemms),
        blob_bytes=sum(packing.blob_bytes for packing in plan.packings),
        decode_steps=decode_steps - table_steps,
        table_steps=table_steps,
        promote_steps=per_promotion * BLOB_DEPTH / tuned.promotion if tuned.promotion else 0,
        row_scales=0 if tuned.source.scale is None else BLOB_DEPTH // tuned.source.scale_grain,
        deals_runs=matrices.kind == "routed",
        depends_on_data=bool(matrices.groups),
    )


def _candidates(plan: Packed, tuned: Tuned, block_k: int) -> Iterator[Tiling]:
    target = plan.request.target
    uses_tensor_memory = tuned.instruction.family == "tcgen05"
    all_reps, block_ms = (2,) if tuned.transposed or uses_tensor_memory else (1, 2), BLOCK_MS[uses_tensor_memory:]
    one_table = len({recipe.pairs for recipe in plan.recipes}) == 1 and bool(plan.recipes[0].pairs)
    tables = (False, True) if one_table else (False,)
    for instruction, block_m, groups, reps in itertools.product(tuned.instructions, block_ms, (1, 2, 4), all_reps):
        producers = 32 * working_warps(target, tuned, block_m)
        # More warps hide more latency. They come from other blocks, or from teams within one.
        crowds = [(1, 1)]
        if not uses_tensor_memory:
            crowds += [(resident, 1) for resident in (2, 3, 4)]
            crowds += [(1, teams) for teams in (2, 4) if groups * teams <= 4 and reps == all_reps[0]]
        for (resident, teams), pair_table in itertools.product(crowds, tables):
            shape = block_m, BLOB_ROWS * groups * reps, block_k
            tiling = Tiling(*shape, 128 * groups * teams, 2, producers, instruction.family, resident, pair_table, teams)
            # Registers move between whole warpgroups only.
            cramped = target.moves_registers and _registers(plan, tuned, tiling) > consumer_registers(
                target, tuned, tiling
            )
            tiling = replace(tiling, producers=128) if cramped else tiling
            if tiling.threads * resident <= target.threads:
                yield tiling


def _block_k(plan: Packed, tuned: Tuned, pin: Pin | None) -> int:
    """How much of the sum is decoded at a time. A stage always holds a blob's whole depth."""
    instruction, name, target = tuned.instruction, plan.request.kernel.name, plan.request.target.name
    step = HALF_DEPTH if tuned.transposed else instruction.k
    possible = [depth for depth in range(step, BLOB_DEPTH + 1, step) if BLOB_DEPTH % depth == 0]
    if pin is None or pin.value in possible:
        return pin.value if pin else HALF_DEPTH
    if pin.value % instruction.k:
        why = f"is not a multiple of {instruction.k}, the K of the {instruction.shape()} instruction that '{name}' uses"
    else:
        why = f"does not divide a stage of {BLOB_DEPTH} into parts that '{name}' can decode"
    below, above = (
        [depth for depth in possible if depth < pin.value],
        [depth for depth in possible if depth > pin.value],
    )
    nearest = " or ".join(map(str, below[-1:] + above[:1]))
    raise error(f"block_k = {pin.value} {why} on {target}", f"use {nearest}, or remove the pin", pin.span)


def _registers(plan: Packed, tuned: Tuned, tiling: Tiling) -> int:
    tiles, bits = len(plan.gemms) * tiling.reps, tuned.instruction.bits
    sums, halves = tiles * tiling.block_m // 2, 2 if tiling.family == "wgmma" or tuned.promotion else 1
    if parts := parts_of(plan, tuned, tiling):
        return sums + parts.registers + parts.sets * 2 * bits + SPARE_REGISTERS - 4 * (sums == 128)
    sums *= 2 if tuned.promotion else 1
    decoding = max(recipe.bits + 2 * len(recipe.streams) + 6 * (recipe.kind == "table") for recipe in plan.recipes)
    # ptxas loads the rows of several mma.sync ahead, and spills to do so.
    row_fragments = (28 if tiling.block_m > 32 else 14) * (tiling.family == "mma" and tiling.block_m >= 32)
    scales = 4 * (BLOB_DEPTH // tuned.promotion - 1) if tuned.promotion and tiling.family == "mma" else 0
    return sums + scales + row_fragments + tiles * bits * halves + min(decoding, 12) + SPARE_REGISTERS


def _widest_instruction(plan: Packed, tuned: Tuned, tiling: Tiling) -> int:
    """ptxas fits each wgmma into the registers of the launch, however many the consumers claim later."""
    parts = parts_of(plan, tuned, tiling)
    return ((parts.rows if parts else tiling.block_m) // 2 + 32) * (tiling.family == "wgmma")


def _pins(plan: Packed) -> dict[str, Pin]:
    target, pins = plan.request.target, plan.request.kernel.pins
    return {pin.setting: pin for name in (target.backend, target.name) for pin in pins if pin.target == name}


def _meet_pins(
    plan: Packed, tuned: Tuned, fit: list[Tiling], dropped: list[tuple[Tiling, str]], pins: dict[str, Pin]
) -> list[Tiling]:
    where = f"'{plan.request.kernel.name}' on {plan.request.target.name}"
    if not fit:
        why = dropped[0][1]
        raise error(
            f"no tiling of {where} fits: {why}",
            "change or remove the pin",
            pins["stages"].span if "stages" in pins else None,
        )
    for name, pin in pins.items():
        if name in ("stages", "split_k"):
            steps = constant(op("cdiv", plan.gemms[0].axis.extent, BLOB_DEPTH))
            if name == "split_k" and pin.value > steps:
                message = f"split_k = {pin.value} is more than the {steps} steps of {BLOB_DEPTH} in the sum of {where}"
                raise error(message, f"use at most {steps}, or remove the pin", pin.span)
            continue
        possible = sorted({getattr(tiling, name) for tiling in fit})
        dropped = [(tiling, why) for tiling, why in dropped if getattr(tiling, name) == pin.value]
        if pin.value not in possible:
            message = f"{name} = {pin.value} cannot be met by {where}" + (f" ({dropped[0][1]})" if dropped else "")
            raise error(message, f"use one of {', '.join(map(str, possible))}, or remove the pin", pin.span)
        fit = [tiling for tiling in fit if getattr(tiling, name) == pin.value]
    return fit


def _general(plan: Packed, pins: dict[str, Pin]) -> tuple[Tiling, tuple[Rejection, ...]]:
    """Pins that are meant for the tuned kernel do not stop a call whose weights are not prepared yet."""
    values: dict[str, Any] = {"consumers" if name == "threads" else name: pin.value for name, pin in pins.items()}
    tiling = replace(GENERAL_TILING, **values)
    threads, block_m, block_n, block_k = tiling.threads, tiling.block_m, tiling.block_n, tiling.block_k
    rules = {
        "one stage and no split": (tiling.stages, tiling.split_k) == (1, 1),
        "32 to 1024 threads, in whole warps": threads % 32 == 0 and threads <= 1024,
        "tiles that its threads divide evenly": not (
            block_m * general.THREAD_COLUMNS % threads
            or block_n % general.THREAD_COLUMNS
            or block_m * block_k % threads
            or block_n * block_k % threads
        ),
        "a block_k of 16 to 256": 16 <= block_k <= 256,
        "at most 64 sums a thread": block_m * block_n * len(plan.gemms) <= 64 * threads,
        "tiles that fit shared memory": general.shared_bytes(tiling) <= plan.request.target.shared_bytes - KIB,
    }
    broken = next((rule for rule, holds in rules.items() if not holds), None)
    if broken is None:
        return tiling, ()
    if not plan.request.prepared:
        return GENERAL_TILING, (Rejection(f"the pinned {tiling}", f"the general kernel needs {broken}"),)
    message = f"the pins cannot be met: '{plan.request.kernel.name}' takes the general kernel, which needs {broken}"
    raise error(
        message,
        "change or remove the pins; `garrison explain` says why that kernel is used",
        next(iter(pins.values())).span,
    )
