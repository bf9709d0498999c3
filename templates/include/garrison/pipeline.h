// Shared memory, mbarriers, asynchronous copies and warpgroup control for the tensor-core kernel.
// Shared memory is addressed by 32-bit byte addresses.
#pragma once
#include "recipes.h"

GQ_FN int gq_shared_address(const void* pointer) { return int(__cvta_generic_to_shared(pointer)); }
GQ_FN int gq_cvta_shared(int address) { return address; }

// Where the plan's shared buffers start. The 128-byte swizzle needs the alignment.
GQ_FN int gq_shared_base() {
  extern __shared__ __align__(1024) uchar gq_shared_memory[];
  return gq_shared_address(gq_shared_memory);
}

GQ_FN int gq_shfl_sync(int value, int lane) { return __shfl_sync(~0u, value, lane); }
GQ_FN void gq_bar_warp_sync() { __syncwarp(); }
GQ_FN int gq_vote_popc(int holds) { return __popc(__ballot_sync(~0u, holds)); }

GQ_FN int gq_warp_prefix_sum(int value) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    int lower = __shfl_up_sync(~0u, value, step);
    if (threadIdx.x % 32 >= step) value += lower;
  }
  return value;
}

GQ_FN void gq_ld_shared(uint* to, int address, int bytes) {
  if (bytes == 16)
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address) : "memory");
  if (bytes == 8) asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "r"(address) : "memory");
  if (bytes == 4) asm volatile("ld.shared.b32 %0, [%1];" : "=r"(to[0]) : "r"(address) : "memory");
  if (bytes == 2) asm volatile("ld.shared.u16 %0, [%1];" : "=r"(to[0]) : "r"(address) : "memory");
  if (bytes == 1) asm volatile("ld.shared.u8 %0, [%1];" : "=r"(to[0]) : "r"(address) : "memory");
}

GQ_FN void gq_ld_shared(float* to, int address, int bytes) {
  uint words[4];
  gq_ld_shared(words, address, bytes);
#pragma unroll
  for (int i = 0; i < bytes / 4; ++i) to[i] = gq_as_float(words[i]);
}

GQ_FN void gq_st_shared_b32(int address, uint word) {
  asm volatile("st.shared.b32 [%0], %1;" :: "r"(address), "r"(word) : "memory");
}

GQ_FN void gq_st_shared_v4(int address, uint x, uint y, uint z, uint w) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" :: "r"(address), "r"(x), "r"(y), "r"(z), "r"(w) : "memory");
}

GQ_FN void gq_st_shared_v4(int address, float x, float y, float z, float w) {
  gq_st_shared_v4(address, gq_as_bits(x), gq_as_bits(y), gq_as_bits(z), gq_as_bits(w));
}

GQ_FN void gq_st_shared_bytes(int address, const uint* from, int bytes) {
  if (bytes == 16) gq_st_shared_v4(address, from[0], from[1], from[2], from[3]);
  if (bytes == 8) asm volatile("st.shared.v2.b32 [%0], {%1, %2};" :: "r"(address), "r"(from[0]), "r"(from[1]) : "memory");
  if (bytes == 4) gq_st_shared_b32(address, from[0]);
  if (bytes == 2) asm volatile("st.shared.u16 [%0], %1;" :: "r"(address), "r"(from[0]) : "memory");
}

// What a plain read or write of a shared buffer's element becomes.
GQ_FN uint gq_ld_shared_uint32(int address) {
  uint word;
  gq_ld_shared(&word, address, 4);
  return word;
}

GQ_FN int gq_ld_shared_int32(int address) { return gq_ld_shared_uint32(address); }
GQ_FN float gq_ld_shared_float32(int address) { return gq_as_float(gq_ld_shared_uint32(address)); }
GQ_FN void gq_st_shared(int address, uint word) { gq_st_shared_b32(address, word); }
GQ_FN void gq_st_shared(int address, int value) { gq_st_shared_b32(address, value); }
GQ_FN void gq_st_shared(int address, float value) { gq_st_shared_b32(address, gq_as_bits(value)); }

// A register of a fragment is written and read as one word.
GQ_FN void gq_mov_b32(uint* to, uint word) { *to = word; }
GQ_FN uint gq_as_b32(const uint* from) { return *from; }

// The entry for one byte of the codes. A dot product picks the byte, scales it and adds the table's address at once.
GQ_FN uint gq_look_up_pair(uint codes, int byte, int table) {
  uint entry;
  asm("{.reg .b32 at; dp4a.u32.u32 at, %1, %2, %3; ld.shared.b32 %0, [at];}"
      : "=r"(entry) : "r"(codes), "r"(128u << 8 * byte), "r"(table));
  return entry;
}

