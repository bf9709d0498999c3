"""The work of `Kernel.check` and `PreparedKernel.check`."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from typing import Any

from garrison_dsl.errors import error
from garrison_dsl.ir.kernels import Kernel
from garrison_dsl.reference import Precision, compare
from garrison_dsl.runtime.preparation import PreparedTensor
from garrison_dsl.tensors import Bound


def check_output(kernel: Kernel, bound: Bound, output: Any, precision: Precision) -> None:
    comparison = compare(kernel, bound, output, precision)
    if comparison.is_wrong:
        fix = "make sure that it was computed from these arguments; `reference` gives the expected values"
        raise error(f"the output of '{kernel.name}' is wrong: {comparison}", fix)
    if comparison.is_blind:
        fix = "check it on inputs whose products cancel less, or on small whole numbers, whose sums are exact"
        raise error(f"the output of '{kernel.name}' cannot be checked on these arguments: {comparison}", fix)


def original_of(argument: Any, is_packed: bool) -> Callable[[], Any]:
    """A packed argument is held weakly, since `prepare` promises to let go of the original codes."""
    if isinstance(argument, PreparedTensor):
        return argument._original
    return weakref.ref(argument) if is_packed else lambda: argument


def originals(prepared: Mapping[str, PreparedTensor], given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments as they were before `prepare`. Unpacking them instead would hide a fault in the packing."""
    values = {**{name: tensor._original() for name, tensor in prepared.items()}, **given}
    for name in prepared:
        if values[name] is None:
            message = f"the reference needs '{name}' as it was before it was packed, but that tensor has been freed"
            raise error(message, f"keep the tensor, or give it again by name: check(output, ..., {name}={name})")
    return values
