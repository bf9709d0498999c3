"""Small hand-written kernels, in the form that TileLang gives to generated ones."""

import re

import torch

from garrison_dsl.emulation.cuda import load
from garrison_dsl.hardware.instructions import Instruction
from garrison_dsl.ir.types import BFLOAT16, E4M3, E5M2, FLOAT16, INT8
from garrison_dsl.plan.launch import DeviceSource, Parameter, Program, TensorMap
from garrison_dsl.templates.cuda.instruction import instruction_source

CARRIERS = {
    torch.float16: FLOAT16,
    torch.bfloat16: BFLOAT16,
    torch.float8_e4m3fn: E4M3,
    torch.float8_e5m2: E5M2,
    torch.int8: INT8,
}
SCALARS = {"int": "int32", "int64_t": "int64", "float": "float32"}
K_BYTES = 640  # five boxes, so that each of two stages is reused


def kernel(signature, body, *, threads=32, shared_bytes=0, arch=900, prelude="", tensor_map=None, fuses=True):
    declared = [re.fullmatch(r"(.*) (\w+)", item).groups() for item in signature.split(", ")]
    parameters = [Parameter(name.removesuffix("_desc"), name, SCALARS.get(kind, "tensor")) for kind, name in declared]
    text = f"""#include "garrison/fixup.h"
{prelude}
extern "C" __global__ void main_kernel({signature});
extern "C" __global__ void __launch_bounds__({threads}, 1) main_kernel({signature}) {{
  extern __shared__ __align__(1024) uchar buf_dyn_shmem[];
  int base = gq_shared_address(buf_dyn_shmem), thread = threadIdx.x, lane = thread % 32, warp = thread / 32;
{body}
}}
"""
    maps = (tensor_map,) if tensor_map else ()
    program = Program("example", None, tuple(parameters), threads, tensor_maps=maps, fuses_multiply_add=fuses)
    return load(program, DeviceSource(text, "main_kernel", tuple(name for _, name in declared), shared_bytes), arch)


# Both kernels compute out = w @ x.T, a block for every 64 rows of w. Four warps multiply, and a fifth copies x.
PIPELINE = """
  int full = base + 2 * STAGE, empty = full + 16;
  if (thread == 0)
    for (int s = 0; s < 2; ++s) gq_mbarrier_init(full + 8 * s, FILLERS), gq_mbarrier_init(empty + 8 * s, 4);
  gq_sync_block();
  if (warp == 4) {
    for (int step = 0; step < 5; ++step) {
      int s = step % 2, stage = base + s * STAGE;
      gq_mbarrier_wait(empty + 8 * s, step / 2 % 2 ^ 1);
      FILL
    }
    return;
  }
  TOTAL sums[N / 2] = {};
  uint weights[16];
  int row = blockIdx.x * 64 + warp * 16 + lane / 4;
  for (int step = 0; step < 5; ++step) {
    int s = step % 2, stage = base + s * STAGE;
    for (int i = 0; i < 16; ++i)
      weights[i] = gq_ld_global_b32(w, (row + i % 2 * 8) * 160 + step * 32 + i / 2 * 4 + lane % 4);
    gq_mbarrier_wait(full + 8 * s, step / 2 % 2);
    MULTIPLY
    if (lane == 0) gq_mbarrier_arrive(empty + 8 * s);
  }
  for (int i = 0; i < N / 2; ++i) {
    int column = i / 4 * 8 + lane % 4 * 2 + i % 2;
    if (column < m) out[(row + i / 2 % 2 * 8) * m + column] = sums[i];
  }
"""
STEPS = {
    "mma": {
        "FILLERS": "32",
        "FILL": """
      for (int i = lane; i < N * 8; i += 32)
        gq_cp_async_16(stage + 16 * i, x, i / 8 * 640 + step * 128 + i % 8 * 16, i / 8 < m);
      gq_cp_async_mbarrier_arrive(full + 8 * s);""",
        "MULTIPLY": """
    for (int n = 0; n < N / 8; ++n)
      for (int half = 0; half < 2; ++half) {
        uint rows[4];
        gq_ldmatrix_x4(rows, stage + (n * 8 + lane % 8) * 128 + half * 64 + lane / 8 * 16);
        for (int k = 0; k < 2; ++k) gq_mma(sums + 4 * n, weights + 8 * half + 4 * k, rows + 2 * k);
      }""",
    },
    "wgmma": {
        "FILLERS": "1",
        "FILL": """
      if (lane == 0) {
        gq_mbarrier_arrive_expect_tx(full + 8 * s, STAGE);
        gq_cp_async_bulk_tensor(stage, x_desc, step * 128 / BYTES, 0, full + 8 * s);
      }""",
        "MULTIPLY": """
    if (step == 0) sums[0] = 77;
    gq_wgmma_fence();
    for (int k = 0; k < 4; ++k) gq_mma(sums, weights + 4 * k, (stage >> 4) + 2 * k, step || k);
    gq_wgmma_commit_group();
    gq_wgmma_wait_group(0);
    gq_fence_operands(sums, N / 2);""",
    },
}


def gemm(family, w_dtype, x_dtype, n, *, arch=900, edit=None):
    """A function from (w, x) to w @ x.T, for up to `n` rows of x. `edit` is some source and its replacement."""
    instruction = Instruction(family, CARRIERS[w_dtype], CARRIERS[x_dtype], 8 * w_dtype.itemsize, macs_per_clock=1)
    total, size = "int" if instruction.sums_integers else "float", x_dtype.itemsize
    body = re.sub("FILLERS|FILL|MULTIPLY", lambda name: STEPS[family][name[0]], PIPELINE)
    if edit:
        assert body.count(edit[0]) == 1
        body = body.replace(*edit)
    constants = f"#define N {n}\n#define STAGE {128 * n}\n#define BYTES {size}\n#define TOTAL {total}\n"
    x_parameter = "__grid_constant__ const CUtensorMap x_desc" if family == "wgmma" else "const uchar* x"
    launch = kernel(
        f"const uchar* w, {x_parameter}, {total}* out, int m, int box_rows",
        body,
        threads=160,
        shared_bytes=256 * n + 32,
        arch=arch,
        prelude=constants + instruction_source(instruction, n, "mma"),
        tensor_map=TensorMap("x", "m", K_BYTES // size, size, K_BYTES, "box_rows") if family == "wgmma" else None,
    )

    def multiply(w, x, reverse=False):
        out = torch.zeros(len(w), len(x), dtype=torch.int32 if instruction.sums_integers else torch.float32)
        launch(w, x, out, len(x), n, len(w) // 64, reverse=reverse)
        return out.double()

    return multiply


def operands(w_dtype, x_dtype, m):
    """Small integers, so that every order of summation gives the same result."""
    generator = torch.Generator().manual_seed(m)
    limit = 128 if w_dtype == torch.int8 else 8
    w, x = (torch.randint(-limit, limit, (rows, K_BYTES // w_dtype.itemsize), generator=generator) for rows in (128, m))
    return w.to(w_dtype), x.to(x_dtype), (w @ x.T).double()
