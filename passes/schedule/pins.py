"""Which of the tensor-core kernel's tilings meet a spec's pins, and which pins give way."""

from __future__ import annotations

from garrison_dsl.errors import error
from garrison_dsl.ir.expr import constant, op
from garrison_dsl.ir.kernels import Pin
from garrison_dsl.passes.schedule.resources import cores_of
from garrison_dsl.plan.packing import K_TILE
from garrison_dsl.plan.results import Packed
from garrison_dsl.plan.tiling import WARP, WARPGROUP, Tiling

STAGES = range(2, 33)
_WIDE_THREADS = {groups * WARPGROUP + warps * WARP for groups in (2, 4) for warps in (1, 2, 4)}


def meeting_pins(
    plan: Packed, fit: list[Tiling], dropped: list[tuple[Tiling, str]], pins: dict[str, Pin]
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
            k_tiles = constant(op("cdiv", plan.gemms[0].axis.extent, K_TILE), plan.request.sizes)
            if name == "split_k" and pin.value > 1 and plan.gemms[0].span:
                raise error(f"{where} sums over a segment, which stream-K cannot divide", "remove the pin", pin.span)
            if name == "split_k" and pin.value > k_tiles:
                message = f"split_k = {pin.value} is more than the {k_tiles} K tiles of {K_TILE} in the sum of {where}"
                raise error(message, f"use at most {k_tiles}, or remove the pin", pin.span)
            continue
        possible = sorted({getattr(tiling, name) for tiling in fit})
        dropped = [(tiling, why) for tiling, why in dropped if meets(tiling, name, pin.value)]
        if not any(meets(tiling, name, pin.value) for tiling in fit):
            message = f"{name} = {pin.value} cannot be met by {where}" + (f" ({dropped[0][1]})" if dropped else "")
            raise error(message, f"use one of {', '.join(map(str, possible))}, or remove the pin", pin.span)
        fit = [tiling for tiling in fit if meets(tiling, name, pin.value)]
    return fit


def meets(tiling: Tiling, name: str, value: int) -> bool:
    """A pin of `threads` may leave out the warps that only tcgen05 has, so that one pin can serve every target."""
    if name == "threads" and tiling.family == "tcgen05" and value - tiling.consumers in (WARP, 2 * WARP, WARPGROUP):
        return True
    return getattr(tiling, name) == value


def yielding_pins(plan: Packed) -> list[str]:
    """Those that are set aside if they cannot be met, because specs of the first release may have them.

    Its SM100 kernel had wider tiles, and its stages were smaller where tiles are now padded.
    """
    values, names = {name: pin.value for name, pin in plan.request.pins.items()}, []
    is_wide = values.get("block_n", 256) in (256, 512) and values.get("threads", 5 * WARPGROUP) in _WIDE_THREADS
    if is_wide and cores_of(plan).instruction.uses_tensor_memory:
        names += ["block_n", "threads"]
    is_padded = any(
        each.padded or (each.swizzled and recipe.field_bytes) for each, recipe in zip(plan.packings, plan.recipes)
    )
    if is_padded and values.get("stages") in STAGES:
        names.append("stages")
    return [name for name in names if name in values]
