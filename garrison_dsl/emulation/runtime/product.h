// The arithmetic that all tensor-core instructions share: 16 x K by K x N, where K elements fill eight words.
#pragma once
#include "accesses.h"
#include "arithmetic.h"

namespace ptx {

constexpr int most_k = 64, most_n = 256;

// How one operand's elements lie in a word.
struct Elements {
  const float* values;
  int room, shift;
  b32 padding;

  // In a byte, FP6 is 00xxxxxx and FP4 is 00xxxx00.
  static Elements of(Type type, int room) {
    if (room == 8 && type == Type::e2m1) return {values_of(type), room, 2, 0xc3};
    return {values_of(type), room, 0, type == Type::e2m3 || type == Type::e3m2 ? 0xc0u : 0};
  }

  float at(b32 word, int i) const {
    b32 code = word >> i * room & ((1u << room) - 1);
    if (!(code & padding)) return values[code >> shift];
    // Memory that nobody wrote may be multiplied, so long as nobody uses the result.
    if (code != poison) fail("the byte 0x%02x has stray bits in its padding, 0x%02x", code, padding);
    return NAN;
  }
};

// Sums of 32 products of bytes are exact in float32 too.
struct Product {
  float a[16][most_k], b[most_k][most_n], sums[16][most_n], a_scales[16][4], b_scales[most_n][4];
  Elements a_elements, b_elements;
  int packed, k, n, scale_count;
  bool of_integers;

  void start(Type a_type, Type b_type, int columns, int products) {
    k = products, n = columns, packed = k / 8, scale_count = 0;
    a_elements = Elements::of(a_type, 256 / k), b_elements = Elements::of(b_type, 256 / k);
    of_integers = a_type == Type::s8;
  }

  // The `index`th of the eight words that make up a row or a column.
  void set_a(int row, int index, b32 word) {
    for (int i = 0; i < packed; ++i) a[row][index * packed + i] = a_elements.at(word, i);
  }

  void set_b(int column, int index, b32 word) {
    for (int i = 0; i < packed; ++i) b[index * packed + i][column] = b_elements.at(word, i);
  }

  // The `index`th of a lane's four registers of A.
  void set_fragment(int lane, int index, b32 word) { set_a(lane / 4 + index % 2 * 8, index / 2 * 4 + lane % 4, word); }

  void set_scales(float* scales, Type type, b32 word, int first_byte) const {
    for (int i = 0; i < scale_count; ++i) scales[i] = values_of(type)[word >> 8 * (first_byte + i) & 255];
  }

  void multiply() {
    int groups = std::max(scale_count, 1), group_size = k / groups;
    for (int row = 0; row < 16; row += 4)
      for (int first = 0; first < n; first += 8)
        for (int group = 0; group < groups; ++group) {
          float tile[4][8] = {};
          for (int i = group * group_size; i < (group + 1) * group_size; ++i)
            for (int r = 0; r < 4; ++r)
              for (int c = 0; c < 8; ++c) tile[r][c] += a[row + r][i] * b[i][first + c];
          for (int r = 0; r < 4; ++r) {
            float* to = &sums[row + r][first];
            // In double, since one scale may undo what the other would overflow.
            for (int c = 0; scale_count && c < 8; ++c)
              tile[r][c] =
                  double(tile[r][c]) * a_scales[row + r][group] * b_scales[first + c][group] + (group ? to[c] : 0);
            std::memcpy(to, tile[r], sizeof tile[r]);
          }
        }
  }

  b32 plus(b32 earlier, float sum) const {
    return of_integers ? earlier + int(sum) : bit_cast<b32>(bit_cast<float>(earlier) + sum);
  }

  // The `index`th of a lane's accumulators.
  b32 added_to(b32 earlier, int lane, int index, int sign = 1) const {
    return plus(earlier, sign * sums[lane / 4 + index / 2 % 2 * 8][index / 4 * 8 + lane % 4 * 2 + index % 2]);
  }
};

static Product product;

}  // namespace ptx
