// What an emulated kernel calls in runtime.cpp.
#pragma once

#define GQ_EMULATOR emulated

namespace emulated {

struct Offer { float values[4]; };

unsigned thread_index();
unsigned block_index();
unsigned block_count();
inline int lane() { return thread_index() % 32; }

void barrier();
// Waits for all 32 lanes, which must agree on `what` and `uniform`, and returns what each of them offers.
const Offer* meet(const char* what, unsigned long uniform, Offer mine);
void meet_at_matrix(const char* what, unsigned long corner, unsigned long pitch, int origin);

void* buffer(int index);
void* threadgroup_memory(const char* name, long bytes);

}  // namespace emulated
