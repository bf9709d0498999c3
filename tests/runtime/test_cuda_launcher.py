"""A CUDA kernel's library, against a stand-in for the driver that prints what it is asked to do."""

import os
import subprocess
import sys

import pytest
from support.checking import linear

import garrison_dsl as gq
from garrison_dsl.backends import CUDA, library
from garrison_dsl.hardware.targets import TARGETS
from garrison_dsl.passes.pipeline import lower
from garrison_dsl.plan.results import Request
from garrison_dsl.toolchain import tools

DRIVER = r"""
#include <cstdint>
#include <cstdio>
#include <cstdlib>
extern "C" {
int cuLibraryLoadData(void**, const char* image, ...) { printf("image %.3s\n", image + 1); return 0; }
int cuLibraryGetKernel(void**, void*, const char* name) { printf("entry %s\n", name); return 0; }
int cuDevicePrimaryCtxRetain(void** context, int) { *context = (void*)8; return 0; }
int cuKernelSetAttribute(int which, int value, void*, int) { printf("attribute %d = %d\n", which, value); return 0; }
int cuCtxGetDevice(int* device) { return (*device = atoi(getenv("CURRENT_DEVICE"))) < 0 ? 201 : 0; }
int cuMemsetD8Async(void*, unsigned char, size_t bytes, void*) { printf("clear %zu\n", bytes); return 0; }
int cuCtxPushCurrent_v2(void* context) { printf("push %p\n", context); return 0; }
int cuCtxPopCurrent_v2(void**) { puts("pop"); return 0; }
int cuGetErrorString(int, const char** text) { *text = "too many blocks"; return 0; }
int cuTensorMapEncodeTiled(void*, int, unsigned, void*, uint64_t* shape, uint64_t* pitch, unsigned* box, ...) {
  printf("map %lu x %lu, pitch %lu, box %u x %u\n", shape[1], shape[0], *pitch, box[1], box[0]);
  return 0;
}
int cuDriverGetVersion(int* version) { return *version = atoi(getenv("DRIVER_VERSION")), 0; }
struct Config { unsigned grid[3], block[3], shared_bytes; void* stream; unsigned (*attributes)[18], count; };
int cuLaunchKernelEx(Config* config, void*, void** values) {
  printf("launch %u x %u with %u", config->grid[0], config->block[0], config->shared_bytes);
  printf(", M = %d", *(int*)values[atoi(getenv("PLACE_OF_M"))]);
  for (int i = 0; i < config->count; ++i)
    printf(", attribute %u = %u", config->attributes[i][0], config->attributes[i][2]);
  puts("");
  return config->grid[0] > 100;
}
}
"""
CALL = """
import sys
sys.modules["torch"] = None  # it takes seconds to import, and a CUDA build would load the stand-in too
import numpy, tvm_ffi
launch = tvm_ffi.load_module(sys.argv[1])["launch"]
values = [numpy.zeros(4) if kind == "t" else 5 for kind in sys.argv[2]]
for arguments in ([*values, 7], [*values, 133], values):
    try:
        launch(*arguments)
    except RuntimeError as error:
        print(error, file=sys.stderr)
"""
CLEAR = """
#include "garrison/exported.h"
extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_launch(void*, const TVMFFIAny* args, int32_t, TVMFFIAny*) {
  DLTensor tensor = *gq_tensor(args[0]);
  tensor.device.device_type = kDLCUDA;
  tensor.data = nullptr;
  TVMFFIAny on_gpu = {kTVMFFIDLTensorPtr};
  on_gpu.v_ptr = &tensor;
  GqCall call("clear", kDLCUDA, &on_gpu);
  return -(call.wrong_tensor(0, "x", kDLFloat, 64, {4}) || call.clear(call.data(0), 32));
}
"""
# The device of the thread's current context: none, the tensors', as with a green context, or another.
contexts = pytest.mark.parametrize("current_device", [-1, 0, 1])


@pytest.fixture
def call(tmp_path, current_device):
    if sys.platform != "linux":
        pytest.skip("NVIDIA's driver is for Linux")
    tools.run_tool([tools.host_compiler(), "-shared", "-fPIC", "-xc++", "-", "-o", f"{tmp_path}/libcuda.so.1"], DRIVER)

    def run(library, kinds, **variables):
        variables |= {"LD_LIBRARY_PATH": str(tmp_path), "CURRENT_DEVICE": str(current_device)}
        command = [sys.executable, "-c", CALL, str(library), kinds]
        return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=True)

    return run


def in_context(current_device, *lines):
    """Only a thread with no context of the tensors' device is moved to that device's primary context."""
    return list(lines) if current_device == 0 else ["push 0x8", *lines, "pop"]


@pytest.mark.parametrize(
    ("current_device", "settings", "dependent"),
    [
        (-1, {"DRIVER_VERSION": "12030"}, ", attribute 6 = 1"),
        (0, {"DRIVER_VERSION": "12020"}, ""),
        (1, {"DRIVER_VERSION": "13000", "GARRISON_DEPENDENT_LAUNCH": "0"}, ""),
    ],
)
def test_a_launch(call, current_device, settings, dependent):
    target = TARGETS["sm90"]
    request = Request(gq.loads(linear("mxfp4")).kernel()._ir, target, {"N": 64, "K": 256}, {"M": 5}, frozenset("w"))
    (program,) = lower(request).programs
    source, kinds = CUDA.source(program, target), "".join(each.dtype[0] for each in program.parameters)
    done = call(CUDA.library(program, target), kinds, PLACE_OF_M=str(source.arguments.index("own_rows")), **settings)
    half, third = (max(source.shared_bytes, 228 * 1024 // parts) for parts in (2, 3))
    tensor_map, attribute = "map 5 x 256, pitch 512, box 5 x 64", f"attribute 8 = {half}"
    rest = f"M = 5{dependent}"
    assert done.stdout.splitlines() == [
        "image ELF",
        "entry gemm_kernel",
        *in_context(current_device, attribute, tensor_map, f"launch 7 x {program.threads} with {half}, {rest}"),
        *in_context(current_device, tensor_map, f"launch 133 x {program.threads} with {third}, {rest}"),
    ]
    assert "CUDA driver error 1: too many blocks" in done.stderr and "gemm was given the wrong arguments" in done.stderr


@contexts
def test_an_exports_own_copies(call, current_device, tmp_path):
    command = [
        tools.host_compiler(),
        *library.HOST_FLAGS,
        *library.includes(),
        "-xc++",
        "-",
        "-o",
        f"{tmp_path}/clear.so",
    ]
    tools.run_tool(command, CLEAR)
    assert call(tmp_path / "clear.so", "t").stdout.splitlines() == 3 * in_context(current_device, "clear 32")
