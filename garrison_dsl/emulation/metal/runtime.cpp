// The part of the Metal emulator that all kernels share. Threadgroups run one after another.
#include "runtime.h"

#include <cfenv>
#include <cstdarg>
#include <cstring>

#include "../runtime/traps.h"

namespace emulated {

// shader.py holds the same two structures.
struct Buffer {
  const char* name;
  void* start;
  int64_t bytes;
};

struct Launch {
  void (*thread)(void** buffers);
  const Buffer* buffers;
  int64_t buffer_count, blocks, threads, reverse;
};

struct Simdgroup {
  Offer offers[2][32];  // by turns, since a lane can reach the next meeting while others still read the last
  int meetings, arrived;
  const char* what;
  unsigned long uniform;
};

struct Allocation {
  const char* name;
  char* start;
  long bytes;
};

constexpr long threadgroup_bytes = 32 << 10;
constexpr double seconds_per_block = 30;

static Launch launch;
static std::vector<void*> starts;
static unsigned block;
static Simdgroup simdgroups[fibers::most / 32];
static fibers::Queue at_barrier;
static int64_t arrived_at_barrier;
alignas(16) static char memory[threadgroup_bytes];
static std::vector<Allocation> allocations;

[[noreturn]] static void fail(const char* format, ...) {
  char message[1024];
  va_list values;
  va_start(values, format);
  std::vsnprintf(message, sizeof message, format, values);
  va_end(values);
  fibers::abandon(message);
}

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
  unsigned long bytes = (7 * pitch + 8) * sizeof(float);
  for (const Allocation& each : allocations) {
    unsigned long offset = corner - reinterpret_cast<unsigned long>(each.start);
    if (offset < each.bytes && offset + bytes <= each.bytes) return void(meet(what, corner ^ pitch << 48, {}));
  }
  fail("the matrix of a %s is outside every threadgroup array", what);
}

void check_element(const void* start, long index, long bytes, bool is_atomic) {
  const Buffer* named = nullptr;
  for (const Buffer* each = launch.buffers; each < launch.buffers + launch.buffer_count; ++each) {
    if (each->start != start) continue;
    if (index >= 0 && index < (each->bytes + is_atomic * (bytes - 1)) / bytes) return;
    named = each;
  }
  if (!named) fail("an access starts from no buffer");
  fail("an access of %ld bytes at byte %ld of '%s' is outside its %ld bytes", bytes, index * bytes, named->name,
       long(named->bytes));
}

void* threadgroup_memory(const char* name, long bytes) {
  char* start = memory;
  for (const Allocation& each : allocations) {
    if (each.name == name) return each.start;
    start = each.start + each.bytes;
  }
  if (start + bytes > memory + threadgroup_bytes) fail("'%s' overflows threadgroup memory", name);
  allocations.push_back({name, start, bytes});
  return std::memset(start, 0xff, bytes);  // NaN
}

void fail_index(const char* name, long index, long length) {
  fail("element %ld of '%s' is outside its %ld elements", index, name, length);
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
    allocations.clear();
    fibers::run_block(launch.threads, launch.reverse, [] { launch.thread(starts.data()); }, [] { return false; });
  }
}

}  // namespace emulated

// Null, or what went wrong in `failed_block`.
extern "C" const char* garrison_emulate_metal(const emulated::Launch* launch, int64_t* failed_block) {
  emulated::launch = *launch;
  emulated::starts.clear();
  for (int i = 0; i < launch->buffer_count; ++i) emulated::starts.push_back(launch->buffers[i].start);
  fibers::Traps traps(emulated::seconds_per_block);
  std::fenv_t callers;
  std::fegetenv(&callers);
  emulated::flush_subnormals();
  const char* failure = fibers::attempt(emulated::run_grid);
  std::fesetenv(&callers);
  *failed_block = emulated::block;
  return failure;
}
