"""A use of a type or format, with its arguments, to what it stands for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from garrison_dsl.errors import Diagnostic, Error, Span, error
from garrison_dsl.ir.expr import Expr, Size
from garrison_dsl.ir.formats import Format
from garrison_dsl.ir.types import ElementType
from garrison_dsl.language import tree
from garrison_dsl.language.element_types import CONSTRUCTORS, match_arguments
from garrison_dsl.language.expressions import Expressions
from garrison_dsl.language.format_resolver import index_names, parameter_name, resolve_format
from garrison_dsl.language.printing import show_syntax
from garrison_dsl.language.report import BROKEN, each
from garrison_dsl.language.scope import AppliedFormat, FileScope, Scope, Template, Unusable

# What a kernel's sizes mean in the arguments of a format, given the format's own sizes.
SizeMeanings = Mapping[str, Expr | Unusable]


def check_definition(template: Template) -> None:
    """Checks a format with its defaults, and all of it that does not depend on a parameter that has none."""
    parameters = template.syntax.parameters
    each(parameter_name, parameters)
    arguments = [None if parameter.keyword else BROKEN for parameter in parameters]
    try:
        format = resolve_format(template, arguments)
    except Error as problem:
        if problem.diagnostics or BROKEN not in arguments:
            raise
    else:
        template.instances[(None,) * len(parameters)] = format


def template_named(head: tree.Name | tree.Call, file: FileScope) -> Template | None:
    """The format that `head` names, directly or through an alias; None if it is meant as an element type."""
    name = tree.name_of(head)
    if name.text in CONSTRUCTORS and not isinstance(file.find(name.text), Template | AppliedFormat):
        return None
    meaning = Scope(file).lookup(name, also=CONSTRUCTORS)
    if isinstance(meaning, AppliedFormat):
        return meaning.template
    return meaning if isinstance(meaning, Template) else None


def format_sizes(template: Template) -> tuple[Size, ...]:
    return tuple(Size(index.text.upper()) for index in index_names(template.syntax))


def resolve_type(
    head: tree.Name | tree.Call, file: FileScope, sizes: SizeMeanings | None = None
) -> ElementType | AppliedFormat:
    scope = Scope(file)
    template = template_named(head, file)
    if template is None:
        return Expressions(scope).element_type(head)
    name = tree.name_of(head)
    meaning = file.find(name.text)
    if isinstance(meaning, AppliedFormat):
        if isinstance(head, tree.Call):
            fix = f"give the arguments to '{template.syntax.name.text}' itself; a shape goes in square brackets"
            raise error(f"'{name.text}' is an alias, so it takes no arguments", fix, head.span)
        return meaning
    scope.local = {**{size.name: size for size in format_sizes(template)}, **(sizes or {})}
    parameters = template.syntax.parameters
    names: Sequence[str] = [parameter_name(parameter).text for parameter in parameters]
    required = [name for name, parameter in zip(names, parameters) if parameter.keyword is None]
    resolver = Expressions(scope)
    given = match_arguments(head, names, required)
    return AppliedFormat(template, each(lambda value: resolver.parameter_value(value) if value else None, given))


def instantiate(applied: AppliedFormat, head: tree.Name | tree.Call) -> Format:
    """The definition has been checked, so the arguments are to blame for an error: it is reported at `head`."""
    name = show_syntax(head)
    instances = applied.template.instances
    if applied.arguments not in instances:
        try:
            instances[applied.arguments] = resolve_format(applied.template, applied.arguments)
        except Error as problem:
            raise Error(*(_at_use(inner, name, head.span) for inner in problem.diagnostics[:1])) from None
    return replace(instances[applied.arguments], name=name)


def _at_use(inner: Diagnostic, name: str, span: Span) -> Diagnostic:
    place = f" ({inner.span.file}:{inner.span.line}:{inner.span.column})" if inner.span else ""
    return Diagnostic(f"in {name}{place}, {inner.message}", inner.fix, span)
