// What Python passes to the runtime; cuda.py holds the same structures.
#pragma once
#include <cstdarg>
#include <cstring>

#include "ptx.h"
#include "regions.h"

namespace ptx {

// The content of a CUtensorMap, whose boxes are swizzled.
struct TensorMap {
  b64 start;
  int64_t rows, columns, element_bytes, row_bytes, box_rows, box_bytes;
  int64_t pads_fp4;  // its type is .b4x16_p64, whose elements take a byte in a box and half of one in the matrix
};

struct Launch {
  void (*thread)();
  void** arguments;
  const Region* tensors;
  int64_t tensor_count, blocks, cluster, threads, shared_bytes, is_dependent, reverse;
  double seconds_per_block;
};

static Launch launch;
static unsigned block;  // the first of its cluster

// The CTAs of a cluster run together, with their fibers numbered one CTA after another.
constexpr int most_ranks = 2;
static int fiber_count() { return launch.cluster * launch.threads; }
static int own_rank() { return fibers::current / launch.threads; }

void read_argument(void* to, int position, int bytes) { std::memcpy(to, launch.arguments[position], bytes); }
unsigned thread_index() { return fibers::current % launch.threads; }
unsigned block_index() { return block + own_rank(); }
unsigned thread_count() { return launch.threads; }
unsigned block_count() { return launch.blocks; }

static int lane_index() { return fibers::current % 32; }
static int warp_index() { return fibers::current / 32; }
static int warp_count() { return (launch.threads + 31) / 32; }

void fail(const char* format, ...) {
  char message[1024];
  va_list values;
  va_start(values, format);
  std::vsnprintf(message, sizeof message, format, values);
  va_end(values);
  fibers::abandon(message);
}

static void expect_length(Vector registers, int count) {
  if (int(registers.size()) != count) fail("an operand has %zu registers instead of %d", registers.size(), count);
}

}  // namespace ptx
