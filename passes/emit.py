"""Fill the templates: one TileLang program for each launch."""

from __future__ import annotations

from dataclasses import replace

from garrison_dsl.ir.expr import Expr, Int, Size, op
from garrison_dsl.ir.formats import Format
from garrison_dsl.ir.kernels import Tensor
from garrison_dsl.ir.lowered import Slot
from garrison_dsl.ir.program import Program, Scratch
from garrison_dsl.ir.types import FLOAT32, INT32
from garrison_dsl.plan.results import ORDER, Elementwise, Emitted, Packed, Scheduled, TensorCores, extend
from garrison_dsl.templates import cpu, general
from garrison_dsl.templates.body import Body
from garrison_dsl.templates.elementwise import elementwise_steps, needs_zeroes, scratch_for
from garrison_dsl.templates.encoding import Encoding
from garrison_dsl.templates.in_place import block_count
from garrison_dsl.templates.packer import write_packer
from garrison_dsl.templates.tuned import kernel
from garrison_dsl.templates.tuned.reduction import PARTIALS, slot_bytes
from garrison_dsl.templates.tuned.rows import SORTED_ROWS
from garrison_dsl.templates.tuned.shared import fused_encoding, needs_encoding
from garrison_dsl.templates.tuned.work import SPLIT_K
from garrison_dsl.templates.writer import BLOCKS

UNROUNDED, GROUPS = "$unrounded", "$groups"


def run(plan: Scheduled) -> Emitted:
    emitter = _Emitter(plan)
    if Int(0) in plan.epilogue.tensor.shape:
        return extend(plan, Emitted, preparation=(), programs=(), scratch=(), zeroes_output=False)
    for number, let in enumerate(plan.lets):
        emitter.temporary(f"encode_let{number}", let)
    if plan.tensor_cores and plan.tensor_cores.pre_pass:
        emitter.temporary("stage_rows", plan.tensor_cores.pre_pass)
    zeroes_output = emitter.gemm() if plan.gemms else emitter.elementwise("encode_output", plan.epilogue)
    programs, scratch = tuple(emitter.programs), tuple(emitter.scratch)
    return extend(
        plan, Emitted, preparation=packers(plan), programs=programs, scratch=scratch, zeroes_output=zeroes_output
    )


def verify(plan: Emitted) -> None:
    for program in plan.all_programs:
        compile(program.text, program.name, "exec")
        assert len({parameter.name for parameter in program.parameters}) == len(program.parameters)


def describe(plan: Emitted) -> list[str]:
    return [f"# program {program.name}\n{program.text}" for program in (*plan.programs, *plan.preparation)]


def group_reader(plan: Packed) -> Program | None:
    """Lists each step's group, for `prepare` to sort by."""
    operand = plan.b_operands[0]
    if operand.group_index is None:
        return None
    tensor = Tensor(GROUPS, Format.plain(INT32, 1), (operand.along.extent,))
    step = Elementwise(tensor, (operand.along,), operand.group_index)
    return elementwise_steps("read_groups", step, plan.request.target, {**plan.tensors, GROUPS: tensor}).programs[0]


def packers(plan: Packed) -> tuple[Program, ...]:
    bodies = (Body(f"pack{number}", plan.request.target, _tensors(plan)) for number in range(len(plan.recipes)))
    return tuple(map(write_packer, bodies, plan.recipes, plan.packings))


def _tensors(plan: Packed) -> dict[str, Tensor]:
    tensors = dict(plan.tensors)
    if plan.gemms:
        tensors[ORDER] = Tensor(ORDER, Format.plain(INT32, 1), (plan.b_operands[0].along.extent,))
    return tensors


class _Emitter:
    def __init__(self, plan: Scheduled) -> None:
        self.plan, self.tensors = plan, _tensors(plan)
        self.programs: list[Program] = []
        self.scratch: list[Scratch] = []

    def elementwise(self, name: str, step: Elementwise) -> bool:
        """Whether the step's tensor must be zeroed first."""
        self.tensors[step.tensor.name] = step.tensor
        steps = elementwise_steps(name, step, self.plan.request.target, self.tensors)
        self.programs += steps.programs
        self.scratch += steps.scratch
        return steps.needs_zeroes

    def temporary(self, name: str, step: Elementwise) -> None:
        zeroed = self.elementwise(name, step)
        self.scratch += scratch_for(step.tensor, zeroed)

    def gemm(self) -> bool:
        """Whether the output must be zeroed first."""
        plan, output, fused = self.plan, self.plan.epilogue, fused_encoding(self.plan)
        encodes_later = needs_encoding(plan) and not fused
        if encodes_later:
            unrounded = Tensor(UNROUNDED, Format.plain(FLOAT32, len(output.axes)), output.tensor.shape)
            output, self.tensors[UNROUNDED] = replace(output, tensor=unrounded, overflows=True), unrounded
            self.scratch += scratch_for(unrounded, zeroed=False)
        body = Body("gemm", plan.request.target, self.tensors)
        self.programs.append(body.finish(self._write(body, output, fused), plan.tiling.threads))
        if encodes_later:
            return self.elementwise(
                "encode_output", replace(plan.epilogue, value=Slot(UNROUNDED, "", FLOAT32, output.axes))
            )
        return fused is not None and needs_zeroes(body, fused)

    def _write(self, body: Body, output: Elementwise, fused: Encoding | None) -> Expr:
        """How many blocks the launch takes."""
        plan = self.plan
        if plan.tensor_cores:
            kernel.write_gemm(body, plan, plan.tensor_cores, output, fused)
            self._tuned_scratch(plan.tensor_cores)
            return Size(BLOCKS)
        if plan.path == "metal":
            from garrison_dsl.templates import metal

            return metal.write_gemm(body, plan, output)
        (cpu if plan.path == "cpu" else general).write_gemm(body, plan, output)
        return block_count(plan)

    def _tuned_scratch(self, tuned: TensorCores) -> None:
        shares_tiles, slot = op(">", Size(SPLIT_K), Int(1)), slot_bytes(len(self.plan.gemms), self.plan.tiling)
        self.scratch.append(Scratch(PARTIALS, shares_tiles * Size(BLOCKS) * slot))
        if tuned.matrices.kind == "gathered":
            self.scratch.append(Scratch(SORTED_ROWS, self.plan.row_count * 4))
