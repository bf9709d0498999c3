"""The rules of a kernel's body: each sum is a GEMM, and each subscript stays in range."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from garrison_dsl.errors import Span, error
from garrison_dsl.ir import expr as E
from garrison_dsl.ir.kernels import Definition, Kernel, Tensor
from garrison_dsl.ir.text import show
from garrison_dsl.language.format_checks import check_format_at, format_expressions
from garrison_dsl.language.magnitudes import check_definition_integers
from garrison_dsl.language.report import each
from garrison_dsl.language.searches import find_outside
from garrison_dsl.language.sizes import (
    TRIAL_SIZES,
    Sizes,
    at_sizes,
    naming_sizes,
    require_at_some,
    scaling_sizes,
    sizes_in,
)
from garrison_dsl.language.solver import Solver, TooHard

Ranges = Mapping[str, E.Expr]  # the size that each index runs over


def check_gemm(total: E.Sum, output_indices: Sequence[str], span: Span) -> None:
    column = output_indices[-1]
    row = output_indices[-2] if len(output_indices) > 1 else None
    factors = E.outermost(total.body, lambda each: not (isinstance(each, E.Op) and each.name in ("*", "/")))
    if row and any(column in factor.indices and _uses_directly(factor, row) for factor in factors):
        message = f"this sum is not a GEMM: one factor varies with both the row {row} and the column {column}"
        raise error(message, f"write a product of factors without {column} and factors without {row}", span)
    with_column = {column in factor.indices for factor in factors if total.index in factor.indices}
    if len(with_column) < 2:
        which = "every" if True in with_column else "no"
        message = f"this sum is not a GEMM: {which} factor that uses {total.index} uses the column {column}"
        fix = f"multiply a factor with {column} by one without, as in x[{row or '...'}, {total.index}] * "
        raise error(message, f"{fix}w[{column}, {total.index}]", span)


def check_reads(definition: Definition, tensors: Mapping[str, Tensor], spans: Mapping[E.Read, Span]) -> None:
    """Refuses the subscripts that are out of range whatever the sizes are."""

    def check(item: tuple[E.Read, int, Ranges]) -> None:
        read, axis, ranges = item
        subscript, extent = read.subscripts[axis], tensors[read.tensor].shape[axis]
        names = sizes_in(subscript, extent, *(ranges[index] for index in sorted(subscript.indices)))
        trials = [dict.fromkeys(names, size) for size in TRIAL_SIZES]
        # Then with one size much larger, or much smaller, than the rest.
        for small, large in ((trials[1], trials[-1]), (trials[-1], trials[1])):
            trials += [{**small, name: large[name]} for name in names]
        require_at_some(partial(_check_in_range, read, axis, extent, ranges, spans[read]), trials)

    each(check, _doubtful_subscripts(definition, tensors))


def check_kernel_at(kernel: Kernel, sizes: Mapping[str, int]) -> None:
    """Raises an `Error` if the kernel has no meaning at these sizes, all of which must be given."""
    for name in kernel.sizes:
        if name not in sizes:
            raise error(f"kernel '{kernel.name}' needs a value for the size {name}", f"give one, as in {name}=256")
        if sizes[name] < 0:
            raise error(f"the size {name} is {sizes[name]}", "use a size of 0 or more")
    sizes = {name: sizes[name] for name in kernel.sizes}
    tensors = kernel.tensors
    shapes: dict[str, tuple[int, ...]] = {}
    for name, tensor in tensors.items():
        with naming_sizes(sizes):
            shapes[name] = tuple(E.constant(at_sizes(size, sizes, tensor.span)) for size in tensor.shape)
            if any(size < 0 for size in shapes[name]):
                raise error(f"'{name}' has the shape {list(shapes[name])}", "use larger sizes", tensor.span)
        check_format_at(tensor.format, shapes[name])
    with naming_sizes(sizes):
        for definition in (*kernel.lets, kernel.output):
            if all(shapes[definition.tensor.name]):
                at_sizes(definition.value, sizes, definition.tensor.span)
                check_definition_integers(definition, tensors, sizes, definition.tensor.span)
                for read, axis, ranges in _doubtful_subscripts(definition, tensors):
                    tensor = tensors[read.tensor]
                    if all(E.constant(size, sizes) for size in ranges.values()):
                        _check_in_range(read, axis, tensor.shape[axis], ranges, tensor.span, sizes)


def static_sizes(
    arguments: Sequence[Tensor], lets: Sequence[Definition], output: Definition, with_sums: bool = True
) -> set[str]:
    definitions = (*lets, output)
    static = set(sizes_in(output.tensor.shape[-1]))
    subscripts: list[E.Expr] = []
    for expr in E.walk(*(definition.value for definition in definitions)):
        if isinstance(expr, E.Sum) and with_sums:
            static.update(sizes_in(expr.size))
        elif isinstance(expr, E.Read | E.Segment):
            subscripts += expr.children
    static.update(scaling_sizes(*subscripts))
    for tensor in (*arguments, *(definition.tensor for definition in definitions)):
        format = tensor.format
        bounds = (path.field.bound for path in format.paths.values() if path.field.bound is not None)
        needed = {*scaling_sizes(*format_expressions(format)), *sizes_in(*bounds)}
        for own, size in zip(format.sizes, tensor.shape[tensor.leading :]):
            static.update(sizes_in(size) if own.name in needed else ())
    return static


def _uses_directly(expr: E.Expr, index: str) -> bool:
    """Whether the index is used other than inside a gather or `segment`."""

    def parts(root: E.Expr) -> list[E.Expr]:
        return E.outermost(root, lambda each: isinstance(each, E.Index | E.Read | E.Segment))

    subscripts = (each for read in parts(expr) if isinstance(read, E.Read) for each in read.subscripts)
    return any(E.Index(index) in parts(each) for each in (expr, *subscripts))


def _doubtful_subscripts(definition: Definition, tensors: Mapping[str, Tensor]) -> Iterator[tuple[E.Read, int, Ranges]]:
    """Each subscript that has no gather and is not simply an index over its own axis."""
    outer = dict(zip(definition.indices, definition.tensor.shape))
    sums = [expr for expr in E.walk(definition.value) if isinstance(expr, E.Sum)]
    epilogue = E.substitute(definition.value, dict.fromkeys(sums, E.Real(0.0)))
    for body, ranges in ((epilogue, outer), *((total.body, {**outer, total.index: total.size}) for total in sums)):
        for read in E.walk(body):
            if isinstance(read, E.Read):
                for axis, (subscript, extent) in enumerate(zip(read.subscripts, tensors[read.tensor].shape)):
                    is_plain = isinstance(subscript, E.Index) and ranges[subscript.name] == extent
                    if not is_plain and subscript.kinds.isdisjoint((E.Read, E.Segment)):
                        yield read, axis, ranges


def _check_in_range(read: E.Read, axis: int, extent: E.Expr, ranges: Ranges, span: Span | None, sizes: Sizes) -> None:
    written = read.subscripts[axis]
    subscript, length = at_sizes(written, sizes, span), E.constant(extent, sizes)
    indices = sorted(subscript.indices)
    extents: dict[E.Expr, int] = {E.Index(index): E.constant(ranges[index], sizes) for index in indices}
    try:
        outside = find_outside(extents, subscript, length, Solver())
    except TooHard:
        message = f"the subscript {show(written)} is too intricate to be shown to stay in range"
        raise error(message, "simplify it, or pass the positions as an int32 argument", span) from None
    if outside is not None:
        value = E.constant(E.substitute(subscript, dict(zip(extents, map(E.Int, outside)))))
        place = ", ".join(f"{index} = {position}" for index, position in zip(indices, outside))
        reached = f"{show(written)} is {value} at {place}" if place else f"it reads position {value}"
        message = f"{show(read)} is out of range: {reached}, and that axis has length {length}"
        raise error(message, f"keep the subscript at least 0 and below {show(extent)}", span)
