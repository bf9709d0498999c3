"""A kernel's syntax to an `ir.Kernel`."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from contextlib import contextmanager

from garrison_dsl.errors import Error, Span, error
from garrison_dsl.ir import expr as E
from garrison_dsl.ir.kernels import PIN_SETTINGS, PIN_TARGETS, Definition, Kernel, Pin, Tensor
from garrison_dsl.ir.text import show, show_tensor
from garrison_dsl.ir.types import IntType
from garrison_dsl.language import limits, tree
from garrison_dsl.language.depths import check_definition_depth
from garrison_dsl.language.expressions import Expressions
from garrison_dsl.language.kernel_checks import check_gemm, check_reads, static_sizes
from garrison_dsl.language.magnitudes import check_definition_integers
from garrison_dsl.language.report import BROKEN, Broken, Report, choose_from, counted, each
from garrison_dsl.language.scope import FileScope, Scope, Unusable
from garrison_dsl.language.signatures import check_rank, make_tensor, resolve_parameter, size_names

_OUTPUT = Unusable("the output, which cannot be read", "pass its earlier value as another argument")


def resolve_kernel(syntax: tree.Kernel, file: FileScope) -> Kernel:
    return _KernelResolver(syntax, file).resolve()


class _KernelResolver(Expressions):
    def __init__(self, syntax: tree.Kernel, file: FileScope) -> None:
        super().__init__(Scope(file))
        self.syntax = syntax
        self.report = Report()
        self.sizes = size_names((*syntax.arguments, syntax.output))
        self.tensors: dict[str, Tensor] = {}
        self.lets: list[Definition] = []
        self.pins: dict[tuple[str, str], Pin] = {}
        self.indices: tuple[str, ...] = ()  # the output's
        self.sums: dict[tuple[str, E.Expr], E.Sum] = {}
        self.read_spans: dict[E.Read, Span] = {}

    def resolve(self) -> Kernel:
        output = self._signature()
        self._define_output_indices()
        value: E.Expr | Broken = BROKEN
        assigned = False
        for statement in self.syntax.body:
            with self.report.collecting():
                if isinstance(statement, tree.Pins):
                    self._pins(statement)
                elif assigned:
                    fix = "move lets above it, and assign the output once"
                    raise error("only pins may follow the assignment to the output", fix, statement.span)
                elif isinstance(statement, tree.Let):
                    self._let(statement)
                else:
                    assigned = True
                    value = self.value(statement.value)
                    if isinstance(output, Tensor):
                        self._check(Definition(output, self.indices, value), statement.value.span)
        self.report.finish()
        assert isinstance(output, Tensor) and isinstance(value, E.Expr)

        arguments = tuple(self.tensors[parameter.name.text] for parameter in self.syntax.arguments)
        result = Definition(output, self.indices, value)
        static = static_sizes(arguments, self.lets, result)
        sizes, name = tuple(self.sizes), self.syntax.name
        ordered = tuple(size for size in sizes if size in static)
        return Kernel(name.text, arguments, tuple(self.lets), result, sizes, ordered, (*self.pins.values(),), name.span)

    def read(self, name: tree.Name, subscripts: tuple[tree.Expression, ...], span: Span) -> E.Expr:
        tensor = self.report.attempt(self.scope.lookup, name)
        resolved = each(self.subscript, subscripts)
        if isinstance(tensor, Broken):
            raise Error()
        if not isinstance(tensor, Tensor):
            fix = f"write just '{name.text}'; a let is a tensor only if it has a type, as in let t: float16[m, k] = ..."
            raise error(f"'{name.text}' is not a tensor, so it takes no subscripts", fix, span)
        if len(resolved) != len(tensor.shape):
            message = f"'{name.text}' takes {counted(len(tensor.shape), 'subscript')}, not {len(resolved)}"
            raise error(message, f"give one for each axis of {show_tensor(tensor)}", span)
        for subscript, syntax in zip(resolved, subscripts):
            for gather in E.walk(subscript):
                if isinstance(gather, E.Read) and not self._is_integer_argument(gather.tensor):
                    message = f"'{gather.tensor}' is not an argument of integer type, so it cannot be a subscript"
                    raise error(message, "pass the positions as an int32 argument", syntax.span)
        read = E.Read(name.text, resolved, tensor.format.decode.integer)
        self.read_spans.setdefault(read, span)
        return read

    def segment(self, offsets: tree.Expression, position: tree.Expression) -> E.Expr:
        tensor = self.scope.lookup(offsets) if isinstance(offsets, tree.Name) else None
        if not isinstance(tensor, Tensor) or len(tensor.shape) != 1 or not self._is_integer_argument(tensor.name):
            message = "'segment' takes the name of an integer argument with one axis"
            raise error(message, "declare it as offsets: int32[E + 1]", offsets.span)
        return E.Segment(tensor.name, self.subscript(position))

    def reduction(self, syntax: tree.Reduction) -> E.Expr:
        if syntax.name.text != "sum":
            return super().reduction(syntax)
        if len(syntax.over) != 1 or not isinstance(syntax.over[0], tree.Name):
            raise error("a sum runs over one index", "write sum[k](...)", syntax.span)
        index = syntax.over[0]
        with self._with_indices([index]):
            body = self.value(syntax.body)
        if (index.text, body) in self.sums:
            return self.sums[index.text, body]
        if any(isinstance(inner, E.Sum) for inner in E.walk(body)):
            raise error("sums do not nest", "compute the inner sum in a kernel of its own", syntax.span)
        total = E.Sum(index.text, self._extent(index, body), body)
        if len(self.sums) == limits.KERNEL_SUMS:
            raise error(f"a kernel has at most {limits.KERNEL_SUMS} sums", "split it into two kernels", syntax.span)
        check_gemm(total, self.indices, syntax.body.span)
        self.sums[index.text, body] = total
        return total

    def _signature(self) -> Tensor | Broken:
        arguments, output = self.syntax.arguments, self.syntax.output
        if len(arguments) > limits.KERNEL_ARGUMENTS:
            message = f"a kernel has at most {limits.KERNEL_ARGUMENTS} arguments"
            raise error(message, "stack some into one tensor", arguments[limits.KERNEL_ARGUMENTS].span)
        for size in self.sizes.values():
            self.scope.define(size, E.Size(size.text))
        for parameter in arguments:
            tensor = self.report.attempt(resolve_parameter, parameter, self.scope.file, self.sizes, False)
            self.report.attempt(self.scope.define, parameter.name, tensor)
            if isinstance(tensor, Tensor):
                self.tensors[tensor.name] = tensor
        self.report.attempt(self.scope.define, output.name, _OUTPUT)
        known = size_names(arguments)
        for size in self.sizes.values():
            if size.text not in known:
                fix = choose_from(size.text, known) if known else "give an argument this size"
                self.report.add(error(f"no argument has the size '{size.text}', so it is unknown", fix, size.span))
                return BROKEN
        return self.report.attempt(resolve_parameter, output, self.scope.file, self.sizes, True)

    def _define_output_indices(self) -> None:
        """The assignment to the output names them, but the lets above it may use them."""
        output = self.syntax.output
        rank = len(output.type.subscripts)
        example = f"write {output.name.text}[{', '.join('ghijmn'[-rank:]) if 0 < rank <= 6 else 'm, n'}] = ..."
        assignments = [statement for statement in self.syntax.body if isinstance(statement, tree.Assign)]
        strays = [assignment.name for assignment in assignments if assignment.name.text != output.name.text]
        if not rank:
            problem = error("the output needs a shape", "write it as y: float16[M, N]", output.span)
        elif strays:
            fix = f"{example}; to name a value, write let {strays[0].text} = ..."
            problem = error(f"'{strays[0].text}' is not the output", fix, strays[0].span)
        elif not assignments:
            problem = error(f"the output '{output.name.text}' is never assigned", example, output.name.span)
        else:
            assignment = assignments[0]
            indices = [index for index in assignment.subscripts if isinstance(index, tree.Name)]
            if len(indices) == len(assignment.subscripts) == rank:
                for index in indices:
                    self.report.attempt(self.scope.define, index, E.Index(index.text))
                self.indices = tuple(index.text for index in indices)
                return
            message = f"the whole output is assigned at once, with {counted(rank, 'fresh index name')}"
            problem = error(message, example, assignment.name.span)
        raise Error(*self.report.diagnostics, *problem.diagnostics)

    def _let(self, let: tree.Let) -> None:
        if let.type is None:
            self.scope.define(let.name, self.report.attempt(self.value, let.value))
            return
        tensor = self.report.attempt(self._let_tensor, let, let.type)
        self.scope.define(let.name, tensor)
        if isinstance(tensor, Tensor):
            self.tensors[tensor.name] = tensor

    def _let_tensor(self, let: tree.Let, type: tree.Type) -> Tensor:
        if len(self.lets) == limits.KERNEL_LET_TENSORS:
            message = f"a kernel has at most {limits.KERNEL_LET_TENSORS} let tensors"
            raise error(message, "drop the types of some, so that they only name expressions", let.name.span)
        check_rank(type)
        indices = [index for index in type.subscripts if isinstance(index, tree.Name)]
        names = tuple(index.text for index in indices)
        if len(set(names)) != len(type.subscripts) or any(name in self.sizes for name in names):
            fix = f"write let {let.name.text}: {tree.name_of(type.head).text}[m, k] = ..."
            raise error("a let tensor has a different index, not a size, for each axis", fix, type.span)
        with self._with_indices([index for index in indices if index.text not in self.indices]):
            value = self.value(let.value)
        if any(isinstance(inner, E.Sum) for inner in E.walk(value)):
            raise error("a let tensor cannot hold a sum", "drop its type, or use a second kernel", let.value.span)
        if free := sorted(value.indices - set(names)):
            message = f"this value varies with {free[0]}, which is not an index of '{let.name.text}'"
            raise error(message, f"give '{let.name.text}' an axis for {free[0]}", let.value.span)
        shape = each(lambda index: self._extent(index, value), indices)
        tensor = make_tensor(let.name, type, shape, self.scope.file, self.sizes, written=True)
        self.lets.append(Definition(tensor, names, value))
        self._check(self.lets[-1], let.value.span)
        return tensor

    def _check(self, definition: Definition, span: Span) -> None:
        check_definition_depth(definition, self.tensors, span)
        check_reads(definition, self.tensors, self.read_spans)
        check_definition_integers(definition, self.tensors, dict.fromkeys(self.sizes, 1), span)

    def _pins(self, pins: tree.Pins) -> None:
        target = pins.target.text
        if target not in PIN_TARGETS:
            self.report.add(error(f"unknown target '{target}'", choose_from(target, PIN_TARGETS), pins.target.span))
        each(lambda setting: self._pin(target, setting), pins.settings)

    def _pin(self, target: str, syntax: tree.Assign) -> None:
        setting = syntax.name.text
        if setting not in PIN_SETTINGS:
            raise error(f"unknown setting '{setting}'", choose_from(setting, PIN_SETTINGS), syntax.name.span)
        if (target, setting) in self.pins:
            raise error(f"'{setting}' is pinned twice for {target}", "remove one of the two", syntax.name.span)
        value = self.value(syntax.value)
        if syntax.subscripts or not isinstance(value, E.Int) or value.value <= 0:
            raise error(f"'{setting}' takes one positive integer", f"write {setting} = 2", syntax.value.span)
        self.pins[target, setting] = Pin(target, setting, value.value, syntax.value.span)

    @contextmanager
    def _with_indices(self, indices: Sequence[tree.Name]) -> Generator[None]:
        for index in indices:
            if index.text in self.scope.local:
                raise error(f"'{index.text}' is already in use in this kernel", "choose a fresh index", index.span)
        for index in indices:
            self.scope.define(index, E.Index(index.text))
        try:
            yield
        finally:
            for index in indices:
                del self.scope.local[index.text]

    def _extent(self, index: tree.Name, value: E.Expr) -> E.Expr:
        """The size of the axes of which the index is a whole subscript."""
        axes: dict[E.Expr, E.Read] = {}
        for read in E.walk(value):
            if isinstance(read, E.Read):
                for subscript, size in zip(read.subscripts, self.tensors[read.tensor].shape):
                    if subscript == E.Index(index.text):
                        axes.setdefault(size, read)
        if not axes:
            message = f"'{index.text}' is never a whole subscript, so its range is unknown"
            raise error(message, f"subscript a tensor with just {index.text}", index.span)
        if len(axes) > 1:
            (size, read), (other_size, other) = list(axes.items())[:2]
            message = (
                f"'{index.text}' runs over {show(size)} in {show(read)} but over {show(other_size)} in {show(other)}"
            )
            raise error(
                message, "check the order of the subscripts, or give both axes one size", self.read_spans[other]
            )
        return next(iter(axes))

    def _is_integer_argument(self, name: str) -> bool:
        is_argument = any(parameter.name.text == name for parameter in self.syntax.arguments)
        return is_argument and isinstance(self.tensors[name].format.element, IntType)
