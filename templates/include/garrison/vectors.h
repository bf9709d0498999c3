// A CPU's vectors of GQ_LANES lanes. Where the compiler's flags allow an instruction, it is used. Otherwise a plain
// loop does the same, which is how a kernel for any vector set runs on any CPU in the tests.
// x86's intrinsics are not included, since their header takes longer to compile than a kernel.
#pragma once

#define GQ_VECTOR(Name, Element, bytes) typedef Element Name __attribute__((vector_size(GQ_LANES * bytes)))
GQ_VECTOR(Floats, float, 4);
GQ_VECTOR(Words, uint, 4);
GQ_VECTOR(Ints, int, 4);
GQ_VECTOR(Shorts, short, 4);
GQ_VECTOR(Bytes, char, 4);
GQ_VECTOR(NarrowHalves, uint16_t, 2);
GQ_VECTOR(NarrowBytes, uint8_t, 1);

// TileLang's names for them.
#define GQ_JOIN(a, b) a##b
#define GQ_NAME(stem, lanes) GQ_JOIN(stem, lanes)
typedef Floats GQ_NAME(float, GQ_LANES);
typedef Words GQ_NAME(uint32_t, GQ_LANES);

#if GQ_LANES == 16 && defined(__AVX512VNNI__)
#define GQ_AVX512
#elif GQ_LANES == 8 && defined(__AVX2__)
#define GQ_AVX2
#elif GQ_LANES == 4 && defined(__aarch64__)
#define GQ_NEON
#endif
#if defined(GQ_AVX512) || defined(GQ_AVX2)
#define GQ_X86
#endif

#define GQ_EACH(i, count) for (int i = 0; i < (count); ++i)
#define GQ_4(f, i) f(i), f(i + 1), f(i + 2), f(i + 3)
#define GQ_16(f, i) GQ_4(f, i), GQ_4(f, i + 4), GQ_4(f, i + 8), GQ_4(f, i + 12)
// GQ_WORDS, GQ_SHORTS and GQ_BYTES list f(i) for each element of a vector.
#if GQ_LANES == 4
#define GQ_WORDS(f) GQ_4(f, 0)
#define GQ_SHORTS(f) GQ_4(f, 0), GQ_4(f, 4)
#define GQ_BYTES(f) GQ_16(f, 0)
#elif GQ_LANES == 8
#define GQ_WORDS(f) GQ_4(f, 0), GQ_4(f, 4)
#define GQ_SHORTS(f) GQ_16(f, 0)
#define GQ_BYTES(f) GQ_16(f, 0), GQ_16(f, 16)
#else
#define GQ_WORDS(f) GQ_16(f, 0)
#define GQ_SHORTS(f) GQ_16(f, 0), GQ_16(f, 16)
#define GQ_BYTES(f) GQ_16(f, 0), GQ_16(f, 16), GQ_16(f, 32), GQ_16(f, 48)
#endif
#ifdef __clang__
#define GQ_SHUFFLE(Type, a, b, ...) __builtin_shufflevector(Type(a), Type(b), __VA_ARGS__)
#else
#define GQ_SHUFFLE(Type, a, b, ...) __builtin_shuffle(Type(a), Type(b), Type{__VA_ARGS__})
#endif

GQ_FN Floats gq_lane_as_float(Words bits) { return Floats(bits); }
GQ_FN Words gq_lane_as_bits(Floats x) { return Words(x); }
GQ_FN Floats gq_lane_to_float(Words x) { return __builtin_convertvector(Ints(x), Floats); }

#include "lanes.h"

// Memory. `start` and `offset` count bytes, and nothing need be aligned.

template <class Value> GQ_FN const Value& gq_at(const void* tensor, int64_t start, int offset) {
  return *reinterpret_cast<const Value*>(static_cast<const char*>(tensor) + start + offset);
}

template <class Value> GQ_FN Value gq_load(const void* tensor, int64_t start, int offset) {
  Value value;
  __builtin_memcpy(&value, static_cast<const char*>(tensor) + start + offset, sizeof value);
  return value;
}

