// mbarriers and asynchronous copies. A copy poisons its destination when it is issued, and lands only
// when its thread waits for it, or when no thread can run and one waits at its mbarrier.
#pragma once
#include <map>

#include "accesses.h"

namespace ptx {

// Kept in an mbarrier's own eight bytes, to notice one that was never initialized or has been overwritten.
constexpr b64 barrier_mark = 0x7fc1ba227fc1ba22;
constexpr int barrier_limit = (1 << 20) - 1;

struct Copy {
  unsigned char* to;
  const void* from;
  b32 bytes, source_bytes;

  void land() const {
    if (source_bytes) std::memcpy(to, from, source_bytes);
    std::memset(to + source_bytes, 0, bytes - source_bytes);
  }
};

// What will one day signal an mbarrier: a bulk copy of `bytes`, or else the end of a thread's first `count`
// asynchronous operations, which `finish` carries out.
struct Signal {
  b32 bytes;
  int thread;
  size_t first, count;
  void (*finish)(int thread, size_t count);
  bool is_of_tensor_core;
};

struct Mbarrier {
  int expected, pending, bytes_due;
  b32 phase;
  std::vector<Signal> signals;
  size_t signalled;
  fibers::Queue queue;
};

// A TMA store reads shared memory only when its thread waits for that.
struct Store {
  size_t group;
  std::vector<Copy> chunks;
};

struct ThreadCopies {
  std::vector<Store> stores;
  size_t committed_stores;
  std::vector<Copy> copies;
  std::vector<size_t> group_ends;
  size_t landed;
  bool was_refused;  // by its latest test of an mbarrier

