import pytest
import torch
from emulation.cuda_kernels import gemm, operands

from garrison_dsl.errors import Error

F16, BF16, E4M3, E5M2, S8 = torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2, torch.int8


@pytest.mark.parametrize(
    ("family", "w_dtype", "x_dtype", "n", "arch"),
    [
        ("mma", F16, F16, 8, 800),
        ("mma", BF16, BF16, 40, 1200),
        ("mma", E4M3, E5M2, 16, 890),
        ("mma", S8, S8, 16, 860),
        ("wgmma", F16, F16, 8, 900),
        ("wgmma", BF16, BF16, 256, 900),
        ("wgmma", E5M2, E4M3, 40, 900),
        ("wgmma", S8, S8, 48, 900),
    ],
    ids=str,
)
def test_a_pipelined_gemm_matches_torch(family, w_dtype, x_dtype, n, arch):
    multiply = gemm(family, w_dtype, x_dtype, n, arch=arch)
    w, x, expected = operands(w_dtype, x_dtype, n - 3)
    for reverse in (False, True):
        torch.testing.assert_close(multiply(w, x, reverse), expected, rtol=0, atol=0)


WAIT_FOR_DATA = "gq_mbarrier_wait(full + 8 * s, step / 2 % 2);"
RELEASE = "if (lane == 0) gq_mbarrier_arrive(empty + 8 * s);"
WAIT_AND_RELEASE = f"gq_wgmma_wait_group(0);\n    gq_fence_operands(sums, N / 2);\n    {RELEASE}"


@pytest.mark.parametrize(
    ("family", "edit"),
    [
        pytest.param("mma", ("gq_cp_async_mbarrier_arrive", "gq_mbarrier_arrive"), id="no wait for cp.async"),
        pytest.param("wgmma", ("gq_wgmma_wait_group(0);", "gq_wgmma_wait_group(1);"), id="a wgmma left in flight"),
        pytest.param("wgmma", ("gq_wgmma_commit_group();", ""), id="no commit"),
        pytest.param(
            "wgmma", (WAIT_AND_RELEASE, f"gq_bar_warp_sync(); {RELEASE} gq_wgmma_wait_group(0);"), id="early release"
        ),
        pytest.param(
            "wgmma", ("gq_wgmma_commit_group();", "gq_wgmma_commit_group(); weights[0] = 0;"), id="register reused"
        ),
        pytest.param("wgmma", ("+ 2 * k, step", "+ k, step"), id="wrong step of the descriptor"),
    ],
)
def test_a_mistake_changes_the_result(family, edit):
    w, x, expected = operands(F16, F16, 8)
    assert not torch.equal(gemm(family, F16, F16, 8, edit=edit)(w, x), expected)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ((RELEASE, ""), "deadlock: threads 0-127 at the mbarrier at offset 2048; threads 128-159 at the mbarrier"),
        (("s, STAGE);", "s, STAGE + 16);"), "deadlock"),
        ((WAIT_FOR_DATA, ""), "more than its 1 arrivals|without waiting for a bulk copy"),
        (("(stage >> 4)", "(stage >> 3)"), "outside the CTA's 2080 bytes"),
    ],
    ids=["no release", "too many bytes expected", "no wait for the box", "wrong shift"],
)
def test_a_mistake_is_reported(edit, message):
    w, x, _ = operands(F16, F16, 8)
    with pytest.raises(Error, match=message):
        gemm("wgmma", F16, F16, 8, edit=edit)(w, x)
