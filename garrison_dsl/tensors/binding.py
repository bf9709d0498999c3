"""Checks the tensors given for a format's fields, and views them in the format's own shapes and dtypes."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import TypeGuard

import torch
from torch import Tensor

from garrison_dsl.errors import Diagnostic, Error, error
from garrison_dsl.ir.formats import Field, Format, Member
from garrison_dsl.ir.storage import Storage
from garrison_dsl.ir.text import brackets
from garrison_dsl.ir.types import UINT8, ElementType, FloatType
from garrison_dsl.language import check_format_at
from garrison_dsl.tensors.bits import stored_shape
from garrison_dsl.tensors.codes import code_dtype, torch_dtype


def checked_shape(format: Format, shape: Sequence[int]) -> tuple[int, ...]:
    """A logical shape at which `format` is legal."""
    wanted = f"[{', '.join(size.name for size in format.sizes)}]"
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise error(f"the shape {shape!r} is not a sequence of integers", f"give the sizes {wanted}") from None
    if any(size.bit_length() > 64 for size in sizes):  # Python may refuse even to print it
        raise error("the shape has a size that does not fit int64", f"give the sizes {wanted}")
    check_format_at(format, sizes)
    return sizes


def bind_fields(format: Format, fields: Mapping[str, Tensor], shape: tuple[int, ...], owner: str) -> dict[str, Tensor]:
    """Dense tensors in the format's order. `owner` is the argument's name in messages, or empty."""
    prefix = f"{owner}." if owner else ""
    names = [member.name for member in format.members]
    listing = f"the fields of '{format.name}' are {', '.join(repr(prefix + name) for name in names)}"
    if not isinstance(fields, Mapping):
        raise error(f"the fields must be a dict of tensors, not {describe(fields)}", listing)
    faults = [Diagnostic(f"there is no field '{prefix}{name}'", listing) for name in fields if name not in names]
    storage = _storage(format, tuple(shape))
    for member in format.members:
        if member.name not in fields:
            faults.append(Diagnostic(f"no tensor was given for '{prefix}{member.name}'", listing, member.span))
        elif fault := _mismatch(storage, shape, member, fields[member.name], prefix):
            faults.append(fault)
    if faults:
        raise Error(*faults)
    common_device({prefix + name: fields[name].device for name in names})
    return {member.name: _canonical(storage, member, fields[member.name]) for member in format.members}


@lru_cache(maxsize=256)
def _storage(format: Format, shape: tuple[int, ...]) -> Storage:
    """The layers of a model share few shapes, and a `Storage` remembers what it has worked out."""
    return Storage(format, shape)


def is_dense(value: object) -> TypeGuard[Tensor]:
    """Whether the value is a tensor that is neither sparse nor nested. It may have any strides."""
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested


def holds_words(tensor: Tensor, word: ElementType) -> bool:
    """Whether the tensor's dtype is `word`'s, or one that may stand for it."""
    if isinstance(word, FloatType) and word.bits == 8 and tensor.dtype == torch.uint8:
        return True
    return tensor.dtype == torch_dtype(word) or (word == UINT8 and tensor.dtype == torch.float4_e2m1fn_x2)


def common_device(devices: Mapping[str, torch.device]) -> torch.device:
    """The one device of some named tensors; the CPU if there are none."""
    first, device = next(iter(devices.items()), ("", torch.device("cpu")))
    for name, other in devices.items():
        if other != device:
            raise error(f"'{first}' is on {device}, but '{name}' is on {other}", "move them to one device with .to()")
    return device


def describe(value: object) -> str:
    if is_dense(value):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    if isinstance(value, Tensor):
        return "a nested tensor" if value.is_nested else f"a tensor of layout {value.layout}"
    return f"a value of type {type(value).__name__}"


def _mismatch(
    storage: Storage, shape: tuple[int, ...], member: Member, given: object, prefix: str
) -> Diagnostic | None:
    word, wanted = storage.stored(member).word, stored_shape(storage, member)
    if not is_dense(given):
        fix = "give a dense torch.Tensor"
    elif not holds_words(given, word):
        same_width = given.element_size() * 8 == word.bits
        fix = f"give a tensor of dtype {word}" + (f": .view(torch.{word}) if its bits are right" if same_width else "")
    elif _merged_or_split(given.shape, wanted):
        return None
    elif len(wanted) == 2 and tuple(given.shape) == wanted[::-1]:
        fix = "transpose the tensor"
        if isinstance(member, Field) and member.type == word and len(member.subscripts) == 2:
            fix += f", or declare {member.name}: {member.type}{brackets(member.subscripts[::-1])}"
    else:
        fix = "check the logical shape and the format's parameters; a tensor's axes may only be merged or split"
    leading = len(storage.leading)
    sizes = [f"{size.name} = {value}" for size, value in zip(storage.format.sizes, shape[leading:])]
    if leading:
        sizes.append(f"leading sizes {list(shape[:leading])}")
    message = f"'{prefix}{member.name}' must be {word}{list(wanted)} for {', '.join(sizes)}"
    return Diagnostic(f"{message}, but the tensor is {describe(given)}", fix, member.span)


def _merged_or_split(given: Sequence[int], wanted: Sequence[int]) -> bool:
    if 0 in given or 0 in wanted:
        return 0 in given and 0 in wanted
    cuts, wanted_cuts = (set(itertools.accumulate(shape, operator.mul, initial=1)) for shape in (given, wanted))
    return max(cuts) == max(wanted_cuts) and (cuts <= wanted_cuts or wanted_cuts <= cuts)


def _canonical(storage: Storage, member: Member, given: Tensor) -> Tensor:
    word = storage.stored(member).word
    # As integers, because torch cannot copy every narrow dtype.
    words = given.detach().view(code_dtype(word.bits)).contiguous()
    return words.view(stored_shape(storage, member)).view(torch_dtype(word))
