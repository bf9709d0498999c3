// Shared memory, barriers, asynchronous copies and warpgroup control for the tuned kernels.
// Shared memory is addressed by 32-bit byte addresses.
#pragma once
#include "recipes.h"

#if defined(__CUDACC_VER_MAJOR__) && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ < 1203
#error "Garrison needs nvcc 12.3 or later, for 128-bit loads with ordering. Set CUDA_HOME to a newer toolkit."
#endif

GQ_FN int gq_shared_address(const void* pointer) { return int(__cvta_generic_to_shared(pointer)); }
GQ_FN int gq_from_lane(int value, int lane) { return __shfl_sync(~0u, value, lane); }
GQ_FN void gq_sync_warp() { __syncwarp(); }
GQ_FN int gq_count_lanes(int holds) { return __popc(__ballot_sync(~0u, holds)); }

GQ_FN int gq_running_total(int value) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    int lower = __shfl_up_sync(~0u, value, step);
    if (threadIdx.x % 32 >= step) value += lower;
  }
  return value;
}

GQ_FN void gq_read_shared(uint* to, int address, int bytes) {
  if (bytes == 16)
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address) : "memory");
  if (bytes == 8) asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "r"(address) : "memory");
  if (bytes == 4) asm volatile("ld.shared.b32 %0, [%1];" : "=r"(to[0]) : "r"(address) : "memory");
  if (bytes == 2) asm volatile("ld.shared.u16 %0, [%1];" : "=r"(to[0]) : "r"(address) : "memory");
}

GQ_FN int gq_shared_integer(int address) {
  uint word;
  gq_read_shared(&word, address, 4);
  return word;
}

GQ_FN void gq_write_shared(int address, uint word) {
  asm volatile("st.shared.b32 [%0], %1;" :: "r"(address), "r"(word) : "memory");
}

GQ_FN void gq_write_shared_sums(int address, const float* from) {
  asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};"
               :: "r"(address), "f"(from[0]), "f"(from[1]), "f"(from[2]), "f"(from[3]) : "memory");
}

GQ_FN void gq_fill_shared(int address, uint word) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %1, %1, %1};" :: "r"(address), "r"(word) : "memory");
}

// The entry for one byte of the codes. A dot product picks the byte, scales it and adds the table's address at once.
GQ_FN uint gq_look_up_pair(uint codes, int byte, int table) {
  uint entry;
  asm("{.reg .b32 at; dp4a.u32.u32 at, %1, %2, %3; ld.shared.b32 %0, [at];}"
      : "=r"(entry) : "r"(codes), "r"(128u << 8 * byte), "r"(table));
  return entry;
}

GQ_FN void gq_count_in_shared(int address) { asm volatile("red.shared.add.u32 [%0], 1;" :: "r"(address) : "memory"); }

GQ_FN void gq_load_matrices(uint* to, int address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address) : "memory");
}

GQ_FN void gq_barrier_init(int barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" :: "r"(barrier), "r"(arrivals) : "memory");
}

GQ_FN void gq_barrier_arrive(int barrier) {
  [[maybe_unused]] uint64_t state;
  asm volatile("mbarrier.arrive.shared.b64 %0, [%1];" : "=l"(state) : "r"(barrier) : "memory");
}

GQ_FN void gq_barrier_wait(int barrier, int parity) {
  uint done;
  do {
#if __CUDA_ARCH__ >= 900
    asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                 : "=r"(done) : "r"(barrier), "r"(parity) : "memory");
#else
    asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                 : "=r"(done) : "r"(barrier), "r"(parity) : "memory");
#endif
  } while (!done);
}

// Sixteen bytes, or as many zeros if `present` is 0.
GQ_FN void gq_copy16(int to, const void* tensor, int64_t byte, int present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :: "r"(to), "l"(static_cast<const char*>(tensor) + byte), "r"(present ? 16 : 0) : "memory");
}

// Arrives once this thread's earlier gq_copy16 calls have landed.
GQ_FN void gq_arrive_after_copies(int barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" :: "r"(barrier) : "memory");
}

GQ_FN void gq_finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Consumers have barriers of their own, so that producers can run ahead.
GQ_FN void gq_sync_consumers(int threads) { asm volatile("bar.sync 1, %0;" :: "r"(threads) : "memory"); }
GQ_FN void gq_sync_first_team(int threads) { asm volatile("bar.sync 2, %0;" :: "r"(threads) : "memory"); }

// Partial sums pass between blocks through L2, in packets of 16 bytes: four sums, or two and a tag.
// A constant offset becomes part of the instruction.
GQ_FN const char* gq_packet(const void* partials, int start, int offset) {
  return static_cast<const char*>(partials) + int64_t(start) * 16 + offset * 16;
}

GQ_FN void gq_write_partial(void* partials, int start, int offset, const float* from) {
  asm volatile("st.global.cg.v4.f32 [%0], {%1, %2, %3, %4};"
               :: "l"(gq_packet(partials, start, offset)), "f"(from[0]), "f"(from[1]), "f"(from[2]), "f"(from[3])
               : "memory");
}

GQ_FN void gq_read_partial(float* to, const void* partials, int start, int offset) {
  asm volatile("ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(to[0]), "=f"(to[1]), "=f"(to[2]), "=f"(to[3]) : "l"(gq_packet(partials, start, offset))
               : "memory");
}

