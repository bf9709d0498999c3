// Means without doubles. A total is a long integer in units of 2^-149: it is exact, so the order of threads is moot.
//
//   word   0 .. 9            10 .. 19          20      21
//          positive values   negative values   count   flags: 1 for +infinity, 2 for -infinity, both for NaN
#pragma once

enum { GQ_DIGITS = 10, GQ_COUNT = 20, GQ_FLAGS = 21, GQ_TALLY_WORDS = 22 };

GQ_FN uint gq_add_word(device void* totals, int64_t index, uint value) {
  return atomic_fetch_add_explicit(gq_place<atomic_uint>(totals, index), value, memory_order_relaxed);
}

GQ_FN void gq_tally(device void* totals, int64_t slot, float x) {
  int64_t first = slot * GQ_TALLY_WORDS;
  uint bits = gq_as_bits(x), negative = bits >> 31, biased = bits >> 23 & 255, fraction = bits & 0x7fffff;
  gq_add_word(totals, first + GQ_COUNT, 1);
  if (biased == 255) {
    uint flags = fraction ? 3 : 1 + negative;
    atomic_fetch_or_explicit(gq_place<atomic_uint>(totals, first + GQ_FLAGS), flags, memory_order_relaxed);
    return;
  }
  uint shift = biased ? biased - 1 : 0;
  ulong rest = ulong(biased ? fraction | 0x800000 : fraction) << shift % 32;
  for (int64_t digit = first + negative * GQ_DIGITS + shift / 32; rest; ++digit)
    rest = (rest + gq_add_word(totals, digit, uint(rest))) >> 32;
}

GQ_FN float gq_mean(const device void* totals, int64_t slot) {
  int64_t first = slot * GQ_TALLY_WORDS, borrow = 0;
  uint count = gq_ld_global_b32(totals, first + GQ_COUNT), flags = gq_ld_global_b32(totals, first + GQ_FLAGS);
  if (flags || !count) return gq_as_float(flags == 1 ? 0x7f800000u : flags == 2 ? 0xff800000u : 0x7fc00000u);
  uint digits[GQ_DIGITS];
  for (int i = 0; i < GQ_DIGITS; ++i) {
    borrow += int64_t(gq_ld_global_b32(totals, first + i)) - int64_t(gq_ld_global_b32(totals, first + GQ_DIGITS + i));
    digits[i] = uint(borrow);
    borrow >>= 32;
  }
  bool negative = borrow < 0;
  ulong carry = 1;
  for (int i = 0; negative && i < GQ_DIGITS; ++i) {
    carry += ~digits[i];
    digits[i] = uint(carry);
    carry >>= 32;
  }
  // Long division, until the quotient has more bits than float32. Its last bit then says whether any more would follow.
  ulong quotient = 0, rest = 0;
  int left = GQ_DIGITS;
  while (left > 0 && !(quotient >> 32)) {
    rest = rest << 32 | digits[--left];
    quotient = quotient << 32 | rest / count;
    rest %= count;
  }
  for (int i = 0; i < left; ++i) rest |= digits[i];
  if (rest && quotient >> 25) quotient |= 1;
  float size = float(quotient) * gq_power_of_two(16 * left - 75) * gq_power_of_two(16 * left - 74);
  return negative ? -size : size;
}
