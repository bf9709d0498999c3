"""Choose between Metal's GEMV and its simdgroup GEMM, by how many rows meet each matrix and by the pins."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from garrison_dsl.errors import Error, error
from garrison_dsl.hardware.targets import Target
from garrison_dsl.ir.kernels import Pin
from garrison_dsl.passes.schedule.planner import Planner, with_tiling
from garrison_dsl.passes.schedule.rows import rows_per_matrix, why_by_rows
from garrison_dsl.plan.float32 import (
    SIMDGROUP_LONGEST_BLOCK_K,
    SIMDGROUP_SIDE,
    gemv_columns,
    is_gemv,
    simdgroup_floats,
    simdgroup_share,
)
from garrison_dsl.plan.results import Packed, Rejection, Scheduled
from garrison_dsl.plan.tiling import WARP, Tiling

GEMM_TILING = Tiling(block_m=32, block_n=64, block_k=32, consumers=128)
GEMV_TILING = Tiling(block_m=4, block_n=16, block_k=256, consumers=128)
GRADIENT_GEMV_TILING = Tiling(block_m=4, block_n=32, block_k=128, consumers=128)  # a lane's runs lie across columns
MOST_GEMV_ROWS = 8
MOST_VALUES = 64  # that a thread keeps in one array


@dataclass(frozen=True)
class _Fault:
    why: str
    settings: tuple[str, ...]  # that could be to blame, likeliest first


class MetalPlanner(Planner):
    summary = "operands are read as stored, decoded to float32 and multiplied in one kernel"

    def candidates(self, plan: Packed) -> Scheduled:
        return with_tiling(plan, GEMM_TILING)

    def choose(self, plan: Scheduled) -> Scheduled:
        tiling, dropped = _choose(plan, plan.request.pins)
        return replace(plan, tiling=tiling, dropped=dropped)

    def template(self, tiling: Tiling) -> str:
        return "metal.gemv" if is_gemv(tiling) else "metal.simdgroup"

    def instruction(self, plan: Scheduled) -> str:
        if is_gemv(plan.tiling):
            return "GEMV: float32 multiply-add, then simd_sum"
        return "GEMM: simdgroup_multiply_accumulate on 8 x 8 float32 matrices"


def _choose(plan: Packed, pins: dict[str, Pin]) -> tuple[Tiling, tuple[Rejection, ...]]:
    """The tiling for the expected sizes, and what was not taken."""
    rows = rows_per_matrix(plan)
    for_few = GRADIENT_GEMV_TILING if any(b.along == plan.column for b in plan.b_operands) else GEMV_TILING
    defaults = (for_few, GEMM_TILING) if rows <= MOST_GEMV_ROWS else (GEMM_TILING, for_few)
    values: dict[str, Any] = {"consumers" if name == "threads" else name: pin.value for name, pin in pins.items()}
    fit: list[Tiling] = []
    faults: dict[Tiling, _Fault] = {}
    for default in defaults:
        tiling = replace(default, **values)
        if fault := next(_faults(tiling, is_gemv(default), plan.request.target), None):
            faults[default] = fault
        else:
            fit.append(tiling)
    if not fit:
        raise _unmet(plan, pins, faults)
    by_rows = why_by_rows(rows, MOST_GEMV_ROWS)
    (other,) = (default for default in defaults if is_gemv(default) != is_gemv(fit[0]))
    return fit[0], (Rejection(_name(other), faults[other].why if other in faults else by_rows),)


def _name(tiling: Tiling) -> str:
    return "GEMV" if is_gemv(tiling) else "GEMM"


def _unmet(plan: Packed, pins: dict[str, Pin], faults: dict[Tiling, _Fault]) -> Error:
    if "block_m" in pins:  # it names the kernel
        faults = {
            each: fault for each, fault in faults.items() if is_gemv(each) == (pins["block_m"].value < SIMDGROUP_SIDE)
        }
    blamed = [name for each in sorted(faults, key=is_gemv) for name in faults[each].settings if name in pins]
    pin = pins[blamed[0]] if blamed else next(iter(pins.values()), None)
    reasons = "; ".join(f"{_name(each)}: {faults[each].why}" for each in sorted(faults, key=is_gemv))
    where = f"'{plan.request.kernel.name}' on {plan.request.target.name}"
    if pin is None:
        return error(f"no tiling of {where} fits ({reasons})", "use another target")
    message = f"{pin.setting} = {pin.value} cannot be met by {where} ({reasons})"
    return error(message, "change or remove the pin", pin.span)


def _faults(tiling: Tiling, as_gemv: bool, target: Target) -> Iterator[_Fault]:
    """Why the kernel cannot run this tiling. Only the first fault counts, as each test relies on those before it."""
    if is_gemv(tiling) != as_gemv:
        yield _Fault(f"block_m is pinned to {tiling.block_m}, and below {SIMDGROUP_SIDE} means the GEMV", ("block_m",))
    for setting in ("stages", "split_k"):
        if getattr(tiling, setting) != 1:
            yield _Fault(f"needs {setting} = 1", (setting,))
    if tiling.threads % WARP or tiling.threads > target.threads:
        yield _Fault(f"needs whole simdgroups of {WARP} threads, up to {target.threads}", ("threads",))
    yield from _gemv_faults(tiling) if as_gemv else _gemm_faults(tiling, target)


def _gemv_faults(tiling: Tiling) -> Iterator[_Fault]:
    groups, width, length = tiling.threads // WARP, gemv_columns(tiling), tiling.block_k // WARP
    if tiling.block_k % WARP:
        yield _Fault(f"needs a block_k that its {WARP} lanes divide", ("block_k",))
    if tiling.block_n % groups:
        yield _Fault(f"needs a block_n that its {groups} simdgroups divide", ("block_n", "threads"))
    if tiling.block_m * width > WARP:
        why = f"a simdgroup would have {tiling.block_m * width} outputs for its {WARP} lanes"
        yield _Fault(why, ("block_n", "block_m", "threads"))
    if width * length > MOST_VALUES:
        why = f"registers: a thread would hold {width * length} decoded values, and can hold {MOST_VALUES}"
        yield _Fault(why, ("block_k", "block_n", "threads"))


def _gemm_faults(tiling: Tiling, target: Target) -> Iterator[_Fault]:
    for setting in ("block_m", "block_n", "block_k"):
        if getattr(tiling, setting) % SIMDGROUP_SIDE:
            yield _Fault(f"needs a {setting} that is a multiple of {SIMDGROUP_SIDE}, the side of a matrix", (setting,))
    # TileLang pads each array by 16 bytes.
    if (size := 4 * simdgroup_floats(tiling) + 16) > target.shared_bytes:
        largest = sorted(("block_m", "block_n", "block_k"), key=lambda setting: -getattr(tiling, setting))
        yield _Fault(f"shared memory: needs {size} bytes, and a threadgroup has {target.shared_bytes}", tuple(largest))
    if tiling.block_k > SIMDGROUP_LONGEST_BLOCK_K:
        yield _Fault(f"needs a block_k of at most {SIMDGROUP_LONGEST_BLOCK_K} to keep the error bound", ("block_k",))
    if simdgroup_share(tiling) is None:
        why = f"{tiling.threads // WARP} simdgroups cannot share a {tiling.block_m} x {tiling.block_n} tile evenly"
        yield _Fault(why, ("threads", "block_n", "block_m"))
    if (accumulators := tiling.block_m * tiling.block_n // tiling.threads) > MOST_VALUES:
        why = f"registers: a thread would hold {accumulators} accumulators, and can hold {MOST_VALUES}"
        yield _Fault(why, ("threads", "block_n", "block_m"))
