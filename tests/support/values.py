"""Small helpers for tests of values."""

import torch

from garrison_dsl.language import loads_module
from garrison_dsl.tensors import Format, encode, torch_dtype

STANDARD = "use std.scaled; use std.mx; use std.bnb; use std.affine; use std.gguf; use std.ct; use std.bitnet\n"


def format_of(name, text=""):
    """A format of the standard library, or one that `text` defines."""
    return Format(loads_module(STANDARD + text).format(name))


def kernel_of(text):
    """The one kernel in `text`, which may use the whole standard library."""
    (kernel,) = loads_module(STANDARD + text).kernels.values()
    return kernel


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def raw_bytes(tensor):
    return tensor.reshape(-1).view(torch.uint8).tolist()


def assert_same(got, expected):
    """Equal values; NaN matches NaN, and the sign of zero is not compared."""
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


def as_output(kernel, values):
    """`values` stored as the kernel's output."""
    format = kernel.output.tensor.format
    if format.element is None:
        return Format(format).quantize(values.float())
    if str(format.element) in ("float16", "bfloat16", "float32"):
        return values.to(torch_dtype(format.element))
    return encode(format, values.float())[""]
