"""A quantized weight as torch code expects one: a frozen parameter with a float dtype and the weight's shape.

It holds only a handle. Matrix products and look-ups run Garrison's kernels, a write is quantized again, and any other
operator gets the dequantized values.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from garrison_dsl.errors import error
from garrison_dsl.nn import operators
from garrison_dsl.nn.kernels import FLOATS
from garrison_dsl.nn.weight import Weight
from garrison_dsl.tensors import Format, QuantizedTensor

aten = torch.ops.aten


class _WeightTensor(Tensor):
    """A weight, or its transpose."""

    _handle: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # pyrefly: ignore[bad-override]

    def __new__(cls, handle: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Self:
        with torch.inference_mode(False):  # or it could be neither viewed nor saved for a backward pass later
            self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=handle.device)
        self._handle = handle
        return self

    def __init__(self, *args: Any) -> None:
        pass

    def __tensor_flatten__(self) -> tuple[list[str], tuple[type, torch.dtype]]:
        return ["_handle"], (type(self), self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], kind: Any, shape: Any, strides: Any) -> Tensor:
        return kind[0](inner["_handle"], shape, kind[1])

    @classmethod
    # pyrefly: ignore[bad-override]
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = _OPERATORS[func](*args, **kwargs) if func in _OPERATORS else NotImplemented
        if result is NotImplemented:
            result = func.decompose(*args, **kwargs)  # in inference mode, `linear` and the like arrive whole
        return _on_values(func, args, kwargs) if result is NotImplemented else result

    def __setitem__(self, index: Any, value: Any) -> None:
        values = _writable(self)
        values[index] = value.float() if isinstance(value, Tensor) else value
        _store(self, values)

    def numpy(self, *, force: bool = False) -> Any:
        return _values(self).numpy(force=force)

    def tolist(self) -> list[Any]:
        return _values(self).tolist()


class _Transposed(_WeightTensor):
    pass


class QuantizedParameter(_WeightTensor, QuantizedTensor):  # pyrefly: ignore[inconsistent-inheritance]
    """A layer's `.weight`: a `torch.nn.Parameter` that is also a `QuantizedTensor`."""

    _is_hf_initialized = True  # or transformers would fill it with random numbers, as it does a new Linear

    @staticmethod
    def of(weight: Weight, dtype: torch.dtype) -> QuantizedParameter:
        parameter = QuantizedParameter(operators.handle_for(weight), weight.shape, dtype)
        parameter._is_param = True  # pyrefly: ignore[missing-attribute]
        return parameter

    @property
    def _weight(self) -> Weight:
        return operators.weight_of(self._handle)

    @property
    def format(self) -> Format:  # pyrefly: ignore[bad-override]
        return self._weight.format

    @property
    def fields(self) -> dict[str, Tensor]:  # pyrefly: ignore[bad-override]
        return self._weight.stored_on(self.device).fields

    def __getattr__(self, name: str) -> Tensor:
        """Loaders follow a key such as `weight.q` as a path of attributes."""
        weight = operators.weight_if_real(self._handle) if not name.startswith("_") else None
        if weight is None or name not in weight.field_names:
            raise AttributeError(f"a quantized weight has no attribute '{name}'")
        return weight.stored.fields[name]

    def dequantize(self) -> Tensor:
        return self._weight.dequantize()

    @property
    def nbytes(self) -> int:  # pyrefly: ignore[bad-override]
        return self._weight.nbytes

    def element_size(self) -> float:  # pyrefly: ignore[bad-override]
        """Scales included, so that `numel() * element_size()` is the memory that the weight takes."""
        weight = operators.weight_if_real(self._handle)
        return self.dtype.itemsize if weight is None else weight.nbytes / max(math.prod(weight.shape), 1)

    @property
    def requires_grad(self) -> bool:  # pyrefly: ignore[bad-override]
        """Codes have no gradient, so the weight stays frozen when its whole model is unfrozen."""
        return False

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        pass

    def requires_grad_(self, requires_grad: bool = True) -> Self:  # pyrefly: ignore[bad-override-param-name]
        return self

    def share_memory_(self) -> Self:
        return self

    @property
    def data(self) -> Tensor:  # pyrefly: ignore[bad-override]
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if value.shape != self.shape or value.device != self.device:
            message = f"a quantized weight {list(self.shape)} on {self.device} cannot change its shape or its device"
            raise error(message, "move its layer with .to(); resize a model before it is quantized")
        _copy(self, value)
        if value.dtype != self.dtype and value.is_floating_point():
            _set_data(self, QuantizedParameter(self._handle, tuple(self.shape), value.dtype))

    def __reduce_ex__(self, proto: Any) -> tuple[Callable[..., Tensor], tuple[Any, ...]]:
        return QuantizedParameter.of, (self._weight, self.dtype)

    def __deepcopy__(self, memo: dict[int, Any]) -> QuantizedParameter:
        return QuantizedParameter.of(copy.deepcopy(self._weight, memo), self.dtype)

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        weight = operators.weight_if_real(self._handle)
        name = weight.format.name if weight else ""
        return f"QuantizedParameter({name}{list(self.shape)}, {self.dtype} on {self.device})"


_set_data = vars(torch._C.TensorBase)["data"].__set__


