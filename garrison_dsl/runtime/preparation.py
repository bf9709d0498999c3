"""Packing weights once. The packing kernel checks the recipe on every value; one that fails is not used."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import or_
from typing import Any

import torch

from garrison_dsl.errors import error
from garrison_dsl.ir.expr import Expr, constant, rewrite
from garrison_dsl.ir.lowered import Slot, field_key
from garrison_dsl.passes.weight_sizes import NOTABLE_GROWTH, weight_bits
from garrison_dsl.plan.launch import FAULTS, GROUPS, ORDER, Launch, Scratch, keys_of
from garrison_dsl.plan.packing import RECIPE_FAILS, Recipe
from garrison_dsl.plan.results import Packed, Request
from garrison_dsl.runtime import plans
from garrison_dsl.runtime.launch import Step, Values
from garrison_dsl.runtime.machine import Machine


@dataclass
class Packs:
    """What packing made, and the request under which it did."""

    request: Request
    values: Values = field(default_factory=dict)
    sources: frozenset[str] = frozenset()  # the arguments that were packed
    signatures: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    faults: int = 0  # it changes when new values are packed into the same memory
    keeps_stored: bool = False  # the sources' stored fields are kept too, so any kernel can be prepared from them


@dataclass(frozen=True, eq=False, repr=False)
class PreparedTensor:
    """An argument of a prepared kernel. Give it to another kernel's `prepare` to share its memory."""

    _stand_in: Any  # has the argument's type, shape and device
    _fields: Mapping[str, Any]  # the fields that the kernel still reads as stored
    _packs: Packs | None
    _original: Callable[[], Any]  # gives None once the caller has let go of an argument that was packed

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._stand_in.shape)

    @property
    def nbytes(self) -> int:
        return held_bytes(self)

    def __repr__(self) -> str:
        return f"PreparedTensor({list(self.shape)}, {self.nbytes} bytes on {self._stand_in.device})"


def held_bytes(*tensors: PreparedTensor) -> int:
    """Arguments that were packed together, as a gate and its partner are, share their memory."""
    groups = [each._fields for each in tensors] + [each._packs.values for each in tensors if each._packs]
    return distinct_bytes(each for group in groups for each in group.values() if isinstance(each, torch.Tensor))


def distinct_bytes(tensors: Iterable[torch.Tensor]) -> int:
    """A tensor that comes several times counts once."""
    return sum({id(each): each.nbytes for each in tensors}.values())


def pack(machine: Machine, request: Request, values: Values, may_skip_sorting: bool = True) -> Packs:
    plan = plans.packed(request)
    if not (plan.tensor_cores or plan.panels):
        if plan.path == "simt" and plan.request.trust != "unchecked":
            _warn(request, f"takes the slow SIMT kernel: {plan.rejections[0].why}")
        elif request.trust == "nothing":
            _warn(request, "reads its weights as stored, which is slower: some are too large, or are not finite")
        return Packs(request)
    preparation = plans.preparation(request)
    if not preparation.packers:
        return Packs(request)
    made = {each.key: _allocate(each, machine.device) for each in preparation.results}
    if preparation.group_reader:
        groups = torch.empty_like(made[ORDER])
        Step(machine, preparation.group_reader, request.sizes)({**values, GROUPS: groups})
        if may_skip_sorting and bool((groups[1:] >= groups[:-1]).all()):
            return pack(machine, replace(request, groups_in_order=True), values)
        made[ORDER] = groups.argsort(stable=True).int()
    for packer in preparation.packers:
        Step(machine, packer, request.sizes)({**values, **made})
    faults = int(made.pop(FAULTS).item())
    if faults & RECIPE_FAILS and any(recipe.folds for recipe in plan.recipes):
        return pack(machine, replace(request, may_fold=False), values)
    if faults & RECIPE_FAILS and request.trust == "recipe":
        _warn(request, "takes a longer decode: some values are outside what the short one handles, or are not finite")
        return pack(machine, replace(request, trust="carrier"), values)
    if faults & preparation.overflow_faults:
        return pack(machine, replace(request, trust="nothing"), values)
    if (bits := weight_bits(plan)) and bits.prepared > NOTABLE_GROWTH * bits.stored:
        _warn(request, f"makes its weights {bits.prepared / bits.stored:.1f} times as large: {bits}")
    return Packs(request, made, _sources(request), signatures_of(plan), faults)


