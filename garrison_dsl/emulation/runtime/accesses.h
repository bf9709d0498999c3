// Checked access to shared and global memory.
#pragma once
#include <algorithm>
#include <cstring>

#include "launch.h"

namespace ptx {

// As on the hardware, the first kilobyte is the system's, so an offset that lacks the base is no valid address.
constexpr b32 shared_base = 1024, shared_capacity = 256 << 10, shared_margin = 4096;
constexpr int poison = 0xff;  // NaN in every float type
constexpr int most_polls = 100000;

alignas(1024) static unsigned char shared_space[shared_base + shared_capacity + shared_margin];
static int polls[fibers::most];
static size_t barrier_waits[fibers::most];  // tcgen05 wants a fence after the latest one

static void reset_memory() {
  if (launch.shared_bytes > shared_capacity)
    fail("%lld bytes of shared memory fit no GPU", (long long)launch.shared_bytes);
  std::memset(shared_space, poison, shared_base + launch.shared_bytes + shared_margin);
  std::fill_n(polls, launch.threads, 0);
  std::fill_n(barrier_waits, launch.threads, 0);
}

// Plain C can reach shared memory too, unchecked. Its near misses show here.
static void check_shared_margins() {
  auto untouched = [](const unsigned char* from, int bytes) { return std::count(from, from + bytes, poison) == bytes; };
  if (!untouched(shared_space, shared_base) || !untouched(shared_memory() + launch.shared_bytes, shared_margin))
    fail("a plain store went outside the block's %lld bytes of shared memory", (long long)launch.shared_bytes);
}

unsigned char* shared_memory() { return shared_space + shared_base; }
b32 shared_address(const void* pointer) { return static_cast<const unsigned char*>(pointer) - shared_space; }
static int shared_offset(b32 address) { return int(address - shared_base); }

static unsigned char* shared(b32 address, b32 bytes, b32 alignment) {
  if (address < shared_base || b64(address) + bytes > b64(shared_base + launch.shared_bytes))
    fail("an access of %u bytes at offset %d is outside the block's %lld bytes of shared memory", bytes,
         shared_offset(address), (long long)launch.shared_bytes);
  if (address & (alignment - 1))
    fail("misaligned access: offset %d of shared memory is no multiple of %u", shared_offset(address), alignment);
  return shared_space + address;
}

static bool holds(const Tensor& tensor, b64 address, b64 bytes) {
  return address - tensor.start <= tensor.bytes && bytes <= tensor.bytes - (address - tensor.start);
}

static const Tensor& nearest_tensor(b64 address) {
  if (!launch.tensor_count) fail("a global access is outside every tensor, for none was passed");
  auto distance = [&](const Tensor& tensor) {
    return address < tensor.start ? tensor.start - address : address - std::min(address, tensor.start + tensor.bytes);
  };
  return *std::min_element(launch.tensors, launch.tensors + launch.tensor_count,
                           [&](const Tensor& a, const Tensor& b) { return distance(a) < distance(b); });
}

[[noreturn]] static void fail_outside(const Tensor& tensor, b64 address, b64 bytes) {
  fail("an access of %llu bytes at byte %lld of '%s' is outside its %llu bytes", (unsigned long long)bytes,
       (long long)(address - tensor.start), tensor.name, (unsigned long long)tensor.bytes);
}

static void check_alignment(b64 address, b64 alignment) {
  if (!(address & (alignment - 1))) return;
  const Tensor& tensor = nearest_tensor(address);
  fail("misaligned access: byte %lld of '%s' is no multiple of %d", (long long)(address - tensor.start), tensor.name,
       int(alignment));
}

void* global(b64 address, b64 bytes, b64 alignment) {
  check_alignment(address, alignment);
  for (int i = 0; i < launch.tensor_count; ++i)
    if (holds(launch.tensors[i], address, bytes)) return reinterpret_cast<void*>(address);
  fail_outside(nearest_tensor(address), address, bytes);
}

// A word of which only the first byte need belong to a tensor.
void* global_last_word(b64 address) { return global(address, 1, 4); }

// Stricter than `global`: straying from one tensor into another is caught too.
void check_element(const void* tensor, int64_t index, int bytes) {
  b64 start = b64(tensor), address = start + b64(index) * bytes;
  const Tensor* named = nullptr;
  for (const Tensor* each = launch.tensors; each < launch.tensors + launch.tensor_count; ++each) {
    if (each->start != start) continue;
    if (holds(*each, address, bytes)) return;
    named = each;
  }
  if (named) fail_outside(*named, address, bytes);
  check_alignment(start, 16);
  global(address, bytes, bytes);
}

static void load(Vector registers, int count, const void* from) {
  expect_length(registers, count);
  for (int i = 0; i < count; ++i) *registers.begin()[i] = static_cast<const b32*>(from)[i];
}

static void store(void* to, Vector registers, int count) {
  expect_length(registers, count);
  for (int i = 0; i < count; ++i) static_cast<b32*>(to)[i] = *registers.begin()[i];
}

void ld_shared(int bytes, b32& d, b32 address) {
  d = 0;
  std::memcpy(&d, shared(address, bytes, bytes), bytes);
}

void ld_shared(int bytes, b16& d, b32 address) {
  b32 wide;
  ld_shared(bytes, wide, address);
  d = wide;
}

void st_shared(int bytes, b32 address, b32 a) { std::memcpy(shared(address, bytes, bytes), &a, bytes); }
void ld_shared_vector(int count, Vector d, b32 address) { load(d, count, shared(address, 4 * count, 4 * count)); }
void st_shared_vector(int count, b32 address, Vector a) { store(shared(address, 4 * count, 4 * count), a, count); }
void ld_global_vector(int count, Vector d, b64 address) { load(d, count, global(address, 4 * count, 4 * count)); }
void st_global_vector(int count, b64 address, Vector a) { store(global(address, 4 * count, 4 * count), a, count); }
void ld_global(b32& d, b64 address) { ld_global_vector(1, {&d}, address); }
void st_global(b64 address, b32 a) { st_global_vector(1, address, {&a}); }

void st_global_packet(b64 address, b128 a) { *static_cast<b128*>(global(address, 16, 16)) = a; }

void ld_global_polling(b128& d, b64 address) {
  if (++polls[fibers::current] > most_polls)
    fail("deadlock: spinning on '%s', which no earlier block has written", nearest_tensor(address).name);
  fibers::yield();
  d = *static_cast<b128*>(global(address, 16, 16));
}

void add_in_shared(b32 address, b32 b) { *static_cast<b32*>(static_cast<void*>(shared(address, 4, 4))) += b; }

// The 128-byte swizzle: bits 7-9 of an address flip bits 4-6.
static b32 swizzled(b32 address) { return address ^ (address >> 7 & 7) << 4; }

}  // namespace ptx
