"""The PTX instructions that the tensor-core kernel uses, each with the scopes and types of its operands."""

from __future__ import annotations

from garrison_dsl.plan.operands import FP4_UNPACKED
from garrison_dsl.templates.compat import BufferLoad
from garrison_dsl.templates.intrinsics import LOCAL, SHARED, VALUE, Ref, intrinsic

MBARRIER, COUNTER = Ref("shared", "uint64"), Ref("shared", "int32")
WORDS, FLOATS = Ref("local", "uint32"), Ref("local", "float32")

# Warps and CTAs
bar_sync = intrinsic("bar_sync", VALUE, VALUE)
bar_warp_sync = intrinsic("bar_warp_sync")
barrier_cluster_sync = intrinsic("barrier_cluster_sync")
elect_sync = intrinsic("elect_sync", result="int32")
shfl_sync = intrinsic("shfl_sync", VALUE, VALUE, result="int32")
vote_popc = intrinsic("vote_popc", VALUE, result="int32")
warp_prefix_sum = intrinsic("warp_prefix_sum", VALUE, result="int32")
setmaxnreg_inc = intrinsic("setmaxnreg_inc", VALUE)
setmaxnreg_dec = intrinsic("setmaxnreg_dec", VALUE)

# Consumers have named barriers of their own, so that producers can run ahead. Barrier 0 is the whole CTA's.
ALL_CONSUMERS, FIRST_K_SLICE, DONE_WITH_TMEM = 1, 2, 3

# Registers and shared memory
mov_b32 = intrinsic("mov_b32", LOCAL, VALUE)
as_b32 = intrinsic("as_b32", LOCAL, result="uint32")
fence_value = intrinsic("fence_value", VALUE, result="int32")
cvta_shared = intrinsic("cvta_shared", SHARED, result="int32")
ld_shared = intrinsic("ld_shared", LOCAL, SHARED, VALUE)
st_shared_bytes = intrinsic("st_shared_bytes", SHARED, LOCAL, VALUE)
st_shared_b32 = intrinsic("st_shared_b32", SHARED, VALUE)
st_shared_v4 = intrinsic("st_shared_v4", SHARED, VALUE, VALUE, VALUE, VALUE)
red_shared_inc = intrinsic("red_shared_inc", COUNTER)
ld_global_coherent = intrinsic("ld_global_coherent", VALUE, VALUE, result="int32")
stmatrix_x4 = intrinsic("stmatrix_x4", SHARED, LOCAL)
ldmatrix_x4 = intrinsic("ldmatrix_x4", LOCAL, SHARED)
ldmatrix_x4_b4x16_p64 = intrinsic("ldmatrix_x4_b4x16_p64", LOCAL, Ref("shared", FP4_UNPACKED))


def ldmatrix(to: BufferLoad, row: BufferLoad) -> None:
    """Four matrices, in the form that suits the tile's type."""
    (ldmatrix_x4_b4x16_p64 if ldmatrix_x4_b4x16_p64.takes(to, row) else ldmatrix_x4)(to, row)


