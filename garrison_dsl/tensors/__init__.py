"""Quantized tensors in plain torch, on any device. Shares no code with the passes or the templates."""

from garrison_dsl.tensors.arguments import Bound, Value, bind_arguments
from garrison_dsl.tensors.codes import torch_dtype
from garrison_dsl.tensors.encoding import encode
from garrison_dsl.tensors.quantized import Format, QuantizedTensor
from garrison_dsl.tensors.random_formats import random_quantized
from garrison_dsl.tensors.random_kernels import random_inputs

__all__ = [
    "Bound",
    "Format",
    "QuantizedTensor",
    "Value",
    "bind_arguments",
    "encode",
    "random_inputs",
    "random_quantized",
    "torch_dtype",
]
