// The part of the Metal emulator that all kernels share. Threadgroups run one after another.
#include "runtime.h"

#include <cfenv>
#include <cstring>

#include "../runtime/regions.h"
#include "../runtime/traps.h"

namespace emulated {

using fibers::fail;

// shader.py holds the same structure.
struct Launch {
  void (*thread)();
  const Region* buffers;
  int64_t buffer_count, blocks, threads, reverse;
};

struct Simdgroup {
  Offer offers[2][32];  // by turns, since a lane can reach the next meeting while others still read the last
  int meetings, arrived;
  const char* what;
  unsigned long uniform;
};

constexpr long threadgroup_bytes = 32 << 10;
// Threadgroup arrays lie far apart, so that an index past the end of one does not hit the next.
constexpr long array_spacing = 1031 << 10, most_arrays = 64;
constexpr double seconds_per_block = 30;

static Launch launch;
static unsigned block;
static Simdgroup simdgroups[fibers::most / 32];
static fibers::Queue at_barrier;
static int64_t arrived_at_barrier;
alignas(16) static char memory[most_arrays + 1][array_spacing];

unsigned thread_index() { return fibers::current; }
unsigned block_index() { return block; }
unsigned block_count() { return launch.blocks; }

// Unlike CUDA, Metal does not excuse a thread that has returned.
void barrier() {
  if (++arrived_at_barrier < launch.threads) return at_barrier.wait({"threadgroup_barrier"});
  arrived_at_barrier = 0;
  at_barrier.wake_all();
}

const Offer* meet(const char* what, unsigned long uniform, Offer mine) {
  Simdgroup& group = simdgroups[fibers::current / 32];
  if (!group.arrived) group.what = what, group.uniform = uniform;
  if (group.what != what && std::strcmp(group.what, what)) fail("%s meets other lanes at %s", what, group.what);
  if (group.uniform != uniform) fail("the lanes of a simdgroup disagree on the operands of %s", what);
  Offer* offers = group.offers[group.meetings % 2];
  offers[lane()] = mine;
  if (++group.arrived < 32) {
    fibers::sleep({what});
  } else {
    group.arrived = 0;
    ++group.meetings;
    fibers::wake_lanes(fibers::current / 32, ~0u);
  }
  return offers;
}

void meet_at_matrix(const char* what, unsigned long corner, unsigned long pitch, int origin) {
  if (origin) fail("%s with an origin is not emulated", what);
  meet(what, corner ^ pitch << 48, {});
}

void* buffer(int index) { return reinterpret_cast<void*>(launch.buffers[index].start); }

void* threadgroup_memory(const char* name, long bytes) {
  long count = regions.size() - launch.buffer_count, total = bytes;
  for (auto each = regions.end() - count; each != regions.end(); ++each) {
    if (each->name == name) return reinterpret_cast<void*>(each->start);
    total += each->bytes;
  }
  if (total > threadgroup_bytes || count == most_arrays) fail("%s overflows threadgroup memory", name);
  regions.push_back({name, uint64_t(memory[count + 1]), uint64_t(bytes)});
  return std::memset(memory[count + 1], 0xff, bytes);  // NaN
}

// Metal may treat subnormal operands and results as zero, and Apple's GPUs do.
static void flush_subnormals() {
#if defined(__x86_64__)
  __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);
#elif defined(__aarch64__)
  uint64_t control;
  asm volatile("mrs %0, fpcr" : "=r"(control));
  asm volatile("msr fpcr, %0" : : "r"(control | 1 << 24));
#endif
}

static void run_grid() {
  for (int64_t turn = 0; turn < launch.blocks; ++turn) {
    block = launch.reverse ? launch.blocks - 1 - turn : turn;
    fibers::Traps::note_new_block();
    for (Simdgroup& group : simdgroups) group.arrived = 0;
    arrived_at_barrier = 0;
    at_barrier.clear();
    regions.assign(launch.buffers, launch.buffers + launch.buffer_count);
    fibers::run_block(launch.threads, launch.reverse, launch.thread, [] { return false; });
  }
}

}  // namespace emulated

// Null, or what went wrong in `failed_block`.
extern "C" const char* garrison_emulate_metal(const emulated::Launch* launch, int64_t* failed_block) {
  emulated::launch = *launch;
  fibers::Traps traps(emulated::seconds_per_block);
  std::fenv_t callers;
  std::fegetenv(&callers);
  emulated::flush_subnormals();
  const char* failure = fibers::attempt(emulated::run_grid);
  std::fesetenv(&callers);
  *failed_block = emulated::block;
  return failure;
}
