// Checked access to shared and global memory.
#pragma once
#include <algorithm>
#include <cstring>

#include "launch.h"

namespace ptx {

// As on the hardware, the first kilobyte is the system's, so an offset that lacks the base is no valid address.
constexpr b32 shared_base = 1024, shared_capacity = 256 << 10;
constexpr int poison = 0xff;  // NaN in every float type
constexpr int most_polls = 100000;

// The margins keep a stray pointer into shared memory from reaching memory that the thread may use, such as its stack.
constexpr b32 shared_margin = 16 << 20;
// A CTA's rank in its cluster is in the top byte of its addresses, which puts the same distance between their memories.
alignas(1024) static unsigned char padded_shared_space[(1 + most_ranks) * shared_margin];
static unsigned char* const shared_space = padded_shared_space + shared_margin;
static int polls[fibers::most];
static size_t barrier_waits[fibers::most];  // tcgen05 wants a fence after the latest one
static int running_threads[most_ranks];

static b32 in_rank(b32 address, int rank) { return address % shared_margin + rank * shared_margin; }

static void reset_memory() {
  if (launch.shared_bytes > shared_capacity)
    fail("%lld bytes of shared memory fit no GPU", (long long)launch.shared_bytes);
  regions.assign(launch.tensors, launch.tensors + launch.tensor_count);
  for (int rank = 0; rank < launch.cluster; ++rank) {
    unsigned char* start = shared_space + in_rank(shared_base, rank);
    std::memset(start, poison, launch.shared_bytes);
    regions.push_back({"shared memory", b64(start), b64(launch.shared_bytes)});
    running_threads[rank] = launch.threads;
  }
  std::fill_n(polls, fiber_count(), 0);
  std::fill_n(barrier_waits, fiber_count(), 0);
  std::fill_n(regions_in_use, fiber_count(), launch.is_dependent ? launch.tensor_count : 0);
}

void griddepcontrol_wait() { regions_in_use[fibers::current] = 0; }

unsigned char* shared_memory() { return shared_space + in_rank(shared_base, own_rank()); }
b32 shared_address(const void* pointer) { return static_cast<const unsigned char*>(pointer) - shared_space; }
static int shared_offset(b32 address) { return int(in_rank(address, 0) - shared_base); }

static unsigned char* shared_in_cluster(b32 address, b32 bytes, b32 alignment) {
  int rank = address / shared_margin, offset = shared_offset(address);
  if (rank >= launch.cluster || offset < 0 || b64(offset) + bytes > b64(launch.shared_bytes))
    fail("an access of %u bytes at offset %d is outside the CTA's %lld bytes of shared memory", bytes,
         shared_offset(address), (long long)launch.shared_bytes);
  if (address & (alignment - 1))
    fail("misaligned access: offset %d of shared memory is no multiple of %u", shared_offset(address), alignment);
  if (!running_threads[rank]) fail("offset %d is in the shared memory of a CTA that has ended", offset);
  return shared_space + address;
}

// What is carried out between the threads' turns had its addresses checked when it was issued.
static unsigned char* shared(b32 address, b32 bytes, b32 alignment) {
  unsigned char* place = shared_in_cluster(address, bytes, alignment);
  if (fibers::current >= 0 && address != in_rank(address, own_rank()))
    fail("an instruction for a CTA's own shared memory was given another's, at offset %d", shared_offset(address));
  return place;
}

void mapa(b32& d, b32 address, b32 rank) { d = in_rank(address, rank); }

static void* global(b64 address, b64 bytes, b64 alignment) {
  check_alignment(reinterpret_cast<void*>(address), alignment);
  check_among_first(launch.tensor_count, address, bytes);
  return reinterpret_cast<void*>(address);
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
    fail("deadlock: spinning on %s, which no earlier CTA has written", nearest_region(address).name);
  fibers::yield();
  d = *static_cast<b128*>(global(address, 16, 16));
}

void add_in_shared(b32 address, b32 b) { *static_cast<b32*>(static_cast<void*>(shared(address, 4, 4))) += b; }

// In the 128-byte swizzle, bits 7-9 of an address flip bits 4-6. In the 64-byte one, only the lower two do.
static b32 swizzled(b32 address, b32 width = 128) { return address ^ (address >> 7 & (width / 16 - 1)) << 4; }

}  // namespace ptx
