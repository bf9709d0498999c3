"""Choose the path, the instruction, each operand's carrier, and where each factor is applied."""

from __future__ import annotations

from collections.abc import Iterator

from garrison_dsl.hardware.instructions import Instruction
from garrison_dsl.ir.expr import Expr, Int, Real, Segment, constant, op, product, substitute, walk
from garrison_dsl.ir.lowered import Accumulator, Number, Slot, guarded
from garrison_dsl.ir.simplify import simplify
from garrison_dsl.ir.text import show
from garrison_dsl.passes.contract import show_elementwise
from garrison_dsl.passes.factor import sorted_position
from garrison_dsl.passes.select.carriers import choose
from garrison_dsl.passes.select.operands import Unfit, find_matrices, row_source
from garrison_dsl.plan.results import ORDER, Factored, Operand, Rejection, Selected, TensorCores, extend


def run(plan: Factored) -> Selected:
    if not plan.gemms or plan.request.target.backend != "cuda":
        return extend(plan, Selected, tensor_cores=None, rejections=())
    rejections: list[Rejection] = []
    try:
        tuned = _tuned(plan, rejections)
    except Unfit as unfit:
        tuned, rejections = None, [Rejection("the tuned path", str(unfit))]
    return extend(plan, Selected, tensor_cores=tuned, rejections=tuple(rejections))


def verify(plan: Selected) -> None:
    if tuned := plan.tensor_cores:
        assert all(each in plan.request.target.instructions for each in tuned.instructions)
        assert tuned.promotion is None or tuned.promotion % tuned.instruction.k == 0
        assert len(tuned.b_units) == len(plan.gemms)


def describe(plan: Selected) -> list[str]:
    lines = [f"path: {plan.path}"]
    if tuned := plan.tensor_cores:
        source, instruction = tuned.source, tuned.instruction
        lines += [f"instruction: {each.opcode()}" for each in tuned.instructions]
        lines.append(f"carriers: {describe_carriers(instruction)}")
        lines.append(f"rows: {tuned.matrices.kind}" + ", column operand transposed in registers" * tuned.transposed)
        lines += [f"stage {show_elementwise(tuned.pre_pass)}"] if tuned.pre_pass else []
        lines.append(f"row operand: {source.key}, {'by tiles' if source.pitch else 'row by row'}")
        lines += [f"promotion: every {tuned.promotion} products"] if tuned.promotion else []
    elif plan.gemms:
        lines += ["instruction: float32 multiply-add"] * (plan.path != "metal")
        lines.append("carriers: row float32, column float32")
    lines += [f"scale {show(scale)}: {place}" for scale, place in dict.fromkeys(scale_places(plan))]
    return lines + [f"not {rejection.what}: {rejection.why}" for rejection in plan.rejections]


def scale_places(plan: Selected) -> Iterator[tuple[Expr, str]]:
    for row, column in zip(plan.a_operands, plan.b_operands):
        for operand in (row, column):
            inner = operand.form.scales if operand.form else ()
            if plan.tensor_cores is None:
                yield from ((scale, "decoded first, in float32") for scale in (*inner, *operand.late, *operand.outer))
                continue
            first = "decoded first, " + ("while staging" if operand is row else "in registers")
            place = "promoted: applied to partial sums" if plan.tensor_cores.promotion else first
            place = "native: applied by the instruction" if plan.tensor_cores.instruction.scale else place
            if plan.tensor_cores.folds_scales and operand is column:
                place = "folded into the carrier, and each stage's largest promoted"
            yield from ((scale, place) for scale in inner)
            yield from ((scale, first) for scale in operand.late)
            yield from ((scale, "in the epilogue") for scale in operand.outer)


def _tuned(plan: Factored, rejections: list[Rejection]) -> TensorCores:
    _check_operands(plan)
    matrices = find_matrices(plan)
    choice = choose(plan, rejections)
    chosen = choice.instruction
    alike = tuple(each for each in plan.request.target.instructions if _operands_of(each) == _operands_of(chosen))
    source, staging = row_source(plan, matrices, chosen, choice.row_value, choice.row_scales)
    transposed = plan.b_operands[0].along == plan.column
    units = choice.b_units or (1.0,) * len(plan.gemms)
    epilogue = _epilogue(plan, choice.row_unit)
    return TensorCores(
        alike, transposed, matrices, source, staging, choice.promotion, choice.folds_scales, units, epilogue
    )


def _operands_of(instruction: Instruction) -> tuple[object, ...]:
    return instruction.a_type, instruction.b_type, instruction.bits, instruction.scale


def describe_carriers(instruction: Instruction) -> str:
    row, column = map(instruction.describe, (instruction.b_type, instruction.a_type))
    return f"row {row}, column {column}"


def _check_operands(plan: Factored) -> None:
    request, first = plan.request, plan.b_operands[0]
    needed = weight_names(plan)
    if computed := needed - {argument.name for argument in request.kernel.arguments}:
        raise Unfit(
            f"the column operand reads '{min(computed)}', which is computed on each call and so cannot be packed"
        )
    if missing := sorted(needed - request.prepared):
        call = ", ".join(f"{name}={name}" for name in missing)
        raise Unfit(f"'{missing[0]}' is not prepared, so it is read in place; kernel.prepare({call}) packs it")
    if request.too_large:
        raise Unfit(request.too_large)
    if request.trust == "nothing":
        raise Unfit("some prepared values overflow the carrier")
    if 0 in (constant(plan.column.extent), *(constant(gemm.axis.extent) for gemm in plan.gemms)):
        raise Unfit("the column operand is empty")
    row = plan.a_operands[0]
    for gemm, other_row, column in zip(plan.gemms, plan.a_operands, plan.b_operands):
        renamed = {gemm.axis: row.along}
        same_rows = (substitute(other_row.value, renamed), other_row.guard) == (row.value, row.guard)
        if gemm.axis.extent != row.along.extent or not same_rows:
            raise Unfit("the sums have different row operands, and one main loop streams only one")
        index = column.group_index and substitute(column.group_index, renamed)
        if (column.along == plan.column) != (first.along == plan.column) or index != first.group_index:
            raise Unfit("the sums' column operands are packed in different orders")


def weight_names(plan: Factored) -> set[str]:
    """The tensors that packing reads. What only picks a matrix is left for the call."""
    return {name for operand in plan.b_operands for name in _weights(plan, operand)}


def _weights(plan: Factored, operand: Operand) -> Iterator[str]:
    rows = {axis.name for axis in plan.rows}
    picked = {each: Int(0) for each in walk(operand.value) if each.indices and each.indices <= rows}
    for each in walk(substitute(operand.unsorted, picked)):
        match each:
            case Slot(name) | Segment(name) | Number(name) if name != ORDER:
                yield name


def _epilogue(plan: Factored, row_unit: float) -> Expr:
    totals: dict[Expr, Expr] = {}
    for number, operands in enumerate(zip(plan.a_operands, plan.b_operands)):
        total: Expr = Accumulator(number)
        if operands[1].guard != Int(1):
            total = op("where", operands[1].guard, total, 0.0)
        outer = [guarded(side.guard, f) if f.indices else f for side in reversed(operands) for f in side.outer]
        totals[Accumulator(number)] = product(total, *([Real(row_unit)] if row_unit != 1 else []), *outer)
    value = substitute(plan.epilogue.value, totals)
    first = plan.b_operands[0]
    if first.group_index is not None and first.along == plan.column:
        value = substitute(value, {plan.column: sorted_position(plan.column)})
    return simplify(value)
