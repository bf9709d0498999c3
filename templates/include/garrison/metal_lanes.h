// What Metal's kernels over panels need. A thread is one lane.
#pragma once

typedef uint Words;
typedef float Floats;

GQ_FN float gq_lane_as_float(uint bits) { return as_type<float>(bits); }
GQ_FN uint gq_lane_as_bits(float x) { return as_type<uint>(x); }
GQ_FN float gq_lane_to_float(uint x) { return float(int(x)); }

#include "lanes.h"

// The code stays where it is in its word. Scaling it down is exact, and fuses with taking off the zero point.
GQ_FN float gq_lane_masked_to_float(uint word, int first, uint mask) {
  return float(word & mask << first) * gq_power_of_two(-first);
}

// `start` and `offset` count bytes, and their sum is aligned to the value.
template <typename Value> GQ_FN const device Value* gq_at(const device void* tensor, int64_t start, int offset) {
  return reinterpret_cast<const device Value*>(static_cast<const device uchar*>(tensor) + start + offset);
}

#define GQ_PLACE const device void* tensor, int64_t start, int offset
#define GQ_HERE tensor, start, offset
GQ_FN uint gq_lane_ld_uint8(GQ_PLACE) { return *gq_at<uchar>(GQ_HERE); }
GQ_FN float gq_lane_ld_float16(GQ_PLACE) { return gq_from_float16(*gq_at<ushort>(GQ_HERE)); }
GQ_FN float gq_lane_ld_bfloat16(GQ_PLACE) { return gq_from_bfloat16(*gq_at<ushort>(GQ_HERE)); }
GQ_FN float gq_lane_ld_float32(GQ_PLACE) { return *gq_at<float>(GQ_HERE); }

// One load of 4, 8 or 16 bytes.
GQ_FN void gq_ld_words1(thread uint* to, GQ_PLACE) { to[0] = *gq_at<uint>(GQ_HERE); }

GQ_FN void gq_ld_words2(thread uint* to, GQ_PLACE) {
  uint2 words = *gq_at<uint2>(GQ_HERE);
  to[0] = words.x, to[1] = words.y;
}

GQ_FN void gq_ld_words4(thread uint* to, GQ_PLACE) {
  uint4 words = *gq_at<uint4>(GQ_HERE);
  to[0] = words.x, to[1] = words.y, to[2] = words.z, to[3] = words.w;
}

#define GQ_LANE_LOOK_UP(number, ...) \
  GQ_TABLE uint gq_lane_table##number[] = {__VA_ARGS__}; \
  GQ_FN float gq_lane_look_up##number(uint quad, int byte) { \
    return as_type<float>(gq_lane_table##number[quad >> 8 * byte & 15]); \
  }

#define GQ_LANE_GATHER(number, ...) \
  GQ_TABLE uint gq_lane_gathered##number[] = {__VA_ARGS__}; \
  GQ_FN uint gq_lane_gather##number(uint index, int first) { return gq_lane_gathered##number[first + index]; }

// The GEMM's tiles are declared as floats, because the same memory later holds its sums.
GQ_FN uint gq_lane_to_float16_pair(float low, float high) {
  return uint(as_type<ushort>(half(low))) | uint(as_type<ushort>(half(high))) << 16;
}

GQ_FN uint gq_lane_to_bfloat16_pair(float low, float high) {
  return uint(as_type<ushort>(bfloat(low))) | uint(as_type<ushort>(bfloat(high))) << 16;
}

GQ_FN void gq_st_tile_word(threadgroup float* place, uint word) { *reinterpret_cast<threadgroup uint*>(place) = word; }
GQ_FN threadgroup half* gq_as_float16_tile(threadgroup float* tile) { return reinterpret_cast<threadgroup half*>(tile); }
GQ_FN threadgroup bfloat* gq_as_bfloat16_tile(threadgroup float* tile) { return reinterpret_cast<threadgroup bfloat*>(tile); }

GQ_FN float gq_add_across(float x, int flipped) { return x + simd_shuffle_xor(x, ushort(flipped)); }