def _values(w: _WeightTensor) -> Tensor:
    if isinstance(w, _Transposed):
        return operators.dequantized(w._handle, list(w.shape)[::-1], w.dtype).t()
    return operators.dequantized(w._handle, list(w.shape), w.dtype)


def _writable(w: _WeightTensor) -> Tensor:
    """In float32, so that a write is rounded only once."""
    values = operators.weight_of(w._handle).dequantize()
    return values.t() if isinstance(w, _Transposed) else values


def _store(w: _WeightTensor, values: Tensor) -> None:
    if stored := operators.weight_of(w._handle).encoding(values.t() if isinstance(w, _Transposed) else values, w.dtype):
        operators.write(w._handle, stored)


def _on_values(func: Any, args: Any, kwargs: Any) -> Any:
    """Runs any operator on dequantized copies, and quantizes again those that it writes to."""
    name = func.overloadpacket.__name__
    if name.endswith("_like") or name.startswith("new_"):  # these read no values
        empty = torch.empty((), dtype=args[0].dtype, device=args[0].device).expand(args[0].shape)
        return func(empty, *args[1:], **kwargs)
    if torch.Tag.inplace_view in func.tags:
        raise error(f"{name} cannot change the shape of a quantized weight", "use .dequantize() for a plain tensor")
    schema = func._schema.arguments
    given = dict(zip((each.name for each in schema), args)) | kwargs
    outputs = [given.get(each.name) for each in schema if each.alias_info and each.alias_info.is_write]
    written = [each for each in pytree.tree_leaves(outputs) if isinstance(each, _WeightTensor)]
    wide = {id(w): _writable(w) for w in written}
    args, kwargs = pytree.tree_map_only(
        _WeightTensor, lambda w: wide[id(w)] if id(w) in wide else _values(w), (args, kwargs)
    )
    result = func(*args, **kwargs)
    for w in written:
        _store(w, wide[id(w)])
    return written[0] if written and isinstance(result, Tensor) else result


def _alias(w: _WeightTensor) -> Tensor:
    return type(w)(w._handle, tuple(w.shape), w.dtype)


def _permuted(w: _WeightTensor, order: list[int]) -> Any:
    if w.dim() != 2:
        return NotImplemented
    if order[0] % 2 == 0:
        return _alias(w)
    return (QuantizedParameter if isinstance(w, _Transposed) else _Transposed)(w._handle, w.shape[::-1], w.dtype)


def _converted(w: _WeightTensor, *, dtype: Any = None, device: Any = None, **options: Any) -> Any:
    """Another dtype is only a label. The copy has a handle of its own, so a write to it leaves `w` alone."""
    dtype, weight = dtype or w.dtype, operators.weight_if_real(w._handle)
    if not dtype.is_floating_point or dtype.itemsize == 1 or (weight is None and device not in (None, w.device)):
        return NotImplemented
    handle = w._handle if weight is None else operators.handle_for(weight.on(device or w.device))
    return type(w)(handle, tuple(w.shape), dtype)


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if not isinstance(target, _WeightTensor):
        assert isinstance(source, _WeightTensor)
        return target.copy_(_values(source))
    if isinstance(source, QuantizedParameter) and isinstance(target, QuantizedParameter):
        own, other = target._weight, source._weight
        if own is other:
            return target
        if own.shape == other.shape and own.format._ir.reads_like(other.format._ir):
            operators.write(target._handle, other.stored_on(own.device))
            return target
    values = _values(source) if isinstance(source, _WeightTensor) else source
    _store(target, values.to(target.device).expand(target.shape))
    return target


def _product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Any:
    if isinstance(a, _WeightTensor):
        flipped = NotImplemented if isinstance(b, _WeightTensor) else _product(b.t(), _permuted(a, [1, 0]))
        return flipped if flipped is NotImplemented else flipped.t().contiguous()
    if not isinstance(b, _WeightTensor) or a.dtype not in FLOATS or a.dim() != 2 or b.dim() != 2:
        return NotImplemented
    if isinstance(b, _Transposed):
        return operators.product(a, b._handle, None, bias, b.shape[1])
    return operators.input_gradient(a, b._handle, None, b.shape[1])


def _product_plus(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    if (beta, alpha) != (1, 1) or isinstance(bias, _WeightTensor):
        return NotImplemented
    if isinstance(b, _Transposed) and not isinstance(a, _WeightTensor) and bias.shape == b.shape[1:]:
        return _product(a, b, bias)
    product = _product(a, b)
    return product if product is NotImplemented else product + bias


def _looked_up(w: Tensor, ids: Tensor, *options: Any, **more: Any) -> Any:
    if not isinstance(w, QuantizedParameter) or w.dim() != 2 or w.dtype not in FLOATS:
        return NotImplemented
    return operators.lookup(ids.flatten(), w._handle, w.shape[1], w.dtype).view(*ids.shape, w.shape[1])


_OPERATORS: dict[Any, Callable[..., Any]] = {
    aten.detach.default: _alias,
    aten.alias.default: _alias,
    aten.t.default: lambda w: _permuted(w, [1, 0]),
    aten.transpose.int: lambda w, first, second: _permuted(w, [0, 1] if (first - second) % 2 == 0 else [1, 0]),
    aten.permute.default: _permuted,
    aten._to_copy.default: _converted,
    aten.copy_.default: _copy,
    aten.mm.default: _product,
    aten.addmm.default: _product_plus,
    aten.embedding.default: _looked_up,
}
