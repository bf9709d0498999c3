"""Which function of include/ptx.h models each PTX opcode, and which GPUs have the instruction."""

from __future__ import annotations

import re
from dataclasses import dataclass

ARCHITECTURES = (800, 860, 890, 900, 1000, 1200)
_FROM_890 = ARCHITECTURES[2:]
_FROM_900 = ARCHITECTURES[3:]


@dataclass(frozen=True)
class Model:
    opcode: str  # a regular expression
    function: str
    leading: str = ""  # arguments before the operands, in which \1 is the opcode's first group
    architectures: tuple[int, ...] = ARCHITECTURES
    operand_count: int | None = None  # where the function's signature alone would accept a wrong one


_SHARED = r"\.shared(?:::cta)?"
_HALF, _FP8 = "(f16|bf16)", "(e4m3|e5m2)"
_ORDER = r"(?:\.(?:relaxed|acquire|release|acq_rel))?(?:\.(?:cta|gpu|sys))?"
_CACHE = r"(?:\.(?:ca|cg|cs|wb|wt))?(?:\.nc)?(?:\.L1::\w+)?(?:\.L2::\d+B)?"
_WORD = r"\.[busf]32"
_BULK = r"\.shared::(?:cluster|cta)\.global(?:\.tile)?\.mbarrier::complete_tx::bytes"
_MMA = r"mma\.sync\.aligned\.m16n8"
_NARROW = "(e4m3|e5m2|e2m3|e3m2|e2m1)"
_NARROW_PAIR = rf"m16n8k32\.row\.col\.f32\.{_NARROW}\.{_NARROW}\.f32"
_PACKED_PAIR = r"m16n8k64\.row\.col\.f32\.e2m1\.e2m1\.f32"
_KIND, _SCALES = r"mma\.sync\.aligned\.kind::", r"\.block_scale\.scale_vec::"
_CTAS = r"\.cta_group::([12])"
_WGMMA = r"wgmma\.mma_async\.sync\.aligned\.m64"
_ANY_N = "n(" + "|".join(str(n) for n in range(8, 257, 8)) + ")"
_INTEGER_N = "n(" + "|".join(str(n) for n in (8, 24, *range(16, 257, 16))) + ")"