#define GQ_PLACE const void* tensor, int64_t start, int offset
#define GQ_HERE tensor, start, offset
// g++ widens a vector in two halves, so x86's own instruction is named.
#ifdef GQ_X86
#define GQ_WIDEN(Wide, instruction, Narrow) \
  Wide wide; \
  asm(instruction " %1, %0" : "=v"(wide) : "m"(gq_at<char[sizeof(Narrow)]>(GQ_HERE)))
#else
#define GQ_WIDEN(Wide, instruction, Narrow) Wide wide = __builtin_convertvector(gq_load<Narrow>(GQ_HERE), Wide)
#endif

GQ_FN void gq_prefetch(GQ_PLACE) { __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(tensor) + start + offset)); }
GQ_FN void gq_lane_st_local(float* to, Floats x) { __builtin_memcpy(to, &x, sizeof x); }
GQ_FN Words gq_lane_broadcast(GQ_PLACE) { return Words{} + gq_load<uint>(GQ_HERE); }
GQ_FN Floats gq_lane_broadcast_float(GQ_PLACE) { return gq_load<float>(GQ_HERE) - Floats{}; }
GQ_FN Words gq_lane_ld_uint32(GQ_PLACE) { return gq_load<Words>(GQ_HERE); }
GQ_FN Floats gq_lane_ld_float32(GQ_PLACE) { return gq_load<Floats>(GQ_HERE); }

GQ_FN Words gq_lane_ld_uint8(GQ_PLACE) {
  GQ_WIDEN(Words, "vpmovzxbd", NarrowBytes);
  return wide;
}

GQ_FN Floats gq_lane_ld_bfloat16(GQ_PLACE) {
  GQ_WIDEN(Words, "vpmovzxwd", NarrowHalves);
  return Floats(wide << 16);
}

GQ_FN Floats gq_lane_ld_float16(GQ_PLACE) {
#if defined(GQ_X86)
  GQ_WIDEN(Floats, "vcvtph2ps", NarrowHalves);
#elif defined(GQ_NEON)
  Floats wide;
  asm("fcvtl %0.4s, %1.4h" : "=w"(wide) : "w"(gq_load<NarrowHalves>(GQ_HERE)));
#else
  Floats wide;
  GQ_EACH(i, GQ_LANES) wide[i] = gq_from_float16(gq_load<uint16_t>(GQ_HERE + 2 * i));
#endif
  return wide;
}

// Tables of 16 entries. Each byte of `quad` is a code.

// Each byte of `picks`, which is below 16, picks one of the 16 bytes of `table` that lie around it.
#if defined(GQ_AVX2)
GQ_FN Bytes gq_pick(Bytes table, Bytes picks) { return __builtin_ia32_pshufb256(table, picks); }
#else
GQ_FN Bytes gq_pick(Bytes table, Bytes picks) {
  Bytes picked;
#if defined(GQ_AVX512)
  asm("vpshufb %2, %1, %0" : "=v"(picked) : "v"(table), "v"(picks));
#elif defined(GQ_NEON)
  asm("tbl %0.16b, {%1.16b}, %2.16b" : "=w"(picked) : "w"(table), "w"(picks));
#else
  GQ_EACH(i, 4 * GQ_LANES) picked[i] = table[i / 16 * 16 + picks[i]];
#endif
  return picked;
}
#endif

// One byte of each code's entry.
template <int Byte, uint... Entries> GQ_FN Bytes gq_entry_bytes(Bytes codes) {
  constexpr uint entries[] = {Entries...};
#define GQ_ENTRY_BYTE(i) char(entries[(i) % 16] >> 8 * Byte)
  constexpr Bytes table = {GQ_BYTES(GQ_ENTRY_BYTE)};
  return gq_pick(table, codes);
}

