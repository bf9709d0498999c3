// SM100's tensor memory. An address has the lane in its high half and the 32-bit column in its low half.
#pragma once
#include "pipeline.h"

// The descriptor of a tile whose rows are 128 swizzled bytes, in groups of eight that lie 1024 bytes apart.
// Bit 46 is the descriptor's version.
GQ_FN uint64_t gq_tcgen05_descriptor(int address_in_16_bytes) {
  return 0x4000404000000000ull | uint(address_in_16_bytes + 0x10000);
}

// One whole warp must call it. The address of the columns is written to shared memory.
GQ_FN void gq_tcgen05_alloc(int to, int count) {
  asm volatile("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], %1;" :: "r"(to), "r"(count) : "memory");
  asm volatile("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;" ::: "memory");
}

GQ_FN void gq_tcgen05_dealloc(int first, int count) {
  asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, %1;" :: "r"(first), "r"(count) : "memory");
}

GQ_FN void gq_tcgen05_fence_before_thread_sync() { asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory"); }
GQ_FN void gq_tcgen05_fence_after_thread_sync() { asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory"); }

// Arrives once all that this thread has issued is done.
GQ_FN void gq_tcgen05_commit(int mbarrier) {
  asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];"
               :: "r"(mbarrier) : "memory");
}

// 32 rows of 16 bytes, in unswizzled groups of eight, go to four columns of each warp's lanes.
GQ_FN void gq_tcgen05_cp(int column, int address) {
  asm volatile("tcgen05.cp.cta_group::1.32x128b.warpx4 [%0], %1;"
               :: "r"(column), "l"(0x0000400800000000ull | uint(address >> 4)) : "memory");
}

// 16 lanes by 8 columns, dealt to the warp's threads as mma.sync deals its accumulators.
template <class Value> GQ_FN void gq_tcgen05_ld(Value* to, int address) {
  uint* words = reinterpret_cast<uint*>(to);
  asm volatile("tcgen05.ld.sync.aligned.16x256b.x1.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(address) : "memory");
}

GQ_FN void gq_tcgen05_wait_ld() { asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory"); }