  void land_first(size_t count) {
    while (landed < count) copies[landed++].land();
  }
};

static std::map<b32, Mbarrier> mbarriers;
static std::vector<Copy> bulk_chunks;
static ThreadCopies thread_copies[fibers::most];

static void reset_copies() {
  mbarriers.clear();
  bulk_chunks.clear();
  for (int i = 0; i < fiber_count(); ++i) {
    ThreadCopies& thread = thread_copies[i];
    thread.copies.clear();
    thread.group_ends.clear();
    thread.stores.clear();
    thread.landed = thread.committed_stores = 0;
    thread.was_refused = false;
  }
}

static Mbarrier& mbarrier_at(b32 address) {
  auto found = mbarriers.find(address);
  if (std::memcmp(shared_in_cluster(address, 8, 8), &barrier_mark, 8) || found == mbarriers.end())
    fail("the mbarrier at offset %d is not initialized, or has been overwritten", shared_offset(address));
  return found->second;
}

static void try_next_phase(Mbarrier& barrier) {
  if (barrier.pending || barrier.bytes_due) return;
  barrier.pending = barrier.expected;
  ++barrier.phase;
  barrier.queue.wake_all();
  // Those who were waiting act first, so that a buffer released too early is overwritten.
  if (fibers::current >= 0) fibers::yield();
}

static void arrive(b32 address) {
  Mbarrier& barrier = mbarrier_at(address);
  if (!barrier.pending--)
    fail("the mbarrier at offset %d got more than its %d arrivals in one phase", shared_offset(address),
         barrier.expected);
  try_next_phase(barrier);
}

void mbarrier_init(b32 address, b32 count) {
  if (count < 1 || count > barrier_limit) fail("an mbarrier cannot expect %u arrivals", count);
  std::memcpy(shared(address, 8, 8), &barrier_mark, 8);
  Mbarrier& barrier = mbarriers[address];
  if (!barrier.queue.empty() || barrier.signalled < barrier.signals.size())
    fail("the mbarrier at offset %d is initialized while in use", shared_offset(address));
  barrier = {int(count), int(count)};
}

void mbarrier_arrive(b64& state, b32 address) {
  shared(address, 8, 8);
  state = mbarrier_at(address).phase;
  arrive(address);
}

void mbarrier_arrive_cluster(b64&, b32 address) { arrive(address); }

void mbarrier_expect_tx(b32 address, b32 bytes) {
  Mbarrier& barrier = mbarrier_at(address);
  if (bytes > barrier_limit || (barrier.bytes_due += bytes) > barrier_limit) fail("an mbarrier expects too many bytes");
  try_next_phase(barrier);
}

void mbarrier_arrive_expect_tx(b64& state, b32 address, b32 bytes) {
  mbarrier_expect_tx(address, bytes);
  mbarrier_arrive(state, address);
}

// The first refusal is immediate, for a test may always fail. A thread that asks again sleeps until the phase ends.
void mbarrier_test_parity(bool& done, b32 address, b32 parity) {
  if (parity > 1) fail("the parity of an mbarrier's phase is 0 or 1, not %d", int(parity));
  Mbarrier& barrier = mbarrier_at(address);
  bool& was_refused = thread_copies[fibers::current].was_refused;
  if (barrier.phase % 2 == parity && was_refused)
    barrier.queue.wait({"the mbarrier at offset", shared_offset(address)});
  done = barrier.phase % 2 != parity;
  was_refused = !done;
  ++barrier_waits[fibers::current];
}

static Copy issue(b32 to, b64 from, b32 bytes, b32 source_bytes, b32 alignment) {
  Copy copy = {shared_in_cluster(to, bytes, alignment), nullptr, bytes, source_bytes};
  check_alignment(reinterpret_cast<void*>(from), alignment);
  if (source_bytes) copy.from = global(from, source_bytes, alignment);
  std::memset(copy.to, poison, bytes);
  return copy;
}

void cp_async(b32 to, b64 from, b32 bytes, b32 source_bytes) {
  if ((bytes != 4 && bytes != 8 && bytes != 16) || source_bytes > bytes)
    fail("cp.async cannot fill %u bytes from %u", bytes, source_bytes);
  thread_copies[fibers::current].copies.push_back(issue(to, from, bytes, source_bytes, bytes));
}

void cp_async(b32 to, b64 from, b32 bytes) { cp_async(to, from, bytes, bytes); }

void cp_async_arrive_noinc(b32 barrier) {
  auto land = [](int thread, size_t count) { thread_copies[thread].land_first(count); };
  mbarrier_at(barrier).signals.push_back({0, fibers::current, 0, thread_copies[fibers::current].copies.size(), land});
}

void cp_async_commit_group() {
  ThreadCopies& thread = thread_copies[fibers::current];
  thread.group_ends.push_back(thread.copies.size());
}

void cp_async_wait_group(b32 pending) {
  ThreadCopies& thread = thread_copies[fibers::current];
  if (thread.group_ends.size() > pending) thread.land_first(thread.group_ends.rbegin()[pending]);
}

void cp_async_wait_all() {
  cp_async_commit_group();
  cp_async_wait_group(0);
}

void cp_async_bulk(b32 to, b64 from, b32 bytes, b32 barrier, b64) {
  if (bytes % 16) fail("misaligned access: a bulk copy of %u bytes is no multiple of 16", bytes);
  if (!bytes) return;
  bulk_chunks.push_back(issue(to, from, bytes, bytes, 16));
  mbarrier_at(barrier).signals.push_back({bytes, fibers::current, bulk_chunks.size() - 1, 1});
}

void cp_async_bulk_prefetch(b64 from, b32 bytes, b64) {
  if (from % 16 || bytes % 16) fail("misaligned access: a prefetch of %u bytes", bytes);
  find_among_first(launch.tensor_count, from, bytes);
}

// Visits each 16 bytes of a box: where they lie in shared and in global memory, and how many are inside the matrix.
template <class Visit> static b32 for_each_chunk(b32 box, b64 map_address, Vector coordinates, Visit visit) {
  expect_length(coordinates, 2);
  const TensorMap& map = *reinterpret_cast<const TensorMap*>(map_address);
  int64_t first_byte = int(*coordinates.begin()[0]) * map.element_bytes, first_row = int(*coordinates.begin()[1]);
  if (first_byte % 16) fail("misaligned access: a TMA box starts at byte %lld of its rows", (long long)first_byte);
  if (map.pads_fp4 && first_byte % 128) fail("a box of padded FP4 starts at element %lld", (long long)first_byte);
  b32 bytes = map.box_bytes * map.box_rows, shrink = map.pads_fp4 ? 2 : 1;
  shared_in_cluster(box, bytes, 128);
  for (b32 offset = 0; offset < bytes; offset += 16) {
    int64_t row = first_row + offset / map.box_bytes, byte = first_byte + offset % map.box_bytes;
    bool starts_inside = row >= 0 && row < map.rows && byte >= 0;
    b32 present = starts_inside ? std::clamp<int64_t>(map.columns * map.element_bytes - byte, 0, 16) : 0;
    visit(swizzled(box + offset, map.box_bytes), map.start + row * map.row_bytes + byte / shrink, present / shrink);
  }
  return bytes / shrink;  // an mbarrier does not count padding
}

void cp_async_bulk_tensor(b32 to, b64 map, Vector coordinates, b32 barrier, b64) {
  size_t first = bulk_chunks.size();
  b32 filled = reinterpret_cast<const TensorMap*>(map)->pads_fp4 ? 8 : 16;
  b32 bytes = for_each_chunk(to, map, coordinates, [=](b32 chunk, b64 from, b32 present) {
    std::memset(shared_in_cluster(chunk, 16, 16), poison, 16);
    bulk_chunks.push_back(issue(chunk, from, filled, present, filled));
  });
  mbarrier_at(barrier).signals.push_back({bytes, fibers::current, first, bulk_chunks.size() - first});
}

template <class Visit> static void for_each_rank(b16 ranks, Visit visit) {
  if (ranks >> launch.cluster) fail("a multicast to the CTAs 0x%x of a cluster of %d", ranks, int(launch.cluster));
  for (int rank = 0; rank < launch.cluster; ++rank)
    if (ranks >> rank & 1) visit(rank);
}

void cp_async_bulk_multicast(b32 to, b64 from, b32 bytes, b32 barrier, b16 ranks) {
  for_each_rank(ranks, [&](int rank) { cp_async_bulk(in_rank(to, rank), from, bytes, in_rank(barrier, rank), 0); });
}

void cp_async_bulk_tensor_multicast(b32 to, b64 map, Vector coordinates, b32 barrier, b16 ranks) {
  for_each_rank(ranks, [&](int rank) { cp_async_bulk_tensor(in_rank(to, rank), map, coordinates, in_rank(barrier, rank), 0); });
}

void cp_async_bulk_tensor_store(b64 map, Vector coordinates, b32 from) {
  ThreadCopies& thread = thread_copies[fibers::current];
  thread.stores.push_back({thread.committed_stores});
  for_each_chunk(from, map, coordinates, [&](b32 chunk, b64 to, b32 present) {
    if (!present) return;
    auto* place = static_cast<unsigned char*>(global(to, present, 16));
    thread.stores.back().chunks.push_back({place, shared(chunk, 16, 16), present, present});
  });
}

void cp_async_bulk_commit_group() { ++thread_copies[fibers::current].committed_stores; }

void cp_async_bulk_wait_group(b32 pending) {
  ThreadCopies& thread = thread_copies[fibers::current];
  while (!thread.stores.empty() && thread.stores[0].group + pending < thread.committed_stores) {
    for (const Copy& chunk : thread.stores[0].chunks) chunk.land();
    thread.stores.erase(thread.stores.begin());
  }
}

static void check_no_store_is_left() {
  if (!thread_copies[fibers::current].stores.empty()) fail("the thread ended without waiting for its TMA store");
}

static void deliver(b32 address, Signal signal) {
  if (!signal.bytes) {
    signal.finish(signal.thread, signal.count);
    return arrive(address);
  }
  for (size_t i = 0; i < signal.count; ++i) bulk_chunks[signal.first + i].land();
  Mbarrier& barrier = mbarrier_at(address);
  barrier.bytes_due -= signal.bytes;
  try_next_phase(barrier);
}

// Lands no more than it takes to wake somebody. The tensor core comes last, so that its issuer gets as far ahead of
// those who read its sums as it can.
static bool land_awaited_copies() {
  for (bool tensor_core_too : {false, true})
    for (auto& [address, barrier] : mbarriers)
      while (!barrier.queue.empty() && barrier.signalled < barrier.signals.size()) {
        if (barrier.signals[barrier.signalled].is_of_tensor_core && !tensor_core_too) break;
        deliver(address, barrier.signals[barrier.signalled++]);
        if (barrier.queue.empty()) return true;
      }
  return false;
}

// Such a copy could land in the shared memory of the next CTA.
static void check_no_bulk_copy_is_left() {
  for (auto& [address, barrier] : mbarriers)
    for (size_t i = barrier.signalled; i < barrier.signals.size(); ++i)
      if (barrier.signals[i].bytes)
        fail("the CTA ended without waiting for a bulk copy, at the mbarrier at offset %d", shared_offset(address));
}

}  // namespace ptx
