"""The table of operand pairs and targets in docs/targets.md, from the compiler's own choices."""

from __future__ import annotations

from garrison_dsl.hardware.instructions import PTX_NAMES
from garrison_dsl.hardware.targets import TARGETS, Target
from garrison_dsl.passes.pipeline import lower_through
from garrison_dsl.plan.results import Request, Selected
from garrison_dsl.selftest.cases import PAIRS, SIZES, Case

_FAMILIES = {"mma": "mma.sync", "wgmma": "wgmma", "tcgen05": "tcgen05"}
_IN_FLOAT32 = {"cpu": "vector FMA", "metal": "simdgroup"}


def markdown() -> str:
    rows = [["Activations x weights", *TARGETS], ["---"] * (len(TARGETS) + 1)]
    rows += [[case.name, *(_cell(case, target) for target in TARGETS.values())] for case in PAIRS]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _cell(case: Case, target: Target) -> str:
    sizes = {name: SIZES[name] for name in "NK"}
    plan: Selected = lower_through(Request(case.kernel, target, sizes, prepared=frozenset("w")), "select")
    if plan.tensor_cores is None:
        return f"{_IN_FLOAT32[plan.path]}<br>f32 x f32<br>{target.evidence}"
    instruction = plan.tensor_cores.instruction
    carriers = " x ".join(PTX_NAMES[each] for each in (instruction.b_type, instruction.a_type))
    name = f"{_FAMILIES[instruction.family]} k{instruction.k} {instruction.kind}".strip()
    return f"{name}<br>{carriers}<br>{target.evidence}"