MODELS = (
    Model(rf"cvt\.f32\.{_HALF}", "cvt_widen", r"Type::\1"),
    Model(rf"cvt\.rn\.{_HALF}\.f32", "cvt_narrow", r"Type::\1"),
    Model(rf"cvt\.rn\.{_HALF}x2\.f32", "cvt_pair", r"Type::\1"),
    Model(rf"cvt\.rn\.satfinite\.{_FP8}x2\.f32", "cvt_saturated_pair", r"Type::\1", _FROM_890),
    Model(rf"cvt\.rn\.f16x2\.{_FP8}x2", "cvt_widen_pair", r"Type::\1", _FROM_890),
    Model(r"max\.NaN\.f32", "max_nan"),
    Model(r"min\.NaN\.f32", "min_nan"),
    Model(r"lop3\.b32", "lop3"),
    Model(r"dp4a\.u32\.u32", "dp4a"),
    Model(r"prmt\.b32", "prmt"),
    Model(rf"mov{_WORD}", "mov"),
    Model(r"mov\.b128", "mov"),
    Model(rf"fma\.rn\.{_HALF}x2", "fma_pair", r"Type::\1"),
    Model(r"setp\.eq\.[bus]32", "setp", "true"),
    Model(r"setp\.ne\.[bus]32", "setp", "false"),
    Model(rf"selp{_WORD}", "selp"),
    # Memory
    Model(rf"ld{_SHARED}\.[bu](8|16)", "ld_shared", r"\1 / 8"),
    Model(rf"st{_SHARED}\.[bus](8|16)", "st_shared", r"\1 / 8"),
    Model(rf"ld{_SHARED}{_WORD}", "ld_shared", "4"),
    Model(rf"st{_SHARED}{_WORD}", "st_shared", "4"),
    Model(rf"ld{_SHARED}\.v([24]){_WORD}", "ld_shared_vector", r"\1"),
    Model(rf"st{_SHARED}\.v([24]){_WORD}", "st_shared_vector", r"\1"),
    Model(rf"ld\.global{_CACHE}{_WORD}", "ld_global"),
    Model(r"ld\.(?:relaxed|acquire)\.gpu\.global\.b128", "ld_global_polling"),
    Model(r"st\.relaxed\.gpu\.global\.b128", "st_global_packet"),
    Model(rf"st{_ORDER}\.global{_CACHE}{_WORD}", "st_global"),
    Model(rf"ld\.global{_CACHE}\.v([24]){_WORD}", "ld_global_vector", r"\1"),
    Model(rf"st\.global{_CACHE}\.v([24]){_WORD}", "st_global_vector", r"\1"),
    Model(rf"red{_SHARED}\.add\.u32", "add_in_shared"),
    # Warps and named barriers
    Model(r"movmatrix\.sync\.aligned\.m8n8\.trans\.b16", "movmatrix"),
    Model(rf"ldmatrix\.sync\.aligned\.m8n8\.x([124]){_SHARED}\.b16", "ldmatrix", r"\1, false"),
    Model(rf"ldmatrix\.sync\.aligned\.m8n8\.x([124])\.trans{_SHARED}\.b16", "ldmatrix", r"\1, true"),
    Model(
        rf"ldmatrix\.sync\.aligned\.m8n16\.x([124]){_SHARED}\.b8x16\.b4x16_p64",
        "ldmatrix_b4x16_p64",
        r"\1",
        (1000, 1200),
    ),
    Model(rf"stmatrix\.sync\.aligned\.m8n8\.x([124]){_SHARED}\.b16", "stmatrix", r"\1", _FROM_900),
    Model(r"elect\.sync", "elect", "", _FROM_900),
    Model(r"bar\.sync", "bar_sync"),
    # mbarriers and asynchronous copies
    Model(rf"mbarrier\.init{_SHARED}\.b64", "mbarrier_init"),
    Model(rf"mbarrier\.arrive{_ORDER}{_SHARED}\.b64", "mbarrier_arrive"),
    Model(rf"mbarrier\.expect_tx{_ORDER}{_SHARED}\.b64", "mbarrier_expect_tx", "", _FROM_900),
    Model(rf"mbarrier\.arrive\.expect_tx{_ORDER}{_SHARED}\.b64", "mbarrier_arrive_expect_tx", "", _FROM_900),
    Model(rf"mbarrier\.test_wait\.parity{_ORDER}{_SHARED}\.b64", "mbarrier_test_parity"),
    Model(rf"mbarrier\.try_wait\.parity{_ORDER}{_SHARED}\.b64", "mbarrier_test_parity", "", _FROM_900),
    Model(rf"cp\.async\.c[ag]{_SHARED}\.global(?:\.L2::\d+B)?", "cp_async"),
    Model(rf"cp\.async\.mbarrier\.arrive\.noinc{_SHARED}\.b64", "cp_async_arrive_noinc"),
    Model(r"cp\.async\.commit_group", "cp_async_commit_group"),
    Model(r"cp\.async\.wait_group", "cp_async_wait_group"),
    Model(r"cp\.async\.wait_all", "cp_async_wait_all"),
    Model(rf"cp\.async\.bulk{_BULK}(?:\.L2::cache_hint)?", "cp_async_bulk", "", _FROM_900),
    Model(rf"cp\.async\.bulk\.tensor\.2d{_BULK}(?:\.L2::cache_hint)?", "cp_async_bulk_tensor", "", _FROM_900),
    Model(r"cp\.async\.bulk\.tensor\.2d\.global\.shared::cta\.bulk_group", "cp_async_bulk_tensor_store", "", _FROM_900),
    Model(r"cp\.async\.bulk\.commit_group", "cp_async_bulk_commit_group", "", _FROM_900),
    Model(r"cp\.async\.bulk\.wait_group(?:\.read)?", "cp_async_bulk_wait_group", "", _FROM_900),
    Model(r"cp\.async\.bulk\.prefetch\.L2\.global\.L2::cache_hint", "cp_async_bulk_prefetch", "", _FROM_900),
    Model(r"cp\.async\.bulk\.prefetch\.tensor\.2d\.L2\.global", "cp_async_bulk_prefetch_tensor", "", _FROM_900),
    # Dependent launch
    Model(r"griddepcontrol\.wait", "griddepcontrol_wait", "", _FROM_900),
    Model(r"griddepcontrol\.launch_dependents", "no_effect", "", _FROM_900),
    # Clusters
    Model(r"mapa\.shared::cluster\.u32", "mapa", "", _FROM_900),
    Model(r"barrier\.cluster\.arrive\.aligned", "no_effect", "", _FROM_900),
    Model(r"barrier\.cluster\.wait\.aligned", "barrier_cluster_wait", "", _FROM_900),
    Model(r"mbarrier\.arrive\.shared::cluster\.b64", "mbarrier_arrive_cluster", "", _FROM_900),
    Model(rf"cp\.async\.bulk{_BULK}\.multicast::cluster", "cp_async_bulk_multicast", "", _FROM_900),
    Model(rf"cp\.async\.bulk\.tensor\.2d{_BULK}\.multicast::cluster", "cp_async_bulk_tensor_multicast", "", _FROM_900),
    # Tensor cores
    Model(rf"{_MMA}k16\.row\.col\.f32\.{_HALF}\.\1\.f32", "mma", r"Type::\1, Type::\1"),
    Model(rf"{_MMA}k32\.row\.col\.f32\.{_FP8}\.{_FP8}\.f32", "mma", r"Type::\1, Type::\2", _FROM_890),
    Model(rf"{_MMA}k32\.row\.col\.s32\.s8\.s8\.s32", "mma", "Type::s8, Type::s8"),
    Model(rf"{_WGMMA}{_ANY_N}k16\.f32\.{_HALF}\.\2", "wgmma", r"\1, Type::\2, Type::\2", (900,), 7),
    Model(rf"{_WGMMA}{_ANY_N}k32\.f32\.{_FP8}\.{_FP8}", "wgmma", r"\1, Type::\2, Type::\3", (900,), 6),
    Model(rf"{_WGMMA}{_INTEGER_N}k32\.s32\.s8\.s8", "wgmma", r"\1, Type::s8, Type::s8", (900,), 4),
    Model(r"wgmma\.commit_group\.sync\.aligned", "wgmma_commit_group", "", (900,)),
    Model(r"wgmma\.wait_group\.sync\.aligned", "wgmma_wait_group", "", (900,)),
    Model(rf"{_KIND}f8f6f4\.{_NARROW_PAIR}", "mma", r"Type::\1, Type::\2", (1200,)),
    *(
        Model(_KIND + opcode, "mma_scaled", leading, (1200,))
        for opcode, leading in (
            (rf"mxf8f6f4{_SCALES}1X\.{_NARROW_PAIR}\.ue8m0", r"32, 1, Type::\1, Type::\2, Type::ue8m0"),
            (rf"mxf4(?:nvf4)?{_SCALES}2X\.{_PACKED_PAIR}\.ue8m0", "64, 2, Type::e2m1, Type::e2m1, Type::ue8m0"),
            (rf"mxf4nvf4{_SCALES}4X\.{_PACKED_PAIR}\.ue4m3", "64, 4, Type::e2m1, Type::e2m1, Type::ue4m3"),
        )
    ),
    # Tensor memory
    *(
        Model(rf"tcgen05\.{opcode}", f"tcgen05_{function}", leading, (1000,), operand_count)
        for opcode, function, leading, operand_count in (
            (rf"alloc{_CTAS}\.sync\.aligned\.shared::cta\.b32", "alloc", r"\1", 2),
            (rf"dealloc{_CTAS}\.sync\.aligned\.b32", "dealloc", r"\1", 2),
            (rf"relinquish_alloc_permit{_CTAS}\.sync\.aligned", "relinquish", r"\1", 0),
            ("fence::before_thread_sync", "fence_before", "", 0),
            ("fence::after_thread_sync", "fence_after", "", 0),
            (rf"mma{_CTAS}\.kind::(f16|f8f6f4|i8)", "mma", r"\1, Kind::\2", 5),
            (rf"mma{_CTAS}\.kind::mxf8f6f4{_SCALES}1X", "mma", r"\1, Kind::mxf8f6f4, 1", 7),
            (rf"mma{_CTAS}\.kind::mxf4{_SCALES}2X", "mma", r"\1, Kind::mxf4, 2", 7),
            (rf"mma{_CTAS}\.kind::mxf4nvf4{_SCALES}([24])X", "mma", r"\1, Kind::mxf4nvf4, \2", 7),
            (rf"cp{_CTAS}\.32x128b\.warpx4", "cp", r"\1", 2),
            (rf"commit{_CTAS}\.mbarrier::arrive::one\.shared::cluster\.b64", "commit", r"\1", 1),
            (rf"commit{_CTAS}\.mbarrier::arrive::one\.shared::cluster\.multicast::cluster\.b64", "commit", r"\1", 2),
            (r"ld\.sync\.aligned\.16x256b\.x(1|2|4|8|16|32)\.b32", "ld", r"\1", 2),
            (r"wait::ld\.sync\.aligned", "wait_ld", "", 0),
        )
    ),
    # Memory is sequentially consistent here, and registers are not scarce.
    Model(r"wgmma\.fence\.sync\.aligned", "no_effect", "", (900,)),
    Model(r"fence(?:\.sc|\.acq_rel)?\.(?:cta|gpu|sys)|membar\.(?:cta|gl|sys)|prefetch\.global\.L2", "no_effect"),
    Model(r"fence\.proxy\.async(?:\.global|\.shared::cta)?", "no_effect", "", _FROM_900),
    Model(r"fence\.mbarrier_init\.release\.cluster|prefetch\.tensormap", "no_effect", "", _FROM_900),
    Model(r"createpolicy\.fractional\.L2::evict_first\.b64", "no_effect"),
    Model(r"setmaxnreg\.(?:inc|dec)\.sync\.aligned\.u32", "no_effect", "", _FROM_900),
)


class Unmodelled(Exception):
    """Why an asm statement cannot be emulated."""


def model_call(opcode: str, operands: list[str], arch: int) -> str:
    """The C++ statement that does what the instruction does, on operands that are already C++."""
    for model in MODELS:
        if match := re.fullmatch(model.opcode, opcode):
            if arch not in model.architectures:
                raise Unmodelled(f"sm_{arch // 10} does not have the instruction {opcode}")
            # A 16-bit wgmma whose A is no vector of registers also says whether that is transposed.
            extra = model.function == "wgmma" and "k16" in opcode and not operands[1].startswith("{")
            if model.operand_count not in (None, len(operands) - extra):
                raise Unmodelled(f"{opcode} takes {model.operand_count} operands, not {len(operands)}")
            leading = [match.expand(model.leading)] if model.leading else []
            return f"{model.function}({', '.join(leading + operands)});"
    raise Unmodelled(f"the instruction {opcode} has no model")
