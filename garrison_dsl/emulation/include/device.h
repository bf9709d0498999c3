// What nvcc gives a kernel without being asked: keywords, built-in variables and intrinsics.
#pragma once
// C's header alone: libstdc++ would add <cmath>, which takes as long to parse as a kernel takes to compile.
#define _GLIBCXX_INCLUDE_NEXT_C_HEADERS
#include <math.h>
#undef _GLIBCXX_INCLUDE_NEXT_C_HEADERS
#include <string.h>

#include <utility>

#include "ptx.h"
#include "access_hooks.h"
#include "vectors.h"

#define __global__
#define __device__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume_aligned ptx::checked_alignment

namespace ptx {
struct Index { unsigned x, y, z; };

template <class Value> Value argument(int position) {
  Value value;
  read_argument(&value, position, sizeof value);
  return value;
}

template <class... Parameters, size_t... positions>
void call(void (*kernel)(Parameters...), std::index_sequence<positions...>) {
  kernel(argument<Parameters>(positions)...);
}

template <class Value> Value shuffled(Shuffle mode, b32 mask, Value value, int operand, int width) {
  return bit_cast<Value>(shuffle(mode, mask, bit_cast<b32>(value), operand, width));
}

inline void* checked_alignment(const void* place, size_t alignment) {
  if (b64(place) % alignment) check_alignment(place, alignment);
  return const_cast<void*>(place);
}
}  // namespace ptx

#define threadIdx (ptx::Index{ptx::thread_index(), 0, 0})
#define blockIdx (ptx::Index{ptx::block_index(), 0, 0})
#define blockDim (ptx::Index{ptx::thread_count(), 1, 1})
#define gridDim (ptx::Index{ptx::block_count(), 1, 1})

template <class A, class B> inline auto min(A a, B b) -> decltype(a + b) { return b < a ? b : a; }
template <class A, class B> inline auto max(A a, B b) -> decltype(a + b) { return a < b ? b : a; }
inline float min(float a, float b) { return fminf(a, b); }
inline float max(float a, float b) { return fmaxf(a, b); }

inline float __uint_as_float(unsigned bits) { return ptx::bit_cast<float>(bits); }
inline float __int_as_float(int bits) { return ptx::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float x) { return ptx::bit_cast<unsigned>(x); }
inline int __float_as_int(float x) { return ptx::bit_cast<int>(x); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }

// The hardware multiplies by a reciprocal, which is zero for divisors above 2^126.
inline float __fdividef(float a, float b) { return fabsf(b) > 0x1p126f ? a * copysignf(0.f, b) : a / b; }

// Going through memory keeps the product from being fused with an addition.
inline float __fmul_rn(float a, float b) {
  volatile float product = a * b;
  return product;
}

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned count) {
  return unsigned((uint64_t(high) << 32 | low) >> (count & 31));
}

inline size_t __cvta_generic_to_shared(const void* pointer) { return ptx::shared_address(pointer); }
inline void __trap() { ptx::fail("the kernel trapped"); }
inline void __threadfence() {}
inline void __syncthreads() { ptx::bar_sync(0); }
inline void __syncwarp(unsigned mask = ~0u) { ptx::sync_warp(mask); }
inline unsigned __ballot_sync(unsigned mask, int holds) { return ptx::ballot(mask, holds); }
inline int __any_sync(unsigned mask, int holds) { return ptx::ballot(mask, holds) != 0; }
inline int __all_sync(unsigned mask, int holds) { return ptx::ballot(mask, !holds) == 0; }

template <class Value> Value __shfl_sync(unsigned mask, Value value, int lane, int width = 32) {
  return ptx::shuffled(ptx::Shuffle::idx, mask, value, lane, width);
}
template <class Value> Value __shfl_up_sync(unsigned mask, Value value, unsigned distance, int width = 32) {
  return ptx::shuffled(ptx::Shuffle::up, mask, value, distance, width);
}
template <class Value> Value __shfl_down_sync(unsigned mask, Value value, unsigned distance, int width = 32) {
  return ptx::shuffled(ptx::Shuffle::down, mask, value, distance, width);
}
template <class Value> Value __shfl_xor_sync(unsigned mask, Value value, int flipped, int width = 32) {
  return ptx::shuffled(ptx::Shuffle::bfly, mask, value, flipped, width);
}

// Fibers take turns only where they wait for each other, so plain updates are atomic.
template <class Value, class Operand> Value atomicAdd(Value* place, Operand value) {
  return std::exchange(*place, *place + Value(value));
}
template <class Value, class Operand> Value atomicMax(Value* place, Operand value) {
  return std::exchange(*place, max(*place, Value(value)));
}
inline unsigned atomicOr(unsigned* place, unsigned bits) { return ptx::or_word(place, bits); }