GQ_FN void gq_red_shared_inc(int address) { asm volatile("red.shared.add.u32 [%0], 1;" :: "r"(address) : "memory"); }

GQ_FN void gq_ldmatrix_x4(uint* to, int address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address) : "memory");
}

// Each row is 16 FP4 values and 8 bytes of padding. ldmatrix gives each value the low bits of a byte, and mma.sync wants
// it two bits higher.
GQ_FN void gq_ldmatrix_x4_b4x16_p64(uint* to, int address) {
  asm volatile("ldmatrix.sync.aligned.m8n16.x4.shared.b8x16.b4x16_p64 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address) : "memory");
#pragma unroll
  for (int i = 0; i < 4; ++i) to[i] <<= 2;
}

GQ_FN void gq_mbarrier_init(int mbarrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" :: "r"(mbarrier), "r"(arrivals) : "memory");
}

GQ_FN void gq_mbarrier_arrive(int mbarrier) {
  [[maybe_unused]] uint64_t state;
  asm volatile("mbarrier.arrive.shared.b64 %0, [%1];" : "=l"(state) : "r"(mbarrier) : "memory");
}

GQ_FN int gq_mbarrier_test_wait(int mbarrier, int parity) {
  int done;
  asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
               : "=r"(done) : "r"(mbarrier), "r"(parity) : "memory");
  return done;
}

GQ_FN void gq_mbarrier_wait(int mbarrier, int parity) {
  uint done;
  do {
#if __CUDA_ARCH__ >= 900
    asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                 : "=r"(done) : "r"(mbarrier), "r"(parity) : "memory");
#else
    done = gq_mbarrier_test_wait(mbarrier, parity);
#endif
  } while (!done);
}

// Copies sixteen bytes, or writes as many zeros if `present` is 0.
GQ_FN void gq_cp_async_16(int to, const void* tensor, int64_t byte, int present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :: "r"(to), "l"(static_cast<const char*>(tensor) + byte), "r"(present ? 16 : 0) : "memory");
}

GQ_FN void gq_cp_async_8(int to, const void* tensor, int64_t byte, int present) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;"
               :: "r"(to), "l"(static_cast<const char*>(tensor) + byte), "r"(present ? 8 : 0) : "memory");
}

GQ_FN void gq_cp_async_4(int to, const void* tensor, int64_t byte, int present) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
               :: "r"(to), "l"(static_cast<const char*>(tensor) + byte), "r"(present ? 4 : 0) : "memory");
}

// Arrives once this thread's earlier cp.async copies have landed.
GQ_FN void gq_cp_async_mbarrier_arrive(int mbarrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" :: "r"(mbarrier) : "memory");
}

GQ_FN void gq_cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

GQ_FN void gq_bar_sync(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" :: "r"(barrier), "r"(threads) : "memory");
}

// Reads what this CTA wrote earlier, so it must stay behind the barriers before it.
GQ_FN int gq_ld_global_coherent(const void* tensor, int index) {
  int value;
  asm volatile("ld.global.b32 %0, [%1];" : "=r"(value) : "l"(static_cast<const int*>(tensor) + index) : "memory");
  return value;
}

// Exact below 2^22, and eight times as fast as a conversion.
GQ_FN float gq_small_integer_to_float(int x) { return gq_as_float(x + 0x4b400000) - 12582912.f; }

// Stops the compiler from moving uses of these registers across a wgmma fence or wait.
GQ_FN void gq_fence_operand(float& value) { asm volatile("" : "+f"(value) :: "memory"); }
GQ_FN void gq_fence_operand(int& value) { asm volatile("" : "+r"(value) :: "memory"); }
GQ_FN void gq_fence_operand(uint& value) { asm volatile("" : "+r"(value) :: "memory"); }

template <class Value> GQ_FN void gq_fence_operands(Value* values, int count) {
#pragma unroll
  for (int i = 0; i < count; ++i) gq_fence_operand(values[i]);
}

// Returns its argument, but the compiler computes nothing from it any earlier than this.
GQ_FN int gq_fence_value(int value) { return gq_fence_operand(value), value; }

#if __CUDA_ARCH__ >= 900
// True in one lane of a converged warp. Unlike a test of the lane, it tells ptxas that only one thread goes on.
GQ_FN int gq_elect_sync() {
  int chosen;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(chosen));
  return chosen;
}

struct alignas(64) CUtensorMap { uint64_t opaque[16]; };

// TileLang calls these two at the top of a kernel that has a tensor map.
namespace tl {
template <int> GQ_FN bool tl_shuffle_elect() { return threadIdx.x == 0; }
GQ_FN void prefetch_tma_descriptor(const CUtensorMap& map) { asm volatile("prefetch.tensormap [%0];" :: "l"(&map) : "memory"); }
}  // namespace tl

