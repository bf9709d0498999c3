"""A plan in words: what was chosen, and why nothing faster was."""

from __future__ import annotations

from garrison_dsl.ir.text import show
from garrison_dsl.passes.schedule.bounds import lower_bound
from garrison_dsl.passes.select import describe_carriers, scale_places
from garrison_dsl.passes.unpack import describe_precision, describe_recipe
from garrison_dsl.plan.results import Emitted, TensorCores
from garrison_dsl.templates.tuned.shared import fused_encoding, needs_encoding

_PATHS = {
    "tensor-core": "tuned: prepared weights, decoded in registers, on tensor cores",
    "simt": "general: operands are read in place and multiplied in float32, without tensor cores",
    "cpu": "cpu: operands are read in place and multiplied in float32, on all of torch's threads",
    "metal": "metal: operands are read in place, decoded to float32 and multiplied in one kernel",
    "elementwise": "elementwise: the kernel has no sum",
}
_ROWS = {
    "flat": "all rows meet one matrix",
    "batched": "each batch has its matrix",
    "ragged": "ragged groups, scheduled on the device from their offsets",
    "gathered": "each row names its matrix; blocks sort the rows on the device",
}


def explain(plan: Emitted) -> str:
    request = plan.request
    sizes = ", ".join(f"{name}={size}" for name, size in {**request.expected_sizes, **request.sizes}.items())
    rows = [("path", _PATHS[plan.path])]
    if plan.tensor_cores:
        rows += _tuned(plan, plan.tensor_cores)
    elif plan.gemms:
        rows += [
            ("instruction", _float32_instruction(plan)),
            ("carriers", "row float32, column float32"),
            ("tiling", str(plan.tiling)),
        ]
        rows += [(f"not {each.what}", each.why) for each in plan.dropped]
    rows += [("scale", f"{show(scale)}: {place}") for scale, place in dict.fromkeys(scale_places(plan))]
    if plan.gemms and needs_encoding(plan):
        fused = "encoded in the GEMM's epilogue"
        rows.append(("output", fused if fused_encoding(plan) else f"stored in float32 first: {_why_not_fused(plan)}"))
    rows.append(("launches", ", ".join(program.name for program in plan.programs)))
    rows.append(("error bound", describe_precision(plan.precision)))
    rows += [("rejected", f"{each.what}: {each.why}") for each in plan.rejections]
    head = f"{request.kernel.name} on {request.target.name}" + (f" at {sizes}" if sizes else "")
    return "\n".join([head, *(f"  {label + ':':13}{text}" for label, text in rows)])


def _tuned(plan: Emitted, tuned: TensorCores) -> list[tuple[str, str]]:
    instruction = next(each for each in tuned.instructions if each.family == plan.tiling.family)
    rows = [
        ("instruction", instruction.opcode(plan.tiling.block_m)),
        ("carriers", describe_carriers(instruction)),
        *(("recipe", describe_recipe(recipe) + ", then transposed" * tuned.transposed) for recipe in plan.recipes),
    ]
    if plan.request.trust == "carrier":
        rows.append(("rejected", "the short recipe: some prepared values are outside its range, or are not finite"))
    if not plan.request.may_fold:
        rows.append(("rejected", "recipes that fold scales: those are exact only if the scales lie in a narrow range"))
    if tuned.promotion:
        rows.append(("promotion", f"partial sums join the float32 total every {tuned.promotion} products"))
    if plan.b_operands[0].group_index is not None:
        rows.append(("order", f"sorted by {show(plan.b_operands[0].group_index)}"))
    staged = "; staged first, as they are not stored as aligned runs of the carrier" * bool(tuned.pre_pass)
    rows += [
        ("rows", _ROWS[tuned.matrices.kind] + staged),
        ("tiling", f"{plan.tiling}, on {plan.tiling.ctas} blocks"),
    ]
    (picked, estimate), bound = plan.ranking[0], lower_bound(plan)
    if plan.tiling == picked:
        rows.append(
            ("estimate", f"{estimate.microseconds:.1f} us, limited by {estimate.limit}; best of {len(plan.ranking)}")
        )
    else:
        rows.append(("chosen by", f"a tuning record; the cost model would pick {picked}"))
    distance = f"the estimate is {estimate.microseconds / bound.microseconds:.2f}x that"
    rows.append(("lower bound", f"{bound.microseconds:.1f} us, set by {bound.limit}; {distance}"))
    return rows


def _float32_instruction(plan: Emitted) -> str:
    if plan.path != "metal":
        return "float32 multiply-add"
    from garrison_dsl.passes.schedule import metal as metal_schedule

    return metal_schedule.instruction(plan.tiling)


def _why_not_fused(plan: Emitted) -> str:
    return (
        "elements that share a scale lie in different tiles"
        if plan.tensor_cores
        else "only the tuned kernel encodes it"
    )
