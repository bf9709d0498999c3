// What generated C needs on the CPU.
#pragma once
#include <math.h>
#include <stdint.h>

#define GQ_FN static inline __attribute__((always_inline))
#define GQ_TABLE static const
typedef unsigned int uint;

GQ_FN float gq_as_float(uint bits) { return __builtin_bit_cast(float, bits); }
GQ_FN uint gq_as_bits(float x) { return __builtin_bit_cast(uint, x); }
GQ_FN float gq_max(float a, float b) { return a > b || a != a ? a : b; }
GQ_FN float gq_min(float a, float b) { return a < b || a != a ? a : b; }
GQ_FN float gq_quotient(float a, float b) { return a / b; }
template <class T> GQ_FN T min(T a, T b) { return a < b ? a : b; }
template <class T> GQ_FN T max(T a, T b) { return a > b ? a : b; }

#include "memory.h"
#include "scalar.h"

GQ_FN float gq_from_float16(uint code) { return gq_from_small_float(code & 0xffff, 5, 10, 15, 0x7bff, 0x7c00, -1); }
GQ_FN int gq_to_float16(float x) { return gq_to_small_float(x, 5, 10, 15, 0x7c00, 0x7fff, -1); }

GQ_FN int gq_to_bfloat16(float x) {
  uint bits = gq_as_bits(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

GQ_FN void gq_or8(void* tensor, int64_t index, int bits) {
  __atomic_fetch_or(static_cast<uint8_t*>(tensor) + index, uint8_t(bits), __ATOMIC_RELAXED);
}

GQ_FN void gq_raise(void* ranks, int64_t slot, uint rank) {
  uint* place = static_cast<uint*>(ranks) + slot;
  uint seen = __atomic_load_n(place, __ATOMIC_RELAXED);
  while (seen < rank && !__atomic_compare_exchange_n(place, &seen, rank, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {}
}

GQ_FN void gq_tally(void* totals, int64_t slot, float x) {
  double* pair = static_cast<double*>(totals) + 2 * slot;
#pragma omp atomic
  pair[0] += x;
#pragma omp atomic
  pair[1] += 1;
}

// Eight floats at a time. TileLang's own vectors stop at four lanes on this target.
typedef float Lanes __attribute__((vector_size(32), aligned(4), may_alias));

GQ_FN void gq_clear_lanes(float* sums) { *reinterpret_cast<Lanes*>(sums) = Lanes{}; }

GQ_FN void gq_multiply_lanes(float* sums, const float* a, const float* b) {
  *reinterpret_cast<Lanes*>(sums) += *reinterpret_cast<const Lanes*>(a) * *reinterpret_cast<const Lanes*>(b);
}

GQ_FN float gq_add_lanes(const float* sums) {
  return ((sums[0] + sums[4]) + (sums[2] + sums[6])) + ((sums[1] + sums[5]) + (sums[3] + sums[7]));
}