// Orders ordinary accesses to shared memory before those of TMA and of wgmma.
GQ_FN void gq_fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

GQ_FN void gq_mbarrier_arrive_expect_tx(int mbarrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" :: "r"(mbarrier), "r"(bytes) : "memory");
}

// Weights are evicted from L2 first, so that they do not push out A, which is read many times.
GQ_FN uint64_t gq_evict_first() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

GQ_FN void gq_cp_async_bulk(int to, const void* tensor, int64_t byte, int bytes, int mbarrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
               :: "r"(to), "l"(static_cast<const char*>(tensor) + byte), "r"(bytes), "r"(mbarrier), "l"(gq_evict_first())
               : "memory");
}

GQ_FN void gq_cp_async_bulk_tensor(int to, const CUtensorMap& map, int column, int row, int mbarrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
               :: "r"(to), "l"(&map), "r"(column), "r"(row), "r"(mbarrier) : "memory");
}

GQ_FN void gq_cp_async_bulk_tensor_evict_first(int to, const CUtensorMap& map, int column, int row, int mbarrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1, {%2, %3}], [%4], %5;"
               :: "r"(to), "l"(&map), "r"(column), "r"(row), "r"(mbarrier), "l"(gq_evict_first()) : "memory");
}

GQ_FN void gq_cp_async_bulk_prefetch(const void* tensor, int64_t byte, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;"
               :: "l"(static_cast<const char*>(tensor) + byte), "r"(bytes), "l"(gq_evict_first()));
}

GQ_FN void gq_cp_async_bulk_prefetch_tensor(const CUtensorMap& map, int column, int row) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" :: "l"(&map), "r"(column), "r"(row));
}

// A multicast lands in both CTAs of a cluster, at the same offset, and signals the mbarrier of each.
constexpr ushort gq_both_ctas = 3;

GQ_FN void gq_cp_async_bulk_multicast(int to, const void* tensor, int64_t byte, int bytes, int mbarrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
               " [%0], [%1], %2, [%3], %4;"
               :: "r"(to), "l"(static_cast<const char*>(tensor) + byte), "r"(bytes), "r"(mbarrier), "h"(gq_both_ctas)
               : "memory");
}

GQ_FN void gq_cp_async_bulk_tensor_multicast(int to, const CUtensorMap& map, int column, int row, int mbarrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
               " [%0], [%1, {%2, %3}], [%4], %5;"
               :: "r"(to), "l"(&map), "r"(column), "r"(row), "r"(mbarrier), "h"(gq_both_ctas) : "memory");
}

// Each store is a group of its own. What lies outside the matrix is dropped.
GQ_FN void gq_cp_async_bulk_tensor_store(const CUtensorMap& map, int column, int row, int from) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3]; cp.async.bulk.commit_group;"
               :: "l"(&map), "r"(column), "r"(row), "r"(from) : "memory");
}

#define gq_cp_async_bulk_wait_group_read(pending) asm volatile("cp.async.bulk.wait_group.read %0;" :: "n"(pending) : "memory")

// Afterwards, each CTA of the cluster may use the mbarriers that the others have initialized.
GQ_FN void gq_barrier_cluster_sync() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

GQ_FN void gq_mbarrier_arrive_cluster(int mbarrier, int rank) {
  asm volatile("{.reg .b32 at; mapa.shared::cluster.u32 at, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [at];}"
               :: "r"(mbarrier), "r"(rank) : "memory");
}

// The descriptor of a tile whose rows are 128 swizzled bytes, in groups of eight that lie 1024 bytes apart.
GQ_FN uint64_t gq_wgmma_descriptor(int address_in_16_bytes) {
  return 0x4000004000000000ull | uint(address_in_16_bytes + 0x10000);
}

// The same for any CTA of a cluster, whose rank is in the high bits of its addresses. Where the tile is MN-major, the
// next 64 rows lie a box of 8192 bytes further on.
GQ_FN uint64_t gq_wgmma_box_descriptor(int address_in_16_bytes, int origin) {
  return 0x4000004000000000ull | uint(address_in_16_bytes - (gq_shared_base() >> 4) + origin);
}

// The low word of the descriptor of the start of shared memory. The shuffle keeps ptxas from working it out anew in
// the main loop.
GQ_FN int gq_wgmma_origin() {
  return gq_shfl_sync((gq_shared_base() >> 4 & 0x3fff) + (8192 / 16 << 16), 0);
}

GQ_FN void gq_wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
GQ_FN void gq_wgmma_commit_group() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
#define gq_wgmma_wait_group(pending) asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(pending) : "memory")
#define gq_setmaxnreg_dec(count) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(count))
#define gq_setmaxnreg_inc(count) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(count))
#endif
