// The memory that a kernel may touch, and the checks that include/access_hooks.h calls.
#pragma once
#include <algorithm>
#include <utility>

#include "fibers.h"

namespace GQ_EMULATOR {

// A tensor, or an array that a CTA shares. accesses.py holds the same structure.
struct Region {
  const char* name;
  uint64_t start, bytes;

  bool holds(uint64_t address, uint64_t count) const {
    return address - start <= bytes && count <= bytes - (address - start);
  }

  uint64_t distance(uint64_t address) const {
    return address < start ? start - address : address - std::min(address, start + bytes);
  }
};

// The launch's tensors come first.
static std::vector<Region> regions;

static const Region& nearest_region(uint64_t address) {
  auto is_nearer = [&](const Region& a, const Region& b) { return a.distance(address) < b.distance(address); };
  return *std::min_element(regions.begin(), regions.end(), is_nearer);
}

// Until a thread of a dependent launch has waited, the launch before it may still use the tensors.
static size_t regions_in_use[fibers::most];

static size_t find_among_first(size_t region_count, uint64_t address, uint64_t bytes) {
  for (size_t i = region_count; i--;)  // backwards, since most accesses are to shared memory
    if (regions[i].holds(address, bytes)) return i;
  const Region& nearest = nearest_region(address);
  if (nearest.holds(address, bytes)) fibers::fail("an instruction for global memory was given %s", nearest.name);
  fibers::fail("an access of %lu bytes at byte %ld of %s is outside its %lu bytes", bytes, address - nearest.start,
               nearest.name, nearest.bytes);
}

static void check_among_first(size_t region_count, uint64_t address, uint64_t bytes) {
  size_t found = find_among_first(region_count, address, bytes);
  if (fibers::current >= 0 && found < regions_in_use[fibers::current])
    fibers::fail("%s is accessed before griddepcontrol.wait", regions[found].name);
}

void check_access(const void* place, unsigned long bytes) {
  if (!fibers::is_on_own_stack(place)) check_among_first(regions.size(), uint64_t(place), bytes);
}

// A GPU keeps a thread's arrays in registers, where they need no alignment.
void check_alignment(const void* place, unsigned long alignment) {
  if (!(uint64_t(place) & (alignment - 1)) || fibers::is_on_own_stack(place)) return;
  const Region& nearest = nearest_region(uint64_t(place));
  fibers::fail("misaligned access: byte %ld of %s is no multiple of %lu", uint64_t(place) - nearest.start, nearest.name,
               alignment);
}

// The last word of a tensor may reach into its allocation's padding, as long as it sets no bit there.
unsigned or_word(unsigned* place, unsigned bits) {
  check_alignment(place, 4);
  check_access(place, 4 - __builtin_clz(bits | 1) / 8);
  return std::exchange(*place, *place | bits);
}

void fail_index(long index, const char* array_type) {
  fibers::fail("the index %ld is outside an array of type %s", index, array_type);
}

}  // namespace GQ_EMULATOR