// In floats of 16, 32 or 64 bits, every part of the tag is a NaN, so no finite data left in the memory matches it.
constexpr uint64_t gq_tag = 0x7ffd7fb5fff9ffa7;

GQ_FN void gq_write_packet(void* partials, int start, int offset, uint64_t sums, uint64_t tag) {
  asm volatile("{.reg .b128 p; mov.b128 p, {%1, %2}; st.relaxed.gpu.global.b128 [%0], p;}"
               :: "l"(gq_packet(partials, start, offset)), "l"(sums), "l"(tag) : "memory");
}

GQ_FN void gq_send_tagged(void* partials, int start, int offset, const float* from) {
  gq_write_packet(partials, start, offset, uint64_t(gq_as_bits(from[1])) << 32 | gq_as_bits(from[0]), gq_tag);
}

GQ_FN void gq_wipe_tag(void* partials, int start, int offset) { gq_write_packet(partials, start, offset, 0, 0); }

// The packet is read as one value, so its sums are those that were sent with its tag.
GQ_FN int gq_lacks_tag(float* to, const void* partials, int start, int offset) {
  uint64_t sums, tag;
  asm volatile("{.reg .b128 p; ld.relaxed.gpu.global.b128 p, [%2]; mov.b128 {%0, %1}, p;}"
               : "=l"(sums), "=l"(tag) : "l"(gq_packet(partials, start, offset)) : "memory");
  to[0] = gq_as_float(uint(sums)), to[1] = gq_as_float(uint(sums >> 32));
  return tag != gq_tag;
}

// Says that all of this warp's packets are written.
GQ_FN void gq_tag_warp(void* partials, int index) {
  gq_sync_warp();
  if (threadIdx.x % 32) return;
  asm volatile("fence.acq_rel.gpu;" ::: "memory");
  gq_write_packet(partials, index, 0, 0, gq_tag);
}

// For `count` tags that lie `stride` apart. Each lane watches one, and all lanes leave each loop together.
GQ_FN void gq_await_warps(void* partials, int first, int stride, int count) {
#pragma unroll 1
  for (int seen = 0; seen < count; seen += 32) {
    int sender = seen + threadIdx.x % 32, index = first + (sender < count ? sender : count - 1) * stride;
    uint64_t tag;
    do {
      asm volatile("{.reg .b128 p; .reg .b64 unused; ld.acquire.gpu.global.b128 p, [%1]; mov.b128 {unused, %0}, p;}"
                   : "=l"(tag) : "l"(gq_packet(partials, index, 0)) : "memory");
    } while (gq_count_lanes(tag != gq_tag));
    if (sender < count) gq_wipe_tag(partials, index, 0);
  }
  gq_sync_warp();
}

// Reads what this block wrote earlier, so it must not go through the read-only cache.
GQ_FN int gq_load_written(const void* tensor, int index) {
  int value;
  asm volatile("ld.global.b32 %0, [%1];" : "=r"(value) : "l"(static_cast<const int*>(tensor) + index) : "memory");
  return value;
}

// Exact below 2^22, and eight times as fast as a conversion.
GQ_FN float gq_small_integer_to_float(int x) { return gq_as_float(x + 0x4b400000) - 12582912.f; }

#if __CUDA_ARCH__ >= 900
// True in one lane of a converged warp. Unlike a test of the lane, it tells ptxas that only one thread goes on.
GQ_FN int gq_elect() {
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

// Orders ordinary accesses to shared memory before those of the copy engine and of wgmma.
GQ_FN void gq_fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

GQ_FN void gq_arrive_expecting(int barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" :: "r"(barrier), "r"(bytes) : "memory");
}

// For weights. They leave L2 first, so that they do not push out the rows, which are read again and again.
GQ_FN void gq_copy_bulk(int to, const void* tensor, int64_t byte, int bytes, int barrier) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
               :: "r"(to), "l"(static_cast<const char*>(tensor) + byte), "r"(bytes), "r"(barrier), "l"(policy) : "memory");
}

GQ_FN void gq_copy_box(int to, const CUtensorMap& map, int column, int row, int barrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
               :: "r"(to), "l"(&map), "r"(column), "r"(row), "r"(barrier) : "memory");
}

// Rows of 128 swizzled bytes, in groups of eight that lie 1024 bytes apart.
GQ_FN uint64_t gq_matrix_descriptor(int address_in_16_bytes) {
  return 0x4000004000000000ull | uint(address_in_16_bytes + 0x10000);
}

GQ_FN void gq_wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
GQ_FN void gq_wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
#define gq_wgmma_wait(pending) asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(pending) : "memory")
#define gq_release_registers(count) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(count))
#define gq_claim_registers(count) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(count))

// Stops the compiler from moving uses of these registers across a wgmma fence or wait.
GQ_FN void gq_pin(float& value) { asm volatile("" : "+f"(value) :: "memory"); }
GQ_FN void gq_pin(int& value) { asm volatile("" : "+r"(value) :: "memory"); }
GQ_FN void gq_pin(uint& value) { asm volatile("" : "+r"(value) :: "memory"); }

template <class Value> GQ_FN void gq_pin_registers(Value* values, int count) {
#pragma unroll
  for (int i = 0; i < count; ++i) gq_pin(values[i]);
}
#endif
