"""An intrinsic checks the scope and the type of each buffer while a template is traced."""

import pytest
from support.checking import linear
from targets.plans import plan_for

from garrison_dsl.backends import CUDA
from garrison_dsl.plan.operands import FP4_UNPACKED
from garrison_dsl.templates.compat import tirx, tracing
from garrison_dsl.templates.cuda import ptx
from garrison_dsl.templates.intrinsics import tir_dtype
from garrison_dsl.templates.scope import Scope

SHARED = "shared.dyn"


def element(dtype, scope):
    return tirx.decl_buffer((16,), tir_dtype(dtype), scope=scope)[0]


def traced(intrinsic, *arguments):
    with tracing("test") as builder:
        intrinsic(*arguments)
    return builder.get().script()


def test_the_right_buffers_are_taken():
    assert "T.gq.mbarrier_arrive(" in traced(ptx.mbarrier_arrive, element("uint64", SHARED))
    fragment, tile = element("uint32", "local"), element(FP4_UNPACKED, SHARED)
    assert "T.gq.ldmatrix_x4_b4x16_p64(" in traced(ptx.ldmatrix_x4_b4x16_p64, fragment, tile)


@pytest.mark.parametrize(
    ("operand", "given"),
    [(element("uint32", SHARED), "shared.dyn uint32"), (element("uint64", "local"), "local uint64"), (64, "a value")],
    ids=["type", "scope", "address"],
)
def test_an_mbarrier_is_a_shared_uint64(operand, given):
    with pytest.raises(TypeError, match=f"mbarrier_arrive takes a shared buffer of uint64, not {given}"):
        ptx.mbarrier_arrive(operand)


@pytest.mark.parametrize("dtype", ["float4_e2m1fn", "uint8"])
def test_no_other_type_passes_for_unpacked_fp4(dtype):
    with pytest.raises(TypeError, match=f"takes a shared buffer of {FP4_UNPACKED}, not shared.dyn {dtype}"):
        ptx.ldmatrix_x4_b4x16_p64(element("uint32", "local"), element(dtype, SHARED))


@pytest.mark.parametrize(("target", "family"), [("sm80", "mma"), ("sm90", "wgmma")])
def test_a_multiply_refuses_a_fragment_of_another_carrier(target, family, monkeypatch):
    plan, fragment = plan_for(target, linear("mxfp4"), {"M": 256, "N": 256, "K": 256}, family), Scope.fragment
    monkeypatch.setattr(Scope, "fragment", lambda scope, name, shape, *_: fragment(scope, name, shape, "float16", 16))
    with pytest.raises(TypeError, match=rf"{family}\w+ takes a local buffer of bfloat16, not local float16"):
        CUDA.show(plan.programs[-1], plan.request.target, "tir")
