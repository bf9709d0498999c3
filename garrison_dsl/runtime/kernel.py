"""Kernels, as users call them."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Integral, Rational
from typing import Any

import torch

from garrison_dsl import reference
from garrison_dsl.backends.parallel import build_all
from garrison_dsl.errors import Error, error
from garrison_dsl.hardware.targets import Target
from garrison_dsl.ir import kernels
from garrison_dsl.ir.expr import constant
from garrison_dsl.language import check_kernel_at
from garrison_dsl.passes.explanation import explain
from garrison_dsl.passes.open_sums import with_sum_open
from garrison_dsl.passes.parts import parts_of
from garrison_dsl.passes.pipeline import with_matrices_fixed
from garrison_dsl.plan.chain import Chain, suffix_of
from garrison_dsl.plan.launch import own_key
from garrison_dsl.plan.results import Emitted, Request
from garrison_dsl.plan.tiling import Tiling
from garrison_dsl.runtime import plans
from garrison_dsl.runtime.checking import check_output, original_of, originals, stored_lets
from garrison_dsl.runtime.first_use import check_once
from garrison_dsl.runtime.formats import Format
from garrison_dsl.runtime.launch import Call, Values, add_value
from garrison_dsl.runtime.machine import Machine, machine_for
from garrison_dsl.runtime.preparation import Packs, PreparedTensor, adopt, fields_of, pack, values_of
from garrison_dsl.runtime.registry import register
from garrison_dsl.runtime.tuning import chosen_tiling, policy
from garrison_dsl.runtime.updates import call_updating, with_copies
from garrison_dsl.tensors import Bound, QuantizedTensor, bind_arguments, random_inputs
from garrison_dsl.tensors.arguments import bind_some, combinations_of

_REMEMBERED_CALLS = 4096
_LARGE_CALL = 2**28  # products, which take the SIMT kernel some tens of microseconds


class Kernel:
    """Call it with its arguments, by position or by name. Their device picks the target."""

    def __init__(self, ir: kernels.Kernel, emulated: Target | None = None) -> None:
        self._ir, self._emulated = ir, emulated
        self._in_place = self.prepare()

    @property
    def name(self) -> str:
        return self._ir.name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._in_place(*args, **kwargs)

    def prepare(self, /, **arguments: Any) -> PreparedKernel:
        """Fix some arguments, and pack the weights among them. Do not change them afterwards."""
        kind = PreparedKernel if len(parts_of(self._ir)) == 1 else PreparedChain
        return kind(self._ir, self._emulated, arguments)

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """Which path a call with these arguments takes, and why."""
        return self._in_place.explain(*args, **kwargs)

    def reference(self, /, *args: Any, **kwargs: Any) -> Any:
        """Each output before it is rounded, in float64, computed without the compiler. No argument is changed."""
        return reference.reference(self._ir, bind_arguments(self._ir, args, kwargs))

    def check(self, output: Any, /, *args: Any, **kwargs: Any) -> None:
        """Raise `Error` unless `output`, from any library, is as close to the reference as the language demands."""
        bound = bind_arguments(self._ir, args, kwargs)
        check_output(self._ir, bound, output, reference.allowed_precision(self._ir, bound.sizes))

    def __repr__(self) -> str:
        return f"Kernel({self.name})"


class PreparedKernel:
    """Made by `Kernel.prepare`. Call it with the remaining arguments."""

    _is_shortlisted = False
    _keeps_stored = True  # on the CPU and on Metal, where `check` and any other kernel may be given a prepared tensor

    def __init__(self, ir: kernels.Kernel, emulated: Target | None, given: Mapping[str, Any]) -> None:
        self._ir, self._emulated, self._updated = ir, emulated, ir.updated
        for name in given.keys() & self._updated:
            raise error(f"'{name}' is updated in place, so it cannot be prepared", "give it to each call instead")
        self._open = tuple(argument.name for argument in ir.arguments if argument.name not in given)
        self._calls: dict[tuple[Any, ...], tuple[Call, Values | None]] = {}
        self._has_warned, self._registered = False, register(self)
        self._formats = tuple(Format(output.format) for output in ir.outputs)
        self._packs: dict[tuple[Any, ...], Packs] = {}
        self._shared = {name: value for name, value in given.items() if isinstance(value, PreparedTensor)}
        bound = bind_some(ir, {**given, **{name: value._stand_in for name, value in self._shared.items()}})
        self._names, self._sizes, self._numbers = frozenset(given), bound.sizes, _numbers(bound)
        self._shapes = {name: tuple(getattr(value, "shape", ())) for name, value in bound.values.items()}
        self._device = None if self._numbers == self._names else bound.device
        self._values: Values = {}
        self._held: Values = {}
        for name, value in bound.values.items():
            if name in self._shared:
                self._values.update(values_of(name, self._shared[name]))
            else:
                add_value(self._values, name, value)
        self.tensors: dict[str, PreparedTensor] = {}
        self._prepare(given, bound)

    def _prepare(self, given: Mapping[str, Any], bound: Bound) -> None:
        packs = self._pack_now() if self._device and self._sizes.keys() >= set(self._ir.static_sizes) else None
        for name in self._names - self._numbers:
            own = packs if packs and name in packs.sources else None
            is_let_go = own is not None and not own.keeps_stored
            fields, original = fields_of(name, self._values), original_of(given[name], is_let_go)
            self.tensors[name] = PreparedTensor(_stand_in(bound.values[name]), fields, own, original)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != len(self._open):
            by_name = self._open[len(args) :]
            if len(args) > len(self._open) or kwargs.keys() != set(by_name):
                self._bind(args, kwargs)  # says what is wrong
            args = (*args, *(kwargs[name] for name in by_name))
        if torch.compiler.is_dynamo_compiling():
            from garrison_dsl.runtime import traced

            return traced.call(self, args)
        key = tuple(map(_kind, args))
        found = self._calls.get(key)
        if found is None:
            if len(self._calls) >= _REMEMBERED_CALLS:
                self._calls.clear()
            found = self._calls[key] = self._first_call(args)
        call, values = found[0], (found[1] or self._held).copy()
        for name, value in zip(self._open, args):
            add_value(values, name, value)
        return call_updating(self._ir, call, values, dict(zip(self._open, args))) if self._updated else call(values)

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """Which path a call with these arguments takes, and why."""
        return explain(self._chain(self._bind(args, kwargs)))

    def check(self, output: Any, /, *args: Any, **kwargs: Any) -> None:
        """Raise `Error` unless `output` is as close to the reference as this kernel's own result must be.

        A prepared argument may be given again by name, and must be if it was packed and its original is gone. A kernel
        with reductions in its `let` tensors runs again, and each statement is checked on what it read in that run.
        """
        again = {name: kwargs.pop(name) for name in self._names & kwargs.keys()}
        bound = self._bind(args, kwargs)
        numbers = {name: self._values[name] for name in self._numbers}
        every = bind_arguments(self._ir, (), {**numbers, **originals(self.tensors, again), **bound.values})
        lets = self._observed(bound)[1] if self._ir.reduces_before_last else None
        check_output(self._ir, every, output, self._chain(bound).precision, lets)

    def warmup(self, /, **sizes: int | Iterable[int]) -> None:
        """Compile, load and run once what calls at every combination of these sizes need, as in `warmup(M=[1, 16])`."""
        if self._device is None:
            fix = "prepare its weights first, or give a call to gq.nn.warmup_kernels"
            raise error(f"no tensor of '{self._ir.name}' is prepared, so its device is unknown", fix)
        machine = machine_for(self._device, self._emulated)
        every = list(combinations_of(self._ir, sizes, self._sizes))

        def inputs(sizes: Mapping[str, int]) -> dict[str, Any]:
            return random_inputs(self._ir, sizes, device=machine.device, only=self._open)

        if not machine.emulates:
            chains = (self._chain(self._bind((), inputs(each))) for each in every)
            build_all([program for chain in chains for program in chain.programs], machine.target)
        for each in every:
            self(**inputs(each))

    def __repr__(self) -> str:
        return f"PreparedKernel({self._ir.name}({', '.join(self._open)}))"

    def _first_call(self, args: tuple[Any, ...]) -> tuple[Call, Values | None]:
        """What to remember for arguments of this kind. Without values of its own, a call gets `_held`."""
        return self._call_for(self._bind(args, {}))

    def _observed(self, bound: Bound, tiling: Tiling | None = None) -> tuple[Any, dict[str, Any]]:
        """The result of a call that changes no argument, and the `let` tensors that a comparison should be given."""
        call, values = self._call_for(bound, tiling)
        for name, value in with_copies(self._ir, bound.values).items():
            add_value(values, name, value)
        return call(values), stored_lets(self._ir, bound.sizes, values)

    def _bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Bound:
        bound = bind_arguments(self._ir, args, kwargs, self._sizes, self._shapes)
        if self._device is None:
            return bound
        if bound.device != self._device and _numbers(bound) != bound.values.keys():
            message = f"'{self._ir.name}' was prepared on {self._device}, but its arguments are on {bound.device}"
            raise error(message, f"move them to {self._device}, or prepare again on {bound.device}")
        return replace(bound, device=self._device)

    def _request(self, machine: Machine, sizes: Mapping[str, int]) -> Request:
        fixed = {name: sizes[name] for name in self._ir.sizes if name in self._ir.static_sizes or name in self._sizes}
        expected = {name: sizes.get(name, 1) for name in self._ir.sizes if name not in fixed}
        return with_matrices_fixed(Request(self._ir, machine.target, fixed, expected, self._names, self._numbers))

    def _packs_for(self, machine: Machine, request: Request) -> Packs:
        key = machine, frozenset(request.sizes.items())
        if key not in self._packs:
            packed = [each._packs for each in self._shared.values() if each._packs]
            packs = adopt(request, self._shared) if packed else None
            packs = packs or (pack(machine, request, self._values) if self._names else Packs(request))
            is_whole = all(each.keeps_stored for each in packed)
            packs.keeps_stored = self._keeps_stored and is_whole and machine.target.backend != "cuda"
            self._packs[key] = packs
        return self._packs[key]

    def _pack_now(self) -> Packs | None:
        """Afterwards only what a call reads is kept, so that the original codes can be freed."""
        assert self._device
        machine = machine_for(self._device, self._emulated)
        request = self._request(machine, self._sizes)
        try:
            check_kernel_at(self._ir, {**request.sizes, **request.expected_sizes})
        except Error:
            return None  # the first call has the true sizes, and either packs or says what is wrong
        packs = self._packs_for(machine, request)
        if packs.sources and not packs.keeps_stored:
            read = plans.keys_read(packs.request)
            unread = {key for key in self._values if key.partition(".")[0] in packs.sources} - read
            self._values = {key: value for key, value in self._values.items() if key not in unread}
        return packs

    def _plan(self, bound: Bound, tiling: Tiling | None = None, may_measure: bool = False) -> Emitted:
        machine = machine_for(bound.device, self._emulated)
        sized, numbers = self._request(machine, bound.sizes), self._numbers | _numbers(bound)
        request = replace(self._packs_for(machine, sized).request, numbers=numbers, expected_sizes=sized.expected_sizes)
        request = with_sum_open(replace(request, aligned=sized.aligned))
        plan = plans.emitted(request, tiling, self._is_shortlisted and policy() == "default")
        tuned = None if tiling else chosen_tiling(machine, plan, may_measure)
        return plans.emitted(request, tuned) if tuned else plan

    def _chain(self, bound: Bound) -> Chain:
        return Chain.of(self._plan(bound))

    def _call_for(self, bound: Bound, tiling: Tiling | None = None) -> tuple[Call, Values]:
        plan, values = self._ready(bound, tiling)
        return Call(machine_for(bound.device, self._emulated), plan, bound.sizes, *self._formats), values

    def _ready(self, bound: Bound, tiling: Tiling | None) -> tuple[Chain, Values]:
        """The plan, tuned and checked as the settings ask, and all that `prepare` holds for it."""
        machine, plan = machine_for(bound.device, self._emulated), self._plan(bound, tiling, may_measure=True)
        if machine.is_untried and 0 not in bound.sizes.values():
            check_once(machine, plan)
        if plan.path == "simt" and plan.request.trust == "unchecked" and not self._has_warned:
            self._warn_if_large(plan, bound.sizes)
        return Chain.of(plan), {**self._values, **self._packs_for(machine, plan.request).values}

    def _warn_if_large(self, plan: Emitted, sizes: Mapping[str, int]) -> None:
        outputs = constant(plan.row_count * plan.column.extent, sizes)
        if outputs * sum(constant(gemm.axis.extent, sizes) for gemm in plan.gemms) >= _LARGE_CALL:
            self._has_warned = True
            warnings.warn(f"'{self._ir.name}' takes the slow SIMT kernel: {plan.rejections[0].why}", stacklevel=5)


class PreparedChain(PreparedKernel):
    """A kernel of several parts. Each is prepared and tuned as a kernel of its own, and a call runs all as one plan."""

    _Part: type[PreparedKernel] = PreparedKernel

    def _prepare(self, given: Mapping[str, Any], bound: Bound) -> None:
        self._parts = [
            self._Part(part, self._emulated, {name: given[name] for name in given if name in part.tensors})
            for part in parts_of(self._ir)
        ]
        for part in reversed(self._parts):
            self.tensors.update(part.tensors)
        # The parts hold all that they read, and have let go of the codes that they packed.
        self._values = {key: value for key, value in self._values.items() if key.partition(".")[0] not in self.tensors}
        for name in self._names - self._numbers - self.tensors.keys():
            original = original_of(given[name], is_packed=False)
            self.tensors[name] = PreparedTensor(
                _stand_in(bound.values[name]), fields_of(name, self._values), None, original
            )

    def _chain(self, bound: Bound) -> Chain:
        return Chain(self._ir, tuple(part._plan(_for_part(part._ir, bound)) for part in self._parts))

    def _ready(self, bound: Bound, tiling: Tiling | None) -> tuple[Chain, Values]:
        plans, values = [], dict(self._values)
        for number, part in enumerate(self._parts):
            chain, own = part._ready(_for_part(part._ir, bound), tiling)
            plans += chain.parts
            values.update((own_key(key, suffix_of(number)), value) for key, value in own.items())
        return Chain(self._ir, tuple(plans)), values


def _for_part(part: kernels.Kernel, bound: Bound) -> Bound:
    sizes = {name: bound.sizes[name] for name in part.sizes}
    return Bound(sizes, {name: value for name, value in bound.values.items() if name in part.tensors}, bound.device)


def _numbers(bound: Bound) -> frozenset[str]:
    return frozenset(name for name, value in bound.values.items() if isinstance(value, int | float))


def _kind(value: Any) -> Any:
    """All that the checks and the choice of a kernel depend on."""
    if isinstance(value, QuantizedTensor):  # first, since a layer's weight is a tensor too
        return value.shape, value.format._reading, value.device
    if isinstance(value, torch.Tensor) and not value.is_nested:
        return value.shape, value.dtype, value.device
    if isinstance(value, Integral) and int(value).bit_length() <= 64:  # only its range is checked
        return int, value < 0, max(int(value), ~int(value)).bit_length()
    return value if isinstance(value, Rational) else type(value)  # it may be too large for a float


def _stand_in(value: Any) -> Any:
    if isinstance(value, QuantizedTensor):
        return replace(value, fields={"": torch.empty(0, device=value.device)})
    return value.new_empty(()).expand(value.shape)
