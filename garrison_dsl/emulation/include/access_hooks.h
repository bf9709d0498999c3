// A kernel is compiled with the host compiler's sanitizers, and without their libraries. These are the functions that
// the compiler then calls before each load and store. They are hidden, so that a real sanitizer never meets them.
// GQ_EMULATOR is the namespace of the runtime that they report to. This file includes nothing, for Metal's sake.
#pragma once

#define GQ_UNCHECKED __attribute__((no_sanitize("kernel-address", "address", "alignment", "bounds")))
#define GQ_HOOK extern "C" __attribute__((visibility("hidden"))) GQ_UNCHECKED

namespace GQ_EMULATOR {
void check_access(const void* place, unsigned long bytes);
void check_alignment(const void* place, unsigned long alignment);
unsigned or_word(unsigned* place, unsigned bits);
[[noreturn]] void fail_index(long index, const char* array_type);
}  // namespace GQ_EMULATOR

// The linker's marks for the two ends of the kernel's own library, which holds its constant tables.
extern "C" __attribute__((visibility("hidden"))) const char __ehdr_start[], _end[];

GQ_HOOK void __asan_loadN_noabort(const void* place, unsigned long bytes) {
  if (place < __ehdr_start || place >= _end) GQ_EMULATOR::check_access(place, bytes);
}

GQ_HOOK void __asan_storeN_noabort(const void* place, unsigned long bytes) { GQ_EMULATOR::check_access(place, bytes); }

#define GQ_HOOKS_OF_SIZE(bytes) \
  GQ_HOOK void __asan_load##bytes##_noabort(const void* place) { __asan_loadN_noabort(place, bytes); } \
  GQ_HOOK void __asan_store##bytes##_noabort(const void* place) { __asan_storeN_noabort(place, bytes); }
GQ_HOOKS_OF_SIZE(1)
GQ_HOOKS_OF_SIZE(2)
GQ_HOOKS_OF_SIZE(4)
GQ_HOOKS_OF_SIZE(8)
GQ_HOOKS_OF_SIZE(16)

GQ_HOOK void __asan_handle_no_return() {}

// The compiler leaves these three to the sanitizer's library, so the linker sends them here.
extern "C" void* __real_memmove(void* to, const void* from, unsigned long bytes);
extern "C" void* __real_memset(void* to, int value, unsigned long bytes);

GQ_HOOK void* __wrap_memmove(void* to, const void* from, unsigned long bytes) {
  if (bytes) __asan_loadN_noabort(from, bytes), __asan_storeN_noabort(to, bytes);
  return __real_memmove(to, from, bytes);
}

GQ_HOOK void* __wrap_memcpy(void* to, const void* from, unsigned long bytes) { return __wrap_memmove(to, from, bytes); }

GQ_HOOK void* __wrap_memset(void* to, int value, unsigned long bytes) {
  if (bytes) __asan_storeN_noabort(to, bytes);
  return __real_memset(to, value, bytes);
}

// The records of UndefinedBehaviorSanitizer, which g++ and clang lay out alike.
namespace ubsan {
struct Location { const char* file; unsigned line, column; };
struct Type { unsigned short kind, info; char name[1]; };
struct Mismatch { Location location; const Type* type; unsigned char log2_alignment, kind; };
struct OutOfBounds { Location location; const Type *array, *index; };
}  // namespace ubsan

GQ_HOOK void __ubsan_handle_type_mismatch_v1(void* record, void* place) {
  GQ_EMULATOR::check_alignment(place, 1ul << static_cast<ubsan::Mismatch*>(record)->log2_alignment);
}

GQ_HOOK void __ubsan_handle_out_of_bounds(void* record, void* index) {
  GQ_EMULATOR::fail_index(int(long(index)), static_cast<ubsan::OutOfBounds*>(record)->array->name);
}
