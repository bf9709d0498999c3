// What an emulated kernel calls in runtime.cpp, and the checked arrays that replace its own.
#pragma once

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

// An atomic word need only start inside its buffer: allocations are padded.
void check_element(const void* buffer, long index, long bytes, bool is_atomic);
void* threadgroup_memory(const char* name, long bytes);
[[noreturn]] void fail_index(const char* name, long index, long length);

template <class T> struct Array {
  const char* name;
  T* items;
  long length;

  T& operator[](long index) const {
    if (index < 0 || index >= length) fail_index(name, index, length);
    return items[index];
  }
};

template <class T> Array<T> threadgroup_array(const char* name, long length) {
  return {name, static_cast<T*>(threadgroup_memory(name, length * sizeof(T))), length};
}

template <class T, long length> Array<T> thread_array(const char* name, T (&items)[length]) {
  __builtin_memset(static_cast<void*>(items), 0xff, sizeof items);  // NaN
  return {name, items, length};
}

}  // namespace emulated
