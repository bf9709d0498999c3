// mma.sync and wgmma, with the fragment layouts of the PTX manual. Sums are rounded as in float32, which is kinder
// than the hardware. A wgmma touches its registers and shared memory only when a wait retires it, warp by warp.
#pragma once
#include "product.h"
#include "warps.h"

namespace ptx {

struct MmaOperands {
  int k, scale_count;
  Type a_type, b_type, scale_type;
  Vector d, a, b, c;
  b32 a_scales, b_scales;
  Selector a_selector, b_selector;
};

// Each four lanes share rows g and g + 8, whose scales come from two of them, and column g, whose scales come from one.
static void gather_scales(void* const* all) {
  const MmaOperands& first = of_lane<MmaOperands>(all, 0);
  Selector a = first.a_selector, b = first.b_selector;
  if (a.thread > 1 || b.thread > 3 || (a.byte | b.byte) > 3 || (a.byte | b.byte) % first.scale_count)
    fail("mma.sync has no selectors {%u, %u} and {%u, %u} for %d scales a row", a.byte, a.thread, b.byte, b.thread,
         first.scale_count);
  product.scale_count = first.scale_count;
  for (int row = 0; row < 16; ++row) {
    b32 word = of_lane<MmaOperands>(all, row % 8 * 4 + a.thread * 2 + row / 8).a_scales;
    product.set_scales(product.a_scales[row], first.scale_type, word, a.byte);
  }
  for (int column = 0; column < 8; ++column) {
    b32 word = of_lane<MmaOperands>(all, column * 4 + b.thread).b_scales;
    product.set_scales(product.b_scales[column], first.scale_type, word, b.byte);
  }
}

static void multiply_in_warp(MmaOperands mine) {
  expect_length(mine.d, 4), expect_length(mine.a, 4), expect_length(mine.b, 2), expect_length(mine.c, 4);
  meet({"mma.sync"}, ~0u, &mine, [](void* const* all, b32 lanes) {
    expect_whole_warp(lanes, "mma.sync");
    const MmaOperands& first = of_lane<MmaOperands>(all, 0);
    product.start(first.a_type, first.b_type, 8, first.k);
    for (int lane = 0; lane < 32; ++lane) {
      const MmaOperands& each = of_lane<MmaOperands>(all, lane);
      for (int i = 0; i < 4; ++i) product.set_fragment(lane, i, *each.a.begin()[i]);
      for (int i = 0; i < 2; ++i) product.set_b(lane / 4, 4 * i + lane % 4, *each.b.begin()[i]);
    }
    if (first.scale_count) gather_scales(all);
    product.multiply();
    for (int lane = 0; lane < 32; ++lane) {
      const MmaOperands& each = of_lane<MmaOperands>(all, lane);
      b32 results[4];
      for (int i = 0; i < 4; ++i) results[i] = product.added_to(*each.c.begin()[i], lane, i);
      for (int i = 0; i < 4; ++i) *each.d.begin()[i] = results[i];
    }
  });
}

void mma(Type a_type, Type b_type, Vector d, Vector a, Vector b, Vector c) {
  multiply_in_warp({256 / bits_of(a_type), 0, a_type, b_type, Type::ue8m0, d, a, b, c});
}

void mma_scaled(int k, int scale_count, Type a_type, Type b_type, Type scale_type, Vector d, Vector a, Vector b,
                Vector c, Vector a_scales, Selector a_selector, Vector b_scales, Selector b_selector) {
  expect_length(a_scales, 1), expect_length(b_scales, 1);
  multiply_in_warp({k, scale_count, a_type, b_type, scale_type, d, a, b, c, **a_scales.begin(), **b_scales.begin(),
                    a_selector, b_selector});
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
  product.start(first.a_type, first.b_type, first.n, 256 / bits_of(first.a_type));
  for (int lane = 0; lane < 32; ++lane) {
    const Wgmma* each = position < lanes[lane].in_flight.size() ? &lanes[lane].in_flight[position] : nullptr;
    if (!each || each->n != first.n || each->descriptor != first.descriptor || each->accumulates != first.accumulates)
      fail("lanes 0 and %d disagree on a wgmma: its shape, descriptor and predicate must be the same", lane);
    for (int i = 0; i < 4; ++i) product.set_fragment(lane, i, *each->a[i]);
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
