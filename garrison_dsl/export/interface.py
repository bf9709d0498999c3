"""What an exported kernel takes and launches, for every value of its dynamic sizes."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

from garrison_dsl.errors import Error, error
from garrison_dsl.ir.expr import Expr, Int, Size, constant, op
from garrison_dsl.ir.kernels import Tensor
from garrison_dsl.ir.lowered import field_key
from garrison_dsl.ir.simplify import Linear, simplify
from garrison_dsl.ir.storage import Storage
from garrison_dsl.ir.text import show
from garrison_dsl.ir.types import ElementType, IntType
from garrison_dsl.language import check_kernel_at
from garrison_dsl.passes import schedule
from garrison_dsl.passes.pipeline import PASSES, lower_through
from garrison_dsl.plan.launch import Program, Scratch, keys_of
from garrison_dsl.plan.results import Emitted, Request, Scheduled

ALIGNMENT = 256
_PROBED_ROWS = [1 << power for power in range(3, 13)]


@dataclass(frozen=True)
class Argument:
    """One tensor of an argument or of the output, or a number if it has no `shape`."""

    key: str
    word: ElementType
    shape: tuple[Expr, ...] | None

    @property
    def dtype(self) -> str:
        if self.shape is None:
            return "int64" if isinstance(self.word, IntType) else "float64"
        return str(self.word)

    def __str__(self) -> str:
        return f"{self.key}: {self.dtype}" + ("" if self.shape is None else f"[{', '.join(map(show, self.shape))}]")


@dataclass(frozen=True)
class Variant:
    most_rows: int | None  # None for the last
    plan: Emitted


@dataclass(frozen=True)
class Interface:
    variants: tuple[Variant, ...]
    weights: tuple[Argument, ...]  # of `prepare`
    inputs: tuple[Argument, ...]  # of `run`
    outputs: tuple[Argument, ...]
    sizes: dict[str, tuple[int, int, Linear]]  # each dynamic size: the argument of `run` and the axis that shows it
    packed: dict[str, int]  # where each of `prepare`'s results starts in its buffer
    packed_bytes: int

    @property
    def plan(self) -> Emitted:
        return self.variants[0].plan

    @property
    def programs(self) -> list[Program]:
        run = (launch for variant in self.variants for launch in variant.plan.launches.run)
        return list(dict.fromkeys(launch.program for launch in (*self.plan.launches.prepare.launches, *run)))


def interface_of(request: Request) -> Interface:
    _check_all_sizes(request)
    scheduled = lower_through(request, "schedule")
    if scheduled.tensor_cores and scheduled.tensor_cores.folds_scales:
        # Trained scales can lie too far apart to be folded, and an exported packer could not fall back.
        scheduled = lower_through(replace(request, may_fold=False), "schedule")
    variants = _variants(scheduled)
    plan = variants[0].plan
    every = [each for argument in request.kernel.arguments for each in _stored(plan.tensors[argument.name], request)]
    preparation = plan.launches.prepare
    packing = keys_of(preparation.launches)
    running = set().union(*(keys_of(each.plan.launches.run) for each in variants))
    inputs = tuple(each for each in every if each.key in running or each.key not in packing)
    outputs = tuple(_stored(plan.epilogue.tensor, request))
    starts, end = laid_out(preparation.results)
    sizes = {name: _shown_by(name, (*inputs, *outputs)) for name in request.expected_sizes}
    weights = tuple(each for each in every if each.key in packing)
    packed = {key: constant(start) for key, start in starts.items()}
    return Interface(variants, weights, inputs, outputs, sizes, packed, constant(end))


def laid_out(parts: tuple[Scratch, ...]) -> tuple[dict[str, Expr], Expr]:
    """Where each part starts in one buffer of the caller's, and that buffer's size."""
    starts, end = {}, Int(0)
    for part in parts:
        starts[part.key] = end
        end += op("cdiv", part.bytes, ALIGNMENT) * ALIGNMENT
    return starts, end


def _variants(plan: Scheduled) -> tuple[Variant, ...]:
    """The cost model's tiling at each power of two of rows, varying the first dynamic size among them."""
    sizes = plan.request.expected_sizes
    first = next(
        (size.name for axis in plan.rows for size in Linear.of(axis.extent).terms if isinstance(size, Size)), None
    )
    chosen = []
    for count in _PROBED_ROWS if first else [1]:
        wanted = schedule.for_sizes(plan, {**sizes, **({first: count} if first else {})})
        chosen.append((constant(plan.row_count, wanted.request.expected_sizes), replace(wanted.tiling, ctas=0)))
    runs = [(tiling, list(run)[-1][0]) for tiling, run in itertools.groupby(chosen, lambda each: each[1])]
    limits = [*(rows for _, rows in runs[:-1]), None]
    return tuple(Variant(rows, PASSES["emit"](replace(plan, tiling=tiling))) for rows, (tiling, _) in zip(limits, runs))


def _stored(tensor: Tensor, request: Request) -> list[Argument]:
    if tensor.name in request.numbers and tensor.format.element:
        return [Argument(tensor.name, tensor.format.element, None)]
    stored = Storage(tensor.format, tensor.shape).tensors.items()
    return [
        Argument(field_key(tensor.name, name), each.word, tuple(map(simplify, each.shape))) for name, each in stored
    ]


def _shown_by(name: str, arguments: tuple[Argument, ...]) -> tuple[int, int, Linear]:
    for number, argument in enumerate(arguments):
        for axis, extent in enumerate(argument.shape or ()):
            if list((form := Linear.of(extent)).terms) == [Size(name)]:
                return number, axis, form
    raise error(f"no tensor's shape shows the size {name}", f"write it in the spec as a number, or as an axis [{name}]")


def _check_all_sizes(request: Request) -> None:
    """A library cannot work out, call by call, whether subscripts stay in range. So they must at any size."""
    if 0 in request.sizes.values():
        raise error("a static size is 0", "give the sizes that the kernel will be called with")
    names = list(request.expected_sizes)
    # Three sizes vary at a time, since all combinations of many would take exponential time.
    varied = itertools.combinations(names, min(len(names), 3))
    for some, values in itertools.product(varied, itertools.product((0, 1, 100_000), repeat=min(len(names), 3))):
        sizes = dict.fromkeys(names, 1) | dict(zip(some, values))
        try:
            check_kernel_at(request.kernel, {**request.sizes, **sizes})
        except Error as problem:
            cause = problem.diagnostics[0]
            message = f"'{request.kernel.name}' cannot be exported for all sizes: at {sizes}, {cause.message}"
            raise error(
                message, "use one name for sizes that must agree, or write them as numbers", cause.span
            ) from None
