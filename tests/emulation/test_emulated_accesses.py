"""Plain C is held to the tensors' exact bounds, whatever the source looks like and whichever compiler builds it."""

import shutil

import pytest
import torch
from emulation.cuda_kernels import kernel

from garrison_dsl.emulation.metal import compile_shader
from garrison_dsl.errors import Error

# x has 62 bytes, y has 64, shared memory has 256, and `one` is 1.
OUTSIDE = {
    "y[16 * one] = 1;": "CTA 0: thread 0: an access of 4 bytes at byte 64 of 'y' is outside its 64 bytes",
    "y[-one] = 1;": "at byte -4 of 'y'",
    "y[0] = x[31 * one];": "2 bytes at byte 62 of 'x' is outside its 62 bytes",
    "y[0] = ((int*)x)[15];": "4 bytes at byte 60 of 'x'",
    "y[0] = *(x + 31);": "at byte 62 of 'x'",
    "y[7680] = 1;": "at byte 30720 of 'y'",
    "y[int64_t(one) << 50] = 1;": "is outside its",
    "*(uint4*)y = *(const uint4*)(x + 24);": "16 bytes at byte 48 of 'x'",
    "*(float2*)(y + 16) = make_float2(1, 2);": "at byte 64 of 'y'",
    "*(Triple*)(y + 14) = *(const Triple*)x;": "of 'y' is outside",
    "for (int i = 0; i < 17 * one; ++i) y[i] = 0;": "of 'y' is outside",
    "memcpy(y, x, 63);": "63 bytes at byte 0 of 'x'",
    "memset(y + 1, 0, 61);": "61 bytes at byte 4 of 'y'",
    "atomicAdd(y + 16, 1);": "at byte 64 of 'y'",
    "atomicOr((uint*)x + 15, 0x10000);": "3 bytes at byte 60 of 'x'",
    "buf_dyn_shmem[256] = 0;": "at byte 256 of shared memory is outside its 256 bytes",
    "y[0] = ((float*)buf_dyn_shmem)[-one];": "at byte -4 of shared memory",
    "y[0] = buf_dyn_shmem[one << 20];": "at byte 1048576 of shared memory",
    "*(uint4*)y = ((uint4*)buf_dyn_shmem)[16];": "at byte 256 of shared memory",
    "words[4 * one] = 1;": "the index 4 is outside an array",
    "y[0] = table[3 * one];": "the index 3 is outside an array",
}
MISALIGNED = {
    "*(uint4*)(y + 2 * one) = make_uint4(1, 2, 3, 4);": "byte 8 of 'y' is no multiple of 16",
    "uint2 pair = *(const uint2*)(x + 2); y[0] = pair.x + pair.y;": "byte 4 of 'x' is no multiple of 8",
    "*(uint4*)words = *(uint4*)(buf_dyn_shmem + 8); y[0] = words[one];": "byte 8 of shared memory is no multiple of 16",
    "y[0] = *(const int*)(x + one);": "byte 2 of 'x' is no multiple of 4",
    "((Halves*)(y + 1))->items[0].bits = 1;": "byte 4 of 'y' is no multiple of 8",
}
FAULTS = OUTSIDE | MISALIGNED
PRELUDE = """
struct Triple { int items[3]; };
struct Half { ushort bits; };
struct __align__(8) Halves { Half items[4]; };
GQ_TABLE uint table[] = {10, 20, 30};
"""
TO_THE_LAST_BYTE = """
  *(uint4*)(buf_dyn_shmem + 240) = *(const uint4*)x;
  *(uint4*)words = ((uint4*)buf_dyn_shmem)[15];
  y[15] = words[3 * one] + x[30] + table[2 * one];
  atomicOr((uint*)x + 15, 0x100);
"""


@pytest.fixture(scope="module", params=["g++", "clang++"])
def launch(request):
    if not shutil.which(request.param):
        pytest.skip(f"needs {request.param}")
    cases = "".join(f"if (which == {i}) {{ {statement} }}\n" for i, statement in enumerate([*FAULTS, TO_THE_LAST_BYTE]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CXX", request.param)
        signature = "short* x, int* y, int which, int one"
        return kernel(signature, f"uint words[4];\n{cases}", threads=1, shared_bytes=256, prelude=PRELUDE)


def neighbours():
    """y ends where x starts."""
    memory = torch.ones(63, dtype=torch.int16)
    return memory[32:], memory[:32].view(torch.int32)


@pytest.mark.parametrize("statement", FAULTS)
def test_a_wrong_access_is_named(launch, statement):
    x, y = neighbours()
    with pytest.raises(Error, match=FAULTS[statement]):
        launch(x, y, list(FAULTS).index(statement), 1, 1)
    assert x.eq(1).all()


def test_right_accesses_reach_the_callers_tensors(launch):
    x, y = neighbours()
    launch(x, y, len(FAULTS), 1, 1)
    assert (y[15], x[30]) == (0x10001 + 1 + 30, 0x101)


def test_tensors_that_overlap_share_their_memory():
    small, large = torch.zeros(8, dtype=torch.int32), torch.zeros(100, dtype=torch.int32)
    kernel("int* a, int* b, int* c", "a[4] = 5; c[0] = ++b[0];", threads=1)(small, small[4:], large, 1)
    assert (small[4], large[0]) == (6, 6)


METAL_FAULTS = {
    "y[16 * one] = 1;": "4 bytes at byte 64 of 'y' is outside its 64 bytes",
    "y[0] = *(const device int*)(x + 30);": "4 bytes at byte 60 of 'x'",
    "y[0] = *(const device int*)(x + one);": "misaligned access: byte 2 of 'x'",
    "*(&first[0] + 8 * one) = 1;": "at byte 32 of 'first' is outside its 32 bytes",
    "y[0] = ((threadgroup int*)second)[-one];": "at byte -4 of 'second'",
    "y[0] = own[2 * one];": "the index 2 is outside an array",
}


@pytest.mark.parametrize("statement", METAL_FAULTS)
def test_a_wrong_access_on_metal_is_named(statement):
    cases = "".join(f"if (which[0] == {i}) {{ {statement} }}\n" for i, statement in enumerate(METAL_FAULTS))
    library = compile_shader(f"""#include <metal_stdlib>
[[kernel, max_total_threads_per_threadgroup(32)]] void example(
  const device short* x [[ buffer(0) ]], device int* y [[ buffer(1) ]], const device long* which [[ buffer(2) ]]) {{
  threadgroup int first[8];
  threadgroup short second[8];
  thread int own[2];
  int one = which[1];
  {cases}
}}""")
    with pytest.raises(Error, match=METAL_FAULTS[statement]):
        library.example(*neighbours(), [list(METAL_FAULTS).index(statement), 1], threads=32, group_size=32)