def adopt(request: Request, shared: Mapping[str, PreparedTensor]) -> Packs | None:
    """Use other kernels' packings, in whichever direction this kernel sums. None if the stored fields must serve."""
    given = {name: each._packs for name, each in shared.items() if each._packs}
    first, made_by = next((name, packs.request) for name, packs in given.items())
    why = "it was packed together with other arguments, for other values, or for another target"
    request = replace(request, trust=made_by.trust, groups_in_order=made_by.groups_in_order, may_fold=made_by.may_fold)
    suits = all(len(each.sources) == 1 and _outcome(each.request) == _outcome(request) for each in given.values())
    faults = reduce(or_, (each.faults for each in given.values()))
    for transposed in (None, False, True) if suits else ():
        wanted = replace(request, transposed=transposed)
        plan = plans.packed(wanted)
        is_packed = plan.tensor_cores or plan.panels
        values = _packed_already(wanted, given) if is_packed and _sources(wanted) == given.keys() else None
        if values and not faults & plans.preparation(wanted).overflow_faults:
            kept = {key for name in given for key in values_of(name, shared[name])}
            if lost := {key for key in plans.keys_read(wanted) if key.partition(".")[0] in given} - kept:
                why = f"this kernel reads {min(lost)} as stored, and only its packed form was kept"
                break
            return Packs(wanted, values, frozenset(given), signatures_of(plan), faults)
        why = "this kernel needs another carrier or reads it differently"
        why = plan.rejections[0].why if plan.rejections and not is_packed else why
    if all(each.keeps_stored for each in given.values()):
        return None
    message = f"'{request.kernel.name}' cannot share {shared[first]} as '{first}': {why}"
    raise error(message, "prepare this kernel from the original tensor")


def _outcome(request: Request) -> tuple[Any, ...]:
    """What packing found that the values allow."""
    return request.target, request.trust, request.groups_in_order, request.may_fold


def _packed_already(request: Request, given: Mapping[str, Packs]) -> Values | None:
    """The tiles of each product, from the packing of the argument that it reads. None unless all are there."""
    values, signatures = Values(), signatures_of(plans.packed(request))
    for (key, signature), packer in zip(signatures.items(), plans.preparation(request).packers):
        packs, *others = [given[name] for name in _read_by(packer) & given.keys()] or [Packs(request)]
        own = next((own for own, each in packs.signatures.items() if each == signature), None)
        if others or own is None:
            return None
        values |= {key: packs.values[own]} | {name: packs.values[name] for name in packs.values.keys() & {ORDER}}
    # Kernels that hold one dict are known to hold one packing.
    return next((each.values for each in given.values() if _are_same(each.values, values)), values)


def _are_same(values: Values, others: Values) -> bool:
    return values.keys() == others.keys() and all(value is others[key] for key, value in values.items())


def fields_of(name: str, values: Values) -> dict[str, Any]:
    return {key.partition(".")[2]: value for key, value in values.items() if key.partition(".")[0] == name}


def values_of(name: str, tensor: PreparedTensor) -> Values:
    return {field_key(name, each): value for each, value in tensor._fields.items()}


def _allocate(result: Scratch, device: torch.device) -> torch.Tensor:
    allocate = torch.zeros if result.zeroed else torch.empty
    return allocate(constant(result.bytes) // 4, dtype=torch.int32, device=device)


def _sources(request: Request) -> frozenset[str]:
    return request.prepared & _read_by(*plans.preparation(request).packers)


def _read_by(*launches: Launch) -> set[str]:
    return {key.partition(".")[0] for key in keys_of(launches)}


def signatures_of(plan: Packed) -> dict[str, tuple[Any, ...]]:
    """By the key of each product's tiles. Equal for products that store the same bytes, whatever they call a tensor."""

    def nameless(expr: Expr) -> Expr:
        return rewrite(expr, lambda each: replace(each, tensor="") if isinstance(each, Slot) else each)

    signatures = {}
    for recipe, packing in (
        zip(plan.panels.recipes, plan.panels.packings) if plan.panels else zip(plan.recipes, plan.packings)
    ):
        fields = [replace(each, code=nameless(each.code)) for each in recipe.group_fields]
        stored = (recipe.places, recipe.carrier, fields) if isinstance(recipe, Recipe) else fields
        signatures[packing.key] = nameless(recipe.code), stored, replace(packing, key="")
    return signatures


def _warn(request: Request, text: str) -> None:
    warnings.warn(f"'{request.kernel.name}' {text}", stacklevel=2)