// These interleave the low or the high halves of each 16 bytes of two vectors.
#define GQ_ZIP(i, count, half) (i) / count * count + (i) % count / 2 + half * count / 2 + (i) % 2 * GQ_LANES * count / 4
#define GQ_LOW_BYTES(i) GQ_ZIP(i, 16, 0)
#define GQ_HIGH_BYTES(i) GQ_ZIP(i, 16, 1)
#define GQ_LOW_SHORTS(i) GQ_ZIP(i, 8, 0)
#define GQ_HIGH_SHORTS(i) GQ_ZIP(i, 8, 1)

GQ_FN Bytes gq_zip_bytes(Bytes a, Bytes b, bool high) {
  return high ? GQ_SHUFFLE(Bytes, a, b, GQ_BYTES(GQ_HIGH_BYTES)) : GQ_SHUFFLE(Bytes, a, b, GQ_BYTES(GQ_LOW_BYTES));
}

GQ_FN Shorts gq_zip_shorts(Bytes a, Bytes b, bool high) {
  return high ? GQ_SHUFFLE(Shorts, a, b, GQ_SHORTS(GQ_HIGH_SHORTS)) : GQ_SHUFFLE(Shorts, a, b, GQ_SHORTS(GQ_LOW_SHORTS));
}

// The float of the code in one byte of each lane. A quad's four look-ups share most of their instructions.
template <uint... Entries> GQ_FN Floats gq_look_up(Words quad, int byte) {
#ifdef GQ_AVX512
  constexpr Words table = {Entries...};
  Floats value;
  asm("vpermps %2, %1, %0" : "=v"(value) : "v"(quad >> 8 * byte), "v"(table));
  return value;
#elif !defined(GQ_AVX2) && !defined(GQ_NEON)
  static const uint entries[] = {Entries...};
  Words bits;
  GQ_EACH(i, GQ_LANES) bits[i] = entries[quad[i] >> 8 * byte & 15];
  return Floats(bits);
#else
  // The entries' bytes are looked up apart and interleaved. That transposes 4 x 4 codes, so they are transposed first.
#define GQ_TRANSPOSED(i) (i) / 16 * 16 + (i) % 4 * 4 + (i) % 16 / 4
  Bytes codes = GQ_SHUFFLE(Bytes, quad, quad, GQ_BYTES(GQ_TRANSPOSED)), low = {};
  if (((Entries & 0xffff) | ...))
    low = gq_zip_bytes(gq_entry_bytes<0, Entries...>(codes), gq_entry_bytes<1, Entries...>(codes), byte / 2);
  Bytes high = gq_zip_bytes(gq_entry_bytes<2, Entries...>(codes), gq_entry_bytes<3, Entries...>(codes), byte / 2);
  return Floats(gq_zip_shorts(low, high, byte % 2));
#endif
}

#define GQ_LANE_LOOK_UP(number, ...) \
  GQ_FN Floats gq_lane_look_up##number(Words quad, int byte) { return gq_look_up<__VA_ARGS__>(quad, byte); }
#define GQ_LANE_LOOK_UP_BYTES(number, ...) \
  GQ_FN Words gq_lane_look_up_bytes##number(Words quad) { return Words(gq_entry_bytes<0, __VA_ARGS__>(Bytes(quad))); }

// Each lane's own word of a constant table. AVX2's gather is no faster than its loads.
GQ_FN Words gq_gather(const uint* table, Words indices) {
  Words words = {};
#ifdef GQ_AVX512
  uint16_t all = 0xffff;
  asm("vpgatherdd (%2, %3, 4), %0%{%1%}" : "+&v"(words), "+Yk"(all) : "r"(table), "v"(indices));
#else
  GQ_EACH(i, GQ_LANES) words[i] = table[indices[i]];
#endif
  return words;
}

#define GQ_LANE_GATHER(number, ...) \
  GQ_TABLE uint gq_lane_gathered##number[] = {__VA_ARGS__}; \
  GQ_FN Words gq_lane_gather##number(Words index, int first) { return gq_gather(gq_lane_gathered##number + first, index); }

