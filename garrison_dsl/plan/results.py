"""What each pass leaves behind. Every stage extends the one before it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeVar

from garrison_dsl.hardware.instructions import Instruction
from garrison_dsl.hardware.targets import Target
from garrison_dsl.ir.expr import Expr, Int, product
from garrison_dsl.ir.kernels import Kernel, Tensor
from garrison_dsl.ir.lowered import Axis, Within
from garrison_dsl.ir.precision import Precision
from garrison_dsl.ir.program import Program, Scratch
from garrison_dsl.plan.packing import Packing, Recipe
from garrison_dsl.plan.tiling import Estimate, Tiling

# How far `prepare` found that the weights' values can be trusted: to suit a short recipe, only to fit the
# carrier, or not even that.
Trust = Literal["recipe", "carrier", "nothing"]
ORDER = "$order"  # the tensor that sorts the packed axis by its groups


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
    may_fold: bool = True  # a stage's scales lie close enough together to be folded into the carrier
    transposed: bool | None = None  # forces the direction of packing, to match an operand prepared elsewhere
    too_large: str | None = None  # why the tensor-core kernel has no tiling, which shows only after `pack`

    def __hash__(self) -> int:
        return hash((self.kernel, self.target, frozenset(self.sizes.items()), self.prepared, self.trust))


@dataclass(frozen=True)
class Rejection:
    what: str
    why: str


@dataclass(frozen=True)
class Elementwise:
    """`tensor[axes] = value`, with no sum."""

    tensor: Tensor
    axes: tuple[Axis, ...]
    value: Expr
    overflows: bool = False  # a 16- or 32-bit float goes to infinity instead of saturating


@dataclass(frozen=True)
class Gemm:
    axis: Axis
    a_operand: Expr  # the factors that do not use the column
    b_operand: Expr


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

    along: Axis  # the direction in which grains are measured and codes are packed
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
class Matrices:
    """How a row finds its weight matrix."""

    kind: Literal["flat", "batched", "ragged", "gathered"]
    selectors: tuple[Within, ...] = ()
    batch_axes: int = 0  # batched: this many leading axes pick the matrix
    segments: int = 0  # ragged

    @property
    def extents(self) -> tuple[int, ...]:
        return tuple(selector.size.value for selector in self.selectors if isinstance(selector.size, Int))

    @property
    def count(self) -> int:
        return math.prod(self.extents)

    @property
    def groups(self) -> int:
        """Runs of rows in the device's table: one per matrix, and one at each end for rows that have none."""
        return {"ragged": self.segments + 2, "gathered": self.count + 2}.get(self.kind, 0)


@dataclass(frozen=True)
class RowSource:
    """Where the row operand's carrier values lie: each row is a dense run of one tensor, unless `code` is set."""

    key: str
    start: Expr  # of a row, in elements
    present: Expr
    length: int
    pitch: int | None  # if the rows are evenly spaced, so that the copy engine can fetch them
    scale: Expr | None = (
        None  # a word for each `scale_group_size` steps: a float32 to promote by, or block scales' codes
    )
    scale_group_size: int = 128
    code: Expr | None = None  # set where nothing can be copied, so that producers compute each element's code


@dataclass(frozen=True)
class TensorCores:
    instructions: tuple[Instruction, ...]  # alike in all but their family
    transposed: bool
    matrices: Matrices
    source: RowSource
    pre_pass: Elementwise | None
    promotion: int | None  # partial sums join the float32 total after this many products
    folds_scales: bool  # the column operands', into the carrier; only a stage's largest is promoted
    b_units: tuple[float, ...]  # each column operand travels divided by this
    epilogue: Expr

    @property
    def instruction(self) -> Instruction:
        return self.instructions[0]


@dataclass(frozen=True)
class Selected(Factored):
    tensor_cores: TensorCores | None
    rejections: tuple[Rejection, ...]

    @property
    def path(self) -> str:
        if not self.gemms:
            return "elementwise"
        backend = self.request.target.backend
        return "tensor-core" if self.tensor_cores else "simt" if backend == "cuda" else backend


@dataclass(frozen=True)
class Unpacked(Selected):
    recipes: tuple[Recipe, ...]
    precision: Precision


@dataclass(frozen=True)
class Packed(Unpacked):
    packings: tuple[Packing, ...]


@dataclass(frozen=True)
class Scheduled(Packed):
    tiling: Tiling
    candidates: tuple[Tiling, ...]  # all that fit, whatever the dynamic sizes
    ranking: tuple[tuple[Tiling, Estimate], ...]  # best first
    dropped: tuple[Rejection, ...]


@dataclass(frozen=True)
class Emitted(Scheduled):
    preparation: tuple[Program, ...]  # run once, by `prepare`
    programs: tuple[Program, ...]  # run in order on each call
    scratch: tuple[Scratch, ...]
    zeroes_output: bool

    @property
    def all_programs(self) -> tuple[Program, ...]:
        return (*self.preparation, *self.programs)


_Stage = TypeVar("_Stage")


def extend(earlier: Contracted, stage: type[_Stage], **new: Any) -> _Stage:
    return stage(**{**{each.name: getattr(earlier, each.name) for each in fields(earlier)}, **new})
