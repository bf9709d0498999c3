// The packets in which stream-K's partial accumulators pass between CTAs, and the tags that say they have arrived.
#pragma once
#include "pipeline.h"

// A packet goes through L2 and has 16 bytes: four accumulators, or two and a tag.
// A constant offset becomes part of the instruction.
GQ_FN const char* gq_packet(const void* partials, int start, int offset) {
  return static_cast<const char*>(partials) + int64_t(start) * 16 + offset * 16;
}

GQ_FN void gq_st_global_cg_v4(void* partials, int start, int offset, const float* from) {
  asm volatile("st.global.cg.v4.f32 [%0], {%1, %2, %3, %4};"
               :: "l"(gq_packet(partials, start, offset)), "f"(from[0]), "f"(from[1]), "f"(from[2]), "f"(from[3])
               : "memory");
}

GQ_FN void gq_ld_global_cg_v4(float* to, const void* partials, int start, int offset) {
  asm volatile("ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(to[0]), "=f"(to[1]), "=f"(to[2]), "=f"(to[3]) : "l"(gq_packet(partials, start, offset))
               : "memory");
}

// In floats of 16, 32 or 64 bits, every part of the tag is a NaN, so no finite data left in the memory matches it.
constexpr uint64_t gq_tag = 0x7ffd7fb5fff9ffa7;

GQ_FN void gq_write_packet(void* partials, int start, int offset, uint64_t values, uint64_t tag) {
  asm volatile("{.reg .b128 p; mov.b128 p, {%1, %2}; st.relaxed.gpu.global.b128 [%0], p;}"
               :: "l"(gq_packet(partials, start, offset)), "l"(values), "l"(tag) : "memory");
}

GQ_FN void gq_st_relaxed_tagged(void* partials, int start, int offset, const float* from) {
  gq_write_packet(partials, start, offset, uint64_t(gq_as_bits(from[1])) << 32 | gq_as_bits(from[0]), gq_tag);
}

GQ_FN void gq_st_relaxed_no_tag(void* partials, int start, int offset) { gq_write_packet(partials, start, offset, 0, 0); }

// The packet is read as one value, so its values are those that were sent with its tag.
GQ_FN int gq_ld_relaxed_untagged(float* to, const void* partials, int start, int offset) {
  uint64_t values, tag;
  asm volatile("{.reg .b128 p; ld.relaxed.gpu.global.b128 p, [%2]; mov.b128 {%0, %1}, p;}"
               : "=l"(values), "=l"(tag) : "l"(gq_packet(partials, start, offset)) : "memory");
  to[0] = gq_as_float(uint(values)), to[1] = gq_as_float(uint(values >> 32));
  return tag != gq_tag;
}

// Says that all of this warp's packets are written.
GQ_FN void gq_release_warp_tag(void* partials, int index) {
  gq_bar_warp_sync();
  if (threadIdx.x % 32) return;
  asm volatile("fence.acq_rel.gpu;" ::: "memory");
  gq_write_packet(partials, index, 0, 0, gq_tag);
}

// For `count` tags that lie `stride` apart. Each lane watches one, and all lanes leave each loop together.
GQ_FN void gq_acquire_warp_tags(void* partials, int first, int stride, int count) {
#pragma unroll 1
  for (int seen = 0; seen < count; seen += 32) {
    int peer = seen + threadIdx.x % 32, index = first + (peer < count ? peer : count - 1) * stride;
    uint64_t tag;
    do {
      asm volatile("{.reg .b128 p; .reg .b64 unused; ld.acquire.gpu.global.b128 p, [%1]; mov.b128 {unused, %0}, p;}"
                   : "=l"(tag) : "l"(gq_packet(partials, index, 0)) : "memory");
    } while (gq_vote_popc(tag != gq_tag));
    if (peer < count) gq_st_relaxed_no_tag(partials, index, 0);
  }
  gq_bar_warp_sync();
}
