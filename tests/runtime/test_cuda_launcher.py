"""A CUDA kernel's library, against a stand-in for the driver that prints what it is asked to do."""

import os
import subprocess
import sys

import pytest
import torch
from support.checking import linear

import garrison_dsl as gq
from garrison_dsl.hardware.targets import TARGETS
from garrison_dsl.passes.pipeline import lower
from garrison_dsl.plan.results import Request
from garrison_dsl.toolchain import build, tools

DRIVER = r"""
#include <cstdint>
#include <cstdio>
#include <cstdlib>
extern "C" {
int cuLibraryLoadData(void**, const char* image, ...) { printf("image %.3s\n", image + 1); return 0; }
int cuLibraryGetKernel(void**, void*, const char* name) { printf("entry %s\n", name); return 0; }
int cuDevicePrimaryCtxRetain(void** context, int) { *context = (void*)8; return 0; }
int cuKernelSetAttribute(int which, int value, void*, int) { printf("attribute %d = %d\n", which, value); return 0; }
int cuCtxGetCurrent(void** context) { *context = nullptr; return 0; }
int cuCtxPushCurrent_v2(void*) { puts("push"); return 0; }
int cuCtxPopCurrent_v2(void**) { puts("pop"); return 0; }
int cuGetErrorString(int, const char** text) { *text = "too many blocks"; return 0; }
int cuTensorMapEncodeTiled(void*, int, unsigned, void*, uint64_t* shape, uint64_t* pitch, unsigned* box, ...) {
  printf("map %lu x %lu, pitch %lu, box %u x %u\n", shape[1], shape[0], *pitch, box[1], box[0]);
  return 0;
}
int cuLaunchKernel(void*, unsigned blocks, int, int, unsigned threads, int, int, unsigned, void*, void** values) {
  printf("launch %u x %u, M = %d\n", blocks, threads, *(int*)values[atoi(getenv("PLACE_OF_M"))]);
  return blocks > 100;
}
}
"""
CALL = """
import sys, numpy, tvm_ffi
launch = tvm_ffi.load_module(sys.argv[1])["launch"]
values = [numpy.zeros(4) if kind == "t" else 5 for kind in sys.argv[2]]
for arguments in ([*values, 7], [*values, 101], values):
    try:
        launch(*arguments)
    except RuntimeError as error:
        print(error, file=sys.stderr)
"""


@pytest.mark.skipif(torch.version.cuda is not None, reason="a CUDA build of torch would load the stand-in too")
def test_a_launch(tmp_path):
    try:
        tools.cuda_tool("nvcc")
    except gq.Error:
        pytest.skip("needs nvcc")
    target = TARGETS["sm90"]
    request = Request(gq.loads(linear("mxfp4")).kernel()._ir, target, {"N": 64, "K": 256}, {"M": 5}, frozenset("w"))
    (program,) = lower(request).programs
    source, kinds = build.source_of(program, target), "".join(each.dtype[0] for each in program.parameters)
    tools.run_tool([tools.host_compiler(), "-shared", "-fPIC", "-xc++", "-", "-o", f"{tmp_path}/libcuda.so.1"], DRIVER)
    environment = {**os.environ, "LD_LIBRARY_PATH": str(tmp_path), "PLACE_OF_M": str(source.arguments.index("size_M"))}
    command = [sys.executable, "-c", CALL, str(build.library(program, target)), kinds]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[:7] == [
        "image ELF",
        "entry gemm_kernel",
        f"attribute 8 = {source.shared_bytes}",
        "push",
        "map 5 x 256, pitch 512, box 5 x 64",
        f"launch 7 x {program.threads}, M = 5",
        "pop",
    ]
    assert "CUDA driver error 1: too many blocks" in done.stderr and "gemm was given the wrong arguments" in done.stderr