// The first or the last two bytes of each lane, as two 16-bit integers.
GQ_FN Words gq_lane_widen_pair(Words quad, int half) {
#ifdef GQ_AVX2
#define GQ_WIDENED(i) char((i) % 2 ? -128 : (i) % 16 / 4 * 4 + (i) % 4 / 2 + 2 * half)
  return Words(gq_pick(Bytes(quad), Bytes{GQ_BYTES(GQ_WIDENED)}));
#else
  return gq_lane_bits(quad, 16 * half, 0xff) | gq_lane_bits(quad, 16 * half - 8, 0xff0000);
#endif
}

// Two finite floats, rounded to nearest even.
GQ_FN Words gq_lane_to_bfloat16_pair(Floats low, Floats high) {
  Words a = Words(low), b = Words(high);
  return (a + 0x7fff + (a >> 16 & 1)) >> 16 | ((b + 0x7fff + (b >> 16 & 1)) & 0xffff0000u);
}

// The dot products, under the names of the rows in hardware/vectors.py. Each adds b . a to a lane's sum.

template <class Sum, class B, class A> static __attribute__((noinline)) Words gq_plain_dot(Words sums, Words b, Words a) {
  constexpr int kSums = sizeof sums / sizeof(Sum), kProducts = sizeof(Sum) / sizeof(B);
  GQ_EACH(i, kSums * kProducts) {
    Sum sum = gq_load<Sum>(&sums, 0, i / kProducts * sizeof(Sum));
    sum += gq_load<B>(&b, 0, i * sizeof(B)) * gq_load<A>(&a, 0, i * sizeof(A));
    __builtin_memcpy(reinterpret_cast<char*>(&sums) + i / kProducts * sizeof(Sum), &sum, sizeof sum);
  }
  return sums;
}

GQ_FN Floats gq_fma(Floats sums, Floats b, Floats a) { return b * a + sums; }
GQ_FN Floats gq_fmla(Floats sums, Floats b, Floats a) { return b * a + sums; }

// An empty statement that takes a value keeps g++ from moving its computation to its last use, which would spill.
template <class Vector> GQ_FN Vector gq_pinned(Vector x) {
#ifdef GQ_X86
  asm("" : "+v"(x));
#endif
  return x;
}

GQ_FN Floats gq_vfmadd231ps(Floats sums, Floats b, Floats a) { return gq_pinned(b * a + sums); }

#ifdef GQ_AVX2
GQ_FN Words gq_vpmaddubsw(Words sums, Words b, Words a) {
  return Words(gq_pinned(Shorts(sums) + __builtin_ia32_pmaddubsw256(Bytes(b), Bytes(a))));
}
GQ_FN Words gq_vpmaddwd(Words sums, Words b, Words a) {
  return gq_pinned(sums + Words(__builtin_ia32_pmaddwd256(Shorts(b), Shorts(a))));
}
#else
#define gq_vpmaddubsw gq_plain_dot<int16_t, uint8_t, int8_t>
#define gq_vpmaddwd gq_plain_dot<int32_t, int16_t, int16_t>
#endif

GQ_FN Words gq_lane_add_halves(Words sums, Words halves) { return gq_vpmaddwd(sums, halves, Words{} + 0x10001u); }

#ifdef GQ_AVX512
GQ_FN Words gq_vpdpbusd(Words sums, Words b, Words a) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(b), "v"(a));
  return sums;
}
#else
#define gq_vpdpbusd gq_plain_dot<int32_t, uint8_t, int8_t>
#endif

GQ_FN Floats gq_vdpbf16ps(Floats sums, Words b, Words a) {
#if defined(GQ_AVX512) && defined(__AVX512BF16__)
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(b), "v"(a));
  return sums;
#else
  return Floats(b << 16) * Floats(a << 16) + (Floats(b & 0xffff0000u) * Floats(a & 0xffff0000u) + sums);
#endif
}

#if defined(GQ_NEON) && defined(__ARM_FEATURE_DOTPROD)
GQ_FN Words gq_sdot(Words sums, Words b, Words a) {
  asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(b), "w"(a));
  return sums;
}
#else
#define gq_sdot gq_plain_dot<int32_t, int8_t, int8_t>
#endif
