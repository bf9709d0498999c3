"""One of two ranks. Its arguments are the file at which they meet, and its number."""

import copy
import sys
from datetime import timedelta

import pytest
import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import parallelize_module

import garrison_dsl as gq

rank = int(sys.argv[2])
distributed.init_process_group("gloo", f"file://{sys.argv[1]}", timedelta(seconds=120), world_size=2, rank=rank)
mesh = init_device_mesh("cpu", (2,))
torch.manual_seed(0)
whole = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(3)))
with pytest.raises(gq.Error, match="splits a QuantLinear"):
    parallelize_module(whole, mesh, {"0": gq.nn.ColwiseParallel()})
gq.nn.quantize_(whole, "std.bnb.bnb4")
plan = {"0": gq.nn.ColwiseParallel(), "1": gq.nn.RowwiseParallel(), "2": gq.nn.ColwiseParallel(gather_output=True)}
parallel = parallelize_module(copy.deepcopy(whole), mesh, plan)
assert [layer.weight.shape for layer in parallel] == [(64, 128), (128, 64), (64, 128)]

x, dy = torch.randn(2, 3, 128, requires_grad=True), torch.randn(2, 3, 128)
y, wanted = parallel(x), x
for layer in whole:
    wanted = wanted @ layer.weight.dequantize().T + layer.bias
torch.testing.assert_close(y, wanted)
dx, first, second, third = torch.autograd.grad(wanted, (x, *(layer.bias for layer in whole)), dy)
own = dx, first.chunk(2)[rank], second, third.chunk(2)[rank]
torch.testing.assert_close(torch.autograd.grad(y, (x, *(layer.bias for layer in parallel)), dy), own)
with torch.no_grad():
    torch.testing.assert_close(parallel(x), wanted)
replicated = torch.nn.parallel.DistributedDataParallel(whole)
replicated(x).sum().backward()
torch.testing.assert_close(whole(x), wanted)
distributed.destroy_process_group()
