// mma.sync and wgmma, with the fragment layouts of the PTX manual. Sums are rounded as in float32, which is kinder
// than the hardware. A wgmma touches its registers and shared memory only when a wait retires it, warp by warp.
#pragma once
#include "arithmetic.h"
#include "warps.h"

namespace ptx {

constexpr int most_k = 32, most_n = 256;

// One warp's product of 16 x K by K x N. Sums of 32 products of bytes are exact in float32 too.
struct Product {
  float a[16][most_k], b[most_k][most_n], sums[16][most_n];
  const float *a_values, *b_values;
  int bits, packed, k, n;
  bool of_integers;

  void start(Type a_type, Type b_type, int columns) {
    a_values = values_of(a_type), b_values = values_of(b_type);
    bits = bits_of(a_type), packed = 32 / bits, k = 256 / bits, n = columns;
    of_integers = a_type == Type::s8;
  }

  b32 code(b32 word, int i) const { return word >> i * bits & ((1u << bits) - 1); }

  void set_a(int lane, int index, b32 word) {
    float* run = &a[lane / 4 + index % 2 * 8][index / 2 * k / 2 + lane % 4 * packed];
    for (int i = 0; i < packed; ++i) run[i] = a_values[code(word, i)];
  }

  // The `index`th of the eight words that make up a column.
  void set_b(int column, int index, b32 word) {
    for (int i = 0; i < packed; ++i) b[index * packed + i][column] = b_values[code(word, i)];
  }

  void multiply() {
    for (int row = 0; row < 16; row += 4)
      for (int first = 0; first < n; first += 8) {
        float tile[4][8] = {};
        for (int i = 0; i < k; ++i)
          for (int r = 0; r < 4; ++r)
            for (int c = 0; c < 8; ++c) tile[r][c] += a[row + r][i] * b[i][first + c];
        for (int r = 0; r < 4; ++r) std::memcpy(&sums[row + r][first], tile[r], sizeof tile[r]);
      }
  }