# mbarriers and asynchronous copies
mbarrier_init = intrinsic("mbarrier_init", MBARRIER, VALUE)
mbarrier_wait = intrinsic("mbarrier_wait", MBARRIER, VALUE)
mbarrier_test_wait = intrinsic("mbarrier_test_wait", MBARRIER, VALUE, result="int32")
mbarrier_arrive = intrinsic("mbarrier_arrive", MBARRIER)
mbarrier_arrive_cluster = intrinsic("mbarrier_arrive_cluster", MBARRIER, VALUE)
mbarrier_arrive_expect_tx = intrinsic("mbarrier_arrive_expect_tx", MBARRIER, VALUE)
fence_proxy_async = intrinsic("fence_proxy_async")
cp_async = {size: intrinsic(f"cp_async_{size}", SHARED, VALUE, VALUE, VALUE) for size in (4, 8, 16)}
cp_async_mbarrier_arrive = intrinsic("cp_async_mbarrier_arrive", MBARRIER)
cp_async_wait_all = intrinsic("cp_async_wait_all")
cp_async_bulk = intrinsic("cp_async_bulk", SHARED, VALUE, VALUE, VALUE, MBARRIER)
cp_async_bulk_tensor = intrinsic("cp_async_bulk_tensor", SHARED, VALUE, VALUE, VALUE, MBARRIER)
cp_async_bulk_tensor_evict_first = intrinsic("cp_async_bulk_tensor_evict_first", SHARED, VALUE, VALUE, VALUE, MBARRIER)
cp_async_bulk_multicast = intrinsic("cp_async_bulk_multicast", SHARED, VALUE, VALUE, VALUE, MBARRIER)
cp_async_bulk_tensor_multicast = intrinsic("cp_async_bulk_tensor_multicast", SHARED, VALUE, VALUE, VALUE, MBARRIER)
cp_async_bulk_prefetch = intrinsic("cp_async_bulk_prefetch", VALUE, VALUE, VALUE)
cp_async_bulk_prefetch_tensor = intrinsic("cp_async_bulk_prefetch_tensor", VALUE, VALUE, VALUE)
cp_async_bulk_tensor_store = intrinsic("cp_async_bulk_tensor_store", VALUE, VALUE, VALUE, SHARED)
cp_async_bulk_wait_group_read = intrinsic("cp_async_bulk_wait_group_read", VALUE)

# wgmma
wgmma_origin = intrinsic("wgmma_origin", result="int32")
wgmma_fence = intrinsic("wgmma_fence")
wgmma_commit_group = intrinsic("wgmma_commit_group")
wgmma_wait_group = intrinsic("wgmma_wait_group", VALUE)
fence_operands = intrinsic("fence_operands", LOCAL, VALUE)

# tcgen05. Where there are two forms, they go by the CTAs that take part.
_GROUPS = {1: "", 2: "_pair"}
tcgen05_alloc = {ctas: intrinsic(f"tcgen05_alloc{suffix}", COUNTER, VALUE) for ctas, suffix in _GROUPS.items()}
tcgen05_dealloc = {ctas: intrinsic(f"tcgen05_dealloc{suffix}", VALUE, VALUE) for ctas, suffix in _GROUPS.items()}
tcgen05_fence_before_thread_sync = intrinsic("tcgen05_fence_before_thread_sync")
tcgen05_fence_after_thread_sync = intrinsic("tcgen05_fence_after_thread_sync")
tcgen05_commit = {ctas: intrinsic(f"tcgen05_commit{suffix}", MBARRIER) for ctas, suffix in _GROUPS.items()}
tcgen05_cp = {
    ctas: intrinsic(f"tcgen05_cp{suffix}", VALUE, Ref("shared", "uint32")) for ctas, suffix in _GROUPS.items()
}
tcgen05_ld = {blocks: intrinsic(f"tcgen05_ld_x{blocks}", LOCAL, VALUE) for blocks in (2, 8)}
tcgen05_wait_ld = intrinsic("tcgen05_wait_ld")

# Stream-K's packets in global memory. Each takes the workspace, a first packet and a constant offset from it.
st_global_cg_v4 = intrinsic("st_global_cg_v4", VALUE, VALUE, VALUE, FLOATS)
ld_global_cg_v4 = intrinsic("ld_global_cg_v4", FLOATS, VALUE, VALUE, VALUE)
st_relaxed_tagged = intrinsic("st_relaxed_tagged", VALUE, VALUE, VALUE, FLOATS)
ld_relaxed_untagged = intrinsic("ld_relaxed_untagged", FLOATS, VALUE, VALUE, VALUE, result="int32")
st_relaxed_no_tag = intrinsic("st_relaxed_no_tag", VALUE, VALUE, VALUE)
release_warp_tag = intrinsic("release_warp_tag", VALUE, VALUE)
acquire_warp_tags = intrinsic("acquire_warp_tags", VALUE, VALUE, VALUE, VALUE)
