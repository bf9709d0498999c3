// Number formats and the instructions that work within one thread.
#pragma once
#include <algorithm>
#include <cmath>

#include "ptx.h"

namespace ptx {

struct Format {
  int exponent_bits, mantissa_bits;
  b32 largest;  // the code of the largest finite value
  bool has_infinity;
  int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  b32 sign() const { return 1u << (exponent_bits + mantissa_bits); }
};

static Format format_of(Type type) {
  constexpr Format formats[] = {{5, 10, 0x7bff, true}, {8, 7, 0x7f7f, true}, {4, 3, 0x7e, false}, {5, 2, 0x7b, true},
                                {2, 3, 0x1f, false},   {3, 2, 0x1f, false},  {2, 1, 0x7, false}};
  return formats[int(type)];
}

static int bits_of(Type type) { return type == Type::f16 || type == Type::bf16 ? 16 : 8; }

static float value_of(Type type, b32 code) {
  if (type == Type::s8) return int8_t(code);
  if (type == Type::ue4m3) return value_of(Type::e4m3, code & 0x7f);
  if (type == Type::ue8m0) return code == 0xff ? NAN : std::ldexp(1.f, int(code) - 127);
  Format format = format_of(type);
  b32 magnitude = code & (format.sign() - 1);
  int exponent = std::max(int(magnitude >> format.mantissa_bits), 1);
  int steps = magnitude - ((exponent - 1) << format.mantissa_bits);
  float value = std::ldexp(float(steps), exponent - format.bias() - format.mantissa_bits);
  if (magnitude > format.largest) value = format.has_infinity && magnitude == format.largest + 1 ? INFINITY : NAN;
  return code & format.sign() ? -value : value;
}

// The value of every code.
static const float* values_of(Type type) {
  static float tables[int(Type::ue8m0) + 1][1 << 16];
  float* table = tables[int(type)];
  if (table[1] == 0.f)
    for (int code = (1 << bits_of(type)) - 1; code >= 0; --code) table[code] = value_of(type, code);
  return table;
}

// Nearest, ties to even.
static b32 code_of(Type type, double x, bool saturates = false) {
  Format format = format_of(type);
  if (std::isnan(x)) return format.sign() - 1;
  double magnitude = std::min(std::fabs(x), 0x1p200);
  int exponent = std::max(int(bit_cast<b64>(magnitude) >> 52) - 1023, 1 - format.bias());
  double steps = magnitude * bit_cast<double>(b64(1023 + format.mantissa_bits - exponent) << 52);
  b32 code = ((exponent + format.bias() - 1) << format.mantissa_bits) + b32(std::nearbyint(steps));
  return std::min(code, format.largest + !saturates) | (std::signbit(x) ? format.sign() : 0);
}

// An inexact sum gets an odd last bit, so that rounding it again gives what one rounding would.
static double sum_rounded_to_odd(double a, double b) {
  double sum = a + b, b_part = sum - a;
  double lost = (a - (sum - b_part)) + (b - b_part);
  if (!std::isfinite(sum) || lost == 0 || bit_cast<b64>(sum) & 1) return sum;
  return std::nextafter(sum, lost > 0 ? INFINITY : -INFINITY);
}

void fma_pair(Type type, b32& d, b32 a, b32 b, b32 c) {
  const float* values = values_of(type);
  auto half = [&](int shift) {
    double product = double(values[b16(a >> shift)]) * values[b16(b >> shift)];
    return code_of(type, sum_rounded_to_odd(product, values[b16(c >> shift)])) << shift;
  };
  d = half(0) | half(16);
}

void cvt_widen(Type from, b32& d, b16 a) { d = bit_cast<b32>(values_of(from)[a]); }
void cvt_narrow(Type to, b16& d, b32 a) { d = code_of(to, bit_cast<float>(a)); }

void cvt_widen_pair(Type from, b32& d, b16 a) {
  d = code_of(Type::f16, values_of(from)[a >> 8]) << 16 | code_of(Type::f16, values_of(from)[a & 255]);
}

void cvt_pair(Type to, b32& d, b32 a, b32 b) {
  d = code_of(to, bit_cast<float>(a)) << 16 | code_of(to, bit_cast<float>(b));
}

void cvt_saturated_pair(Type to, b16& d, b32 a, b32 b) {
  d = code_of(to, bit_cast<float>(a), true) << 8 | code_of(to, bit_cast<float>(b), true);
}

// Equal values differ at most in the sign of zero, and +0 counts as the greater.
void max_nan(b32& d, b32 a, b32 b) {
  float x = bit_cast<float>(a), y = bit_cast<float>(b);
  d = std::isunordered(x, y) ? 0x7fffffff : x == y ? a & b : x > y ? a : b;
}

void min_nan(b32& d, b32 a, b32 b) {
  float x = bit_cast<float>(a), y = bit_cast<float>(b);
  d = std::isunordered(x, y) ? 0x7fffffff : x == y ? a | b : x < y ? a : b;
}

void lop3(b32& d, b32 a, b32 b, b32 c, b32 table) {
  d = 0;
  for (int row = 0; row < 8; ++row)
    if (table >> row & 1) d |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
}

void prmt(b32& d, b32 a, b32 b, b32 selector) {
  b64 bytes = b64(b) << 32 | a;
  d = 0;
  for (int i = 0; i < 4; ++i) {
    b32 choice = selector >> 4 * i, byte = bytes >> 8 * (choice & 7) & 255;
    d |= (choice & 8 ? (byte >> 7) * 255 : byte) << 8 * i;
  }
}

}  // namespace ptx
