"""For `schedule`: the tilings that fit a CUDA target and meet the pins, and why each other one does not."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from garrison_dsl.errors import error
from garrison_dsl.hardware.targets import KIB
from garrison_dsl.ir.expr import constant, op
from garrison_dsl.ir.kernels import Pin
from garrison_dsl.plan.packing import HALF_K_TILE, K_TILE, PACKED_ROWS
from garrison_dsl.plan.results import Packed, Rejection, TensorCores
from garrison_dsl.plan.tiling import Tiling
from garrison_dsl.templates import general
from garrison_dsl.templates.tuned.producer import working_warps
from garrison_dsl.templates.tuned.registers import (
    consumer_registers,
    launch_registers,
    needed_registers,
    widest_instruction,
)
from garrison_dsl.templates.tuned.shared import TENSOR_COLUMNS, SharedMemory, fused_encoding, tensor_columns

GENERAL_TILING = Tiling(block_m=32, block_n=32, block_k=64, consumers=128)
BLOCK_MS = (8, 16, 32, 64, 128, 256)
MOST_STAGES = 8
FEWEST_STAGES, QUEUE_US = 4, 0.9  # beyond the fewest, as many stages as DRAM fills in this time


def tuned_tilings(plan: Packed, tuned: TensorCores, pins: dict[str, Pin]) -> tuple[list[Tiling], tuple[Rejection, ...]]:
    target, encoding = plan.request.target, fused_encoding(plan)
    fit, dropped = [], []
    for tiling in _candidates(plan, tuned, _block_k(plan, tuned, pins.get("block_k"))):
        room = target.shared_bytes // tiling.ctas_per_sm - KIB
        one, two = (SharedMemory.of(plan, tuned, replace(tiling, stages=n), encoding is not None).total for n in (1, 2))
        stages = max(
            min((room - one) // (two - one) + 1, _useful_stages(plan, tiling)) // tiling.k_slices * tiling.k_slices, 2
        )
        stages = pins["stages"].value if "stages" in pins else stages
        needed, available = needed_registers(plan, tuned, tiling), consumer_registers(target, tuned, tiling)
        tiling, size, why = replace(tiling, stages=stages), one + (stages - 1) * (two - one), None
        if size > room:
            why = f"shared memory: needs {size} bytes, and a block has {room}"
        elif needed > available:
            why = f"registers: needs about {needed}, and a thread has {available}"
        elif (widest := widest_instruction(plan, tuned, tiling)) > (at_launch := launch_registers(target, tiling)):
            why = f"registers: one instruction needs {widest}, and a thread starts with {at_launch}"
        elif tiling.family == "tcgen05" and (columns := tensor_columns(plan, tiling)[1]) > TENSOR_COLUMNS:
            why = f"tensor memory: needs {columns} columns, and a block has {TENSOR_COLUMNS}"
        elif not 2 <= stages <= 32:
            why = "stages: the ring needs 2 to 32"
        elif tiling.k_slices > 1 and (stages % tiling.k_slices or stages < 2 * tiling.k_slices):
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
    in_flight = (
        tiling.ctas_per_sm * tiling.block_n // PACKED_ROWS * sum(packing.packed_tile_bytes for packing in plan.packings)
    )
    enough = FEWEST_STAGES + int(QUEUE_US * target.dram_bytes_per_us / target.sm_count / in_flight)
    return max(min(enough, MOST_STAGES) if tiling.block_m <= 64 else MOST_STAGES, 3 * tiling.k_slices)


def _candidates(plan: Packed, tuned: TensorCores, block_k: int) -> Iterator[Tiling]:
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
            crowds += [(1, teams) for teams in (2, 3, 4) if groups * teams <= 4 and reps == all_reps[0]]
        for (resident, teams), pair_table in itertools.product(crowds, tables):
            shape = block_m, PACKED_ROWS * groups * reps, block_k
            tiling = Tiling(*shape, 128 * groups * teams, 2, producers, instruction.family, resident, pair_table, teams)
            # Registers move between whole warpgroups only. Three such blocks start with so few that they spill.
            cramped = needed_registers(plan, tuned, tiling) > consumer_registers(target, tuned, tiling)
            tiling = replace(tiling, producers=128) if cramped and target.has_setmaxnreg and resident < 3 else tiling
            if tiling.threads * resident <= target.threads:
                yield tiling


def _block_k(plan: Packed, tuned: TensorCores, pin: Pin | None) -> int:
    """How much of the sum is decoded at a time. A stage always holds a blob's whole depth."""
    instruction, name, target = tuned.instruction, plan.request.kernel.name, plan.request.target.name
    step = HALF_K_TILE if tuned.transposed else instruction.k
    possible = [depth for depth in range(step, K_TILE + 1, step) if K_TILE % depth == 0]
    if pin is None or pin.value in possible:
        return pin.value if pin else HALF_K_TILE
    if pin.value % instruction.k:
        why = f"is not a multiple of {instruction.k}, the K of the {instruction.shape()} instruction that '{name}' uses"
    else:
        why = f"does not divide a stage of {K_TILE} into parts that '{name}' can decode"
    below, above = (
        [depth for depth in possible if depth < pin.value],
        [depth for depth in possible if depth > pin.value],
    )
    nearest = " or ".join(map(str, below[-1:] + above[:1]))
    raise error(f"block_k = {pin.value} {why} on {target}", f"use {nearest}, or remove the pin", pin.span)


def _meet_pins(
    plan: Packed, tuned: TensorCores, fit: list[Tiling], dropped: list[tuple[Tiling, str]], pins: dict[str, Pin]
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
            steps = constant(op("cdiv", plan.gemms[0].axis.extent, K_TILE))
            if name == "split_k" and pin.value > steps:
                message = f"split_k = {pin.value} is more than the {steps} steps of {K_TILE} in the sum of {where}"
                raise error(message, f"use at most {steps}, or remove the pin", pin.span)
            continue
        possible = sorted({getattr(tiling, name) for tiling in fit})
        dropped = [(tiling, why) for tiling, why in dropped if getattr(tiling, name) == pin.value]
        if pin.value not in possible:
            message = f"{name} = {pin.value} cannot be met by {where}" + (f" ({dropped[0][1]})" if dropped else "")
            raise error(message, f"use one of {', '.join(map(str, possible))}, or remove the pin", pin.span)
        fit = [tiling for tiling in fit if getattr(tiling, name) == pin.value]
    return fit


def general_tiling(plan: Packed, pins: dict[str, Pin]) -> tuple[Tiling, tuple[Rejection, ...]]:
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
