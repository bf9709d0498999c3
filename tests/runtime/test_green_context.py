"""A call stays in the green context that its caller made current, and so on that context's SMs."""

import ctypes
from ctypes import byref, c_uint, c_void_p

import pytest
import torch
from support.checking import GPU, kernel_on, linear, moved

from garrison_dsl.backends import launcher, library
from garrison_dsl.hardware.targets import TARGETS
from garrison_dsl.plan.launch import DeviceSource, Parameter, Program
from garrison_dsl.runtime.machine import machine_for
from garrison_dsl.tensors import random_inputs
from garrison_dsl.toolchain import nvcc, tools

pytestmark = GPU.marks
SMS = 16
WHICH_SM = r"""
extern "C" __global__ void which_sm(int* out) {
  asm volatile("mov.u32 %0, %%smid;" : "=r"(out[blockIdx.x]));
  __nanosleep(20000);
}
"""


def driver(name, *arguments):
    assert getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments) == 0, name


@pytest.fixture(params=["null stream", "own stream"])
def in_green_context(request):
    """Runs a function with a green context of SMS SMs current, and waits for that context alone."""
    torch.zeros(1, device="cuda")
    whole, part = ((ctypes.c_uint64 * 64)() for _ in range(2))  # each has room for a CUdevResource
    description, green, context, stream = (c_void_p() for _ in range(4))
    sm_resource = with_default_stream = non_blocking = 1
    driver("cuDeviceGetDevResource", 0, whole, sm_resource)
    driver("cuDevSmResourceSplitByCount", part, byref(c_uint(1)), whole, None, 0, SMS)
    driver("cuDevResourceGenerateDesc", byref(description), part, 1)
    driver("cuGreenCtxCreate", byref(green), description, 0, with_default_stream)
    driver("cuCtxFromGreenCtx", byref(context), green)
    driver("cuGreenCtxStreamCreate", byref(stream), green, non_blocking, 0)
    own = request.param == "own stream"

    def run(function):
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.value) if own else None):
            driver("cuCtxPushCurrent_v2", context)
            try:
                result = function()
                driver("cuStreamSynchronize", stream if own else None)
            finally:
                driver("cuCtxPopCurrent_v2", byref(left := c_void_p()))
        assert left.value == context.value
        return result

    # The context is never destroyed, because torch's allocator keeps blocks that belong to its stream.
    return run


def test_blocks_run_only_on_the_contexts_sms(in_green_context, tmp_path):
    import tvm_ffi

    program = Program("which_sm", None, (Parameter("out", "out", "tensor"),), 1024)
    cubin = nvcc.run_nvcc(WHICH_SM, ["-cubin", f"-arch={machine_for(torch.device('cuda', 0)).target.arch}"])
    source = DeviceSource(WHICH_SM, "which_sm", ("out",), 0)
    text = launcher.cuda_launcher(program, source, cubin, TARGETS["sm80"])  # this kernel waits for no earlier one
    command = [tools.host_compiler(), *library.HOST_FLAGS, *library.includes(), "-xc++", "-", "-o", f"{tmp_path}/sm.so"]
    tools.run_tool([*command, "-ldl"], text)
    launch = tvm_ffi.load_module(f"{tmp_path}/sm.so")[launcher.ENTRY]
    confined, free = (torch.full((2048,), -1, dtype=torch.int32, device="cuda") for _ in range(2))
    in_green_context(lambda: launch(confined, len(confined)))
    launch(free, len(free))
    assert confined.min() >= 0 and len(confined.unique()) <= SMS < len(free.unique())


@pytest.mark.parametrize("rows", [16, 300])
def test_a_gemm_gives_the_same_bits_on_fewer_sms(in_green_context, rows):
    kernel = kernel_on("gpu", linear("mxfp4"))
    inputs = moved(random_inputs(kernel._ir, {"M": rows, "N": 2048, "K": 4096}), "gpu")
    prepared = kernel.prepare(w=inputs["w"])
    expected = prepared(inputs["x"])
    assert in_green_context(lambda: prepared(inputs["x"])).equal(expected)
