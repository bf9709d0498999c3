"""What each pass leaves behind. Every result extends the one before it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, TypeVar

from garrison_dsl.hardware.instructions import Instruction
from garrison_dsl.hardware.targets import Target
from garrison_dsl.ir.expr import Expr, product
from garrison_dsl.ir.kernels import Kernel, Pin, Tensor
from garrison_dsl.ir.lengths import Lengths
from garrison_dsl.ir.lowered import Axis
from garrison_dsl.ir.precision import Precision
from garrison_dsl.plan.encoding import Elementwise, Encoding
from garrison_dsl.plan.launch import LaunchPlan, Program
from garrison_dsl.plan.operands import Matrices, OperandPlan, Prepared, SideSum, Span, StoredMatrix
from garrison_dsl.plan.packing import Packing, Recipe
from garrison_dsl.plan.panels import Panels
from garrison_dsl.plan.tiling import Estimate, Tiling

# How far `prepare` found that the weights' values can be trusted: to suit a short recipe, only to fit the
# carrier, or not even that. Nobody checks a B that is not prepared, so its plan must be right for any values.
Trust = Literal["recipe", "carrier", "nothing", "unchecked"]


@dataclass(frozen=True)
class Request:
    kernel: Kernel
    target: Target
    sizes: Mapping[str, int]  # the static ones, and any that a prepared argument fixes
    expected_sizes: Mapping[str, int] = field(default_factory=dict)  # the others; they only steer `schedule`
    prepared: frozenset[str] = frozenset()
    numbers: frozenset[str] = frozenset()  # scalar arguments that are passed by value
    trust: Trust = "recipe"
    groups_in_order: bool = False  # a stored group index is sorted already
    may_fold: bool = True  # a K tile's scales lie close enough together to be folded into the carrier
    transposed: bool | None = None  # forces the direction of packing, to match an operand prepared elsewhere
    too_large: str | None = None  # why the tensor-core kernel has no tiling, which shows only after `pack`
    open_sum: Lengths | None = None  # one of `sizes` that is not compiled in: it steers `schedule` and the error bound
    why_sum_is_fixed: str | None = None  # for `explain`, where no prepared argument fixes it
    aligned: frozenset[str] = frozenset()  # expected sizes that are multiples of 8, and the length of some rows

    @property
    def all_sizes(self) -> dict[str, int]:
        return {**self.expected_sizes, **self.sizes}

    @property
    def pins(self) -> dict[str, Pin]:
        """By their settings. A pin for the target overrides one for its whole backend."""
        names = self.target.backend, self.target.name
        return {pin.setting: pin for name in names for pin in self.kernel.pins if pin.target == name}

    @property
    def for_any_size(self) -> Request:
        """The one request that stands for all that differ from this only in sizes that are not compiled in."""
        lengths = {self.open_sum.name: self.open_sum.multiple} if self.open_sum else {}
        return replace(self, sizes={**self.sizes, **lengths}, expected_sizes=dict.fromkeys(self.expected_sizes, 1))

    @property
    def before_values(self) -> Request:
        """Without what `prepare` learned from the weights' values."""
        return replace(self, trust="recipe", groups_in_order=False, may_fold=True)

    def __hash__(self) -> int:
        return hash((self.kernel, self.target, frozenset(self.sizes.items()), self.prepared, self.trust))


@dataclass(frozen=True)
class Rejection:
    what: str
    why: str


@dataclass(frozen=True)
class Gemm:
    axis: Axis
    a_operand: Expr  # the factors that do not use the column
    b_operand: Expr
    span: Span | None = None  # both operands are 0 outside it


@dataclass(frozen=True)
class Contracted:
    request: Request
    tensors: Mapping[str, Tensor]  # with the request's sizes filled in
    lets: tuple[Elementwise, ...]
    gemms: tuple[Gemm, ...]
    epilogue: Elementwise  # over `Accumulator`s

    @property
    def rows(self) -> tuple[Axis, ...]:
        return self.epilogue.axes[:-1]

    @property
    def column(self) -> Axis:
        return self.epilogue.axes[-1]

    @property
    def row_count(self) -> Expr:
        return product(*(axis.extent for axis in self.rows))


@dataclass(frozen=True)
class Form:
    """`(core - zero) * scales + offset`. The core is a function of the codes alone; the rest changes more slowly."""

    core: Expr
    zero: Expr | None = None
    scales: tuple[Expr, ...] = ()
    offset: Expr | None = None