  b32 added_to(b32 earlier, int lane, int index, int sign = 1) const {
    float sum = sign * sums[lane / 4 + index / 2 % 2 * 8][index / 4 * 8 + lane % 4 * 2 + index % 2];
    return of_integers ? earlier + int(sum) : bit_cast<b32>(bit_cast<float>(earlier) + sum);
  }
};

static Product product;

void mma(Type a_type, Type b_type, Vector d, Vector a, Vector b, Vector c) {
  expect_length(d, 4), expect_length(a, 4), expect_length(b, 2), expect_length(c, 4);
  struct Operands { Type a_type, b_type; b32 *const *d, *const *a, *const *b, *const *c; };
  Operands mine = {a_type, b_type, d.begin(), a.begin(), b.begin(), c.begin()};
  meet({"mma.sync"}, ~0u, &mine, [](void* const* all, b32 lanes) {
    expect_whole_warp(lanes, "mma.sync");
    product.start(of_lane<Operands>(all, 0).a_type, of_lane<Operands>(all, 0).b_type, 8);
    for (int lane = 0; lane < 32; ++lane) {
      const Operands& each = of_lane<Operands>(all, lane);
      for (int i = 0; i < 4; ++i) product.set_a(lane, i, *each.a[i]);
      for (int i = 0; i < 2; ++i) product.set_b(lane / 4, 4 * i + lane % 4, *each.b[i]);
    }
    product.multiply();
    for (int lane = 0; lane < 32; ++lane) {
      const Operands& each = of_lane<Operands>(all, lane);
      b32 results[4];
      for (int i = 0; i < 4; ++i) results[i] = product.added_to(*each.c[i], lane, i);
      for (int i = 0; i < 4; ++i) *each.d[i] = results[i];
    }
  });
}

struct Wgmma {
  int n, sign;
  Type a_type, b_type;
  b64 descriptor;
  bool accumulates;
  size_t group;
  b32 *a[4], *d[most_n / 2];
};

struct ThreadWgmmas {
  std::vector<Wgmma> in_flight;
  size_t issued, committed_groups;
};

static ThreadWgmmas thread_wgmmas[fibers::most];

static void reset_tensor_cores() {
  for (ThreadWgmmas& thread : thread_wgmmas) thread.in_flight.clear(), thread.issued = thread.committed_groups = 0;
}

static void check_warpgroups_agree() {
  for (int thread = 0; thread < (launch.threads + 127) / 128 * 128; ++thread)
    if (thread_wgmmas[thread].issued != thread_wgmmas[thread & -128].issued)
      fail("threads %d and %d are of one warpgroup, but ran wgmma %zu and %zu times", thread & -128, thread,
           thread_wgmmas[thread & -128].issued, thread_wgmmas[thread].issued);
}

void wgmma(int n, Type a_type, Type b_type, Vector d, Vector a, b64 descriptor, bool scale_d, int scale_a, int scale_b,
           int transpose_b) {
  expect_length(d, n / 2), expect_length(a, 4);
  if (std::abs(scale_a) != 1 || std::abs(scale_b) != 1) fail("wgmma scales its operands only by 1 or -1");
  if (transpose_b || descriptor >> 62 != 1 || descriptor >> 49 & 7)
    fail("wgmma has a model only for a K-major operand with the 128-byte swizzle and no base offset");
  ThreadWgmmas& thread = thread_wgmmas[fibers::current];
  thread.in_flight.push_back({n, scale_a * scale_b, a_type, b_type, descriptor, scale_d, thread.committed_groups});
  std::copy(a.begin(), a.end(), thread.in_flight.back().a);
  std::copy(d.begin(), d.end(), thread.in_flight.back().d);
  ++thread.issued;
}

void wgmma_commit_group() { ++thread_wgmmas[fibers::current].committed_groups; }

static void read_described_matrix(b64 descriptor, int n) {
  b32 start = (descriptor & 0x3fff) << 4, stride = (descriptor >> 32 & 0x3fff) << 4;
  for (int column = 0; column < n; ++column)
    for (int half = 0; half < 2; ++half) {
      b32 words[4];
      std::memcpy(words, shared(swizzled(start + column / 8 * stride + column % 8 * 128 + half * 16), 16, 16), 16);
      for (int i = 0; i < 4; ++i) product.set_b(column, 4 * half + i, words[i]);
    }
}

static void retire(const ThreadWgmmas* lanes, size_t position) {
  const Wgmma& first = lanes[0].in_flight[position];
  product.start(first.a_type, first.b_type, first.n);
  for (int lane = 0; lane < 32; ++lane) {
    const Wgmma* each = position < lanes[lane].in_flight.size() ? &lanes[lane].in_flight[position] : nullptr;
    if (!each || each->n != first.n || each->descriptor != first.descriptor || each->accumulates != first.accumulates)
      fail("lanes 0 and %d disagree on a wgmma: its shape, descriptor and predicate must be the same", lane);
    for (int i = 0; i < 4; ++i) product.set_a(lane, i, *each->a[i]);
  }
  read_described_matrix(first.descriptor, first.n);
  product.multiply();
  for (int lane = 0; lane < 32; ++lane) {
    b32* const* d = lanes[lane].in_flight[position].d;
    for (int i = 0; i < first.n / 2; ++i) *d[i] = product.added_to(first.accumulates ? *d[i] : 0, lane, i, first.sign);
  }
}

void wgmma_wait_group(b32 pending) {
  meet({"wgmma.wait_group"}, ~0u, &pending, [](void* const* all, b32 running) {
    expect_whole_warp(running, "wgmma.wait_group");
    ThreadWgmmas* lanes = thread_wgmmas + 32 * warp_index();
    size_t retired = 0;
    for (const Wgmma& oldest : lanes[0].in_flight)
      if (oldest.group + of_lane<b32>(all, 0) < lanes[0].committed_groups) retire(lanes, retired++);
    for (int lane = 0; lane < 32; ++lane) {
      std::vector<Wgmma>& in_flight = lanes[lane].in_flight;
      in_flight.erase(in_flight.begin(), in_flight.begin() + retired);
    }
  });
}

}  // namespace ptx
