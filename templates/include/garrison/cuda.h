// What every generated CUDA kernel needs. It stands in for TileLang's own headers, which bring in CUTLASS and
// multiply the compile time by five.
#pragma once
#include <stdint.h>

#define GQ_FN __device__ __forceinline__
#define GQ_TABLE [[maybe_unused]] static __device__ const
typedef unsigned int uint;
typedef unsigned short ushort;
typedef unsigned char uchar;

GQ_FN float gq_as_float(uint bits) { return __uint_as_float(bits); }
GQ_FN uint gq_as_bits(float x) { return __float_as_uint(x); }
GQ_FN float gq_quotient(float a, float b) { return __fdividef(a, b); }
GQ_FN float gq_rounded_product(float a, float b) { return __fmul_rn(a, b); }
GQ_FN float gq_abs(float x) { return fabsf(x); }

GQ_FN float gq_max(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

GQ_FN float gq_min(float a, float b) {
  float result;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

#include "memory.h"
#include "scalar.h"

// As gq_divide_or_zero, for a quotient that becomes a narrow code: one outside 2^-51 to 2^51 keeps only its sign and
// its rough size. It has no branch, and the elements that share a scale share its reciprocal. A product with the
// correctly rounded reciprocal, corrected once by its remainder, is the correctly rounded quotient.
GQ_FN float gq_divide_by_scale(float a, float b) {
  float size = fabsf(b), factor = copysignf(size < 0x1p-40f ? 0x1p110f : size > 0x1p40f ? 0x1p-88f : 1.f, b);
  float dividend = a * factor, divisor = b == 0.f ? 1.f : b * factor, reciprocal = 1.f / divisor;
  float quotient = dividend * reciprocal, excess = fmaf(divisor, quotient, -dividend);
  if (fabsf(excess) < 0x1p127f) quotient = fmaf(-excess, reciprocal, quotient);
  return b == 0.f ? 0.f : quotient;
}

// One word of a 16-byte vector. The compiler joins the reads of its four words into one load.
GQ_FN uint gq_ld_global_word(const void* tensor, int64_t index, int word) {
  const uint4* place = static_cast<const uint4*>(tensor) + index;
  uint x, y, z, w;
  asm("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(x), "=r"(y), "=r"(z), "=r"(w) : "l"(place));
  return word == 0 ? x : word == 1 ? y : word == 2 ? z : w;
}

// CTA 0 keeps the tensor itself, and so do all if the copies have no bytes.
GQ_FN void* gq_own_copy(void* tensor, void* copies, int bytes, int block) {
  return bytes && block ? static_cast<char*>(copies) + int64_t(block - 1) * bytes : tensor;
}

GQ_FN void gq_st_global_v2(void* tensor, int64_t index, uint x, uint y) {
  static_cast<uint2*>(tensor)[index] = uint2{x, y};
}

GQ_FN void gq_st_global_v4(void* tensor, int64_t index, uint x, uint y, uint z, uint w) {
  static_cast<uint4*>(tensor)[index] = uint4{x, y, z, w};
}

GQ_FN float gq_from_float16(uint code) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(ushort(code)));
  return result;
}

GQ_FN uint gq_cvt_f16x2(float low, float high) {
  uint pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

GQ_FN uint gq_cvt_bf16x2(float low, float high) {
  uint pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

GQ_FN int gq_to_float16(float x) { return gq_cvt_f16x2(x, 0.f); }
GQ_FN int gq_to_bfloat16(float x) { return gq_cvt_bf16x2(x, 0.f); }

// FP8 conversions, from SM89 on.
GQ_FN uint gq_cvt_e4m3x2(float low, float high) {
  ushort pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

GQ_FN uint gq_cvt_e5m2x2(float low, float high) {
  ushort pair;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

GQ_FN int gq_to_e4m3(float x) { return gq_cvt_e4m3x2(x, 0.f); }
GQ_FN int gq_to_e5m2(float x) { return gq_cvt_e5m2x2(x, 0.f); }

GQ_FN void gq_sync_block() { __syncthreads(); }

// Programmatic dependent launch, from SM90 on.
GQ_FN void gq_griddepcontrol_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
GQ_FN void gq_griddepcontrol_launch_dependents() { asm volatile("griddepcontrol.launch_dependents;"); }

// Touches the whole aligned word, so the tensor's allocation is padded to one.
GQ_FN void gq_red_or_b8(void* tensor, int64_t index, int bits) {
  if (bits & 255) atomicOr(static_cast<uint*>(tensor) + (index >> 2), uint(bits & 255) << (index & 3) * 8);
}

GQ_FN void gq_red_max_u32(void* ranks, int64_t slot, uint rank) {
  uint* place = static_cast<uint*>(ranks) + slot;
  if (*static_cast<volatile uint*>(place) < rank) atomicMax(place, rank);
}

GQ_FN void gq_tally(void* totals, int64_t slot, float x) {
  atomicAdd(static_cast<double*>(totals) + 2 * slot, double(x));
  atomicAdd(static_cast<double*>(totals) + 2 * slot + 1, 1.0);
}

// The sum over each aligned group of `lanes` threads. They all add in the same order, and so get the same bits.
GQ_FN float gq_subwarp_sum(float x, int lanes) {
#pragma unroll
  for (int step = 1; step < lanes; step *= 2) x += __shfl_xor_sync(~0u, x, step);
  return x;
}

// The maximum over each aligned group of `lanes` threads, a power of two up to a warp.
GQ_FN float gq_subwarp_max(float x, int lanes) {
#pragma unroll
  for (int step = 1; step < lanes; step *= 2) x = gq_max(x, __shfl_xor_sync(~0u, x, step));
  return x;
}