@dataclass(frozen=True)
class Operand:
    """The product of `outer`, `late` and `value` where `guard` holds, and 0 elsewhere."""

    along: Axis  # the direction in which group sizes are measured and codes are packed
    guard: Expr  # constant along the sum
    outer: tuple[Expr, ...]  # factors that are constant along the sum
    late: tuple[Expr, ...]  # factors that are constant along `along`, when that is not the sum
    value: Expr
    codes: tuple[Expr, ...]  # the parts of `value` that change too often to be shared
    form: Form | None
    unsorted: Expr  # `value`, before the groups were assumed to be regular
    group_index: Expr | None = None  # the stored index by which `along` is sorted


@dataclass(frozen=True)
class Factored(Contracted):
    a_operands: tuple[Operand, ...]
    b_operands: tuple[Operand, ...]


@dataclass(frozen=True)
class TensorCores:
    """What `select` decides for the tensor-core kernel, besides each operand's plan."""

    instructions: tuple[Instruction, ...]  # alike in all but their family
    transposed: bool
    matrices: Matrices
    pre_pass: Elementwise | None  # a launch that copies or quantizes A into the carrier first
    promotion: int | None  # partial accumulators join the float32 ones after this many products
    folds_scales: bool  # B's scales go into an 8-bit carrier. In FP8, a K tile's largest is promoted
    epilogue: Expr
    encoding: Encoding | None  # set if all that the output's `encode` reduces over lies within a tile
    # Routes that only some tilings take, in place of the pre-pass and of packing on each call.
    a_as_stored: OperandPlan | None = None
    b_as_stored: tuple[OperandPlan, ...] = ()
    side_sums: tuple[SideSum, ...] = ()  # their accumulators are numbered after those of the main loop
    terms: int = 1  # products of the operands' high and low parts, which follow each other for each K tile

    @property
    def instruction(self) -> Instruction:
        return self.instructions[0]

    def instruction_of(self, tiling: Tiling) -> Instruction:
        row = next(each for each in self.instructions if each.family == tiling.family)
        row = replace(row, ctas=2) if tiling.is_pair else row
        return row if tiling.swapped else replace(row, a_type=row.b_type, b_type=row.a_type)


@dataclass(frozen=True)
class Selected(Factored):
    path: str  # "tensor-core", "cpu-panels", "metal-panels", "elementwise", or the target's float32 kernel
    a_plans: tuple[OperandPlan, ...]
    b_plans: tuple[OperandPlan, ...]
    tensor_cores: TensorCores | None
    rejections: tuple[Rejection, ...]
    panels: Panels | None = field(default=None, kw_only=True)  # set if the CPU or Metal takes a prepared B


@dataclass(frozen=True)
class Unpacked(Selected):
    precision: Precision

    @property
    def recipes(self) -> tuple[Recipe, ...]:
        if self.tensor_cores is None:
            return ()
        return tuple(b.recipe_of_codes for b in self.b_plans)


@dataclass(frozen=True)
class Packed(Unpacked):
    @property
    def packings(self) -> tuple[Packing, ...]:
        return tuple(each.packing for each in self.packed if each.packing)

    @property
    def packed(self) -> tuple[Prepared, ...]:
        origins = (b.origin.unpacked_from if isinstance(b.origin, StoredMatrix) else b.origin for b in self.b_plans)
        return tuple(each for each in origins if isinstance(each, Prepared))

    @property
    def packs_on_each_call(self) -> bool:
        return bool(self.packings) and self.request.trust == "unchecked"


@dataclass(frozen=True)
class Scheduled(Packed):
    tiling: Tiling
    candidates: tuple[Tiling, ...]  # all that fit, whatever the dynamic sizes
    ranking: tuple[tuple[Tiling, Estimate], ...]  # best first
    dropped: tuple[Rejection, ...]


@dataclass(frozen=True)
class Emitted(Scheduled):
    launches: LaunchPlan

    @property
    def programs(self) -> tuple[Program, ...]:
        return tuple(launch.program for launch in self.launches.run)

    @property
    def preparation(self) -> tuple[Program, ...]:
        return tuple(launch.program for launch in self.launches.prepare.packers)

    @property
    def all_programs(self) -> tuple[Program, ...]:
        return tuple(launch.program for launch in (*self.launches.prepare.launches, *self.launches.run))


_Result = TypeVar("_Result")


def extend(earlier: Contracted, result: type[_Result], **new: Any) -> _Result:
    return result(**{**{each.name: getattr(earlier, each.name) for each in fields(earlier)}, **new})
