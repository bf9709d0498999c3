// The host side of a kernel's library. It needs tvm-ffi's C interface and, for CUDA, the driver at run time.
#pragma once
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <tvm/ffi/c_api.h>
#include <tvm/ffi/extra/c_env_api.h>

// An exported library hides its launchers behind its own entry points.
#ifndef GQ_LINKAGE
#define GQ_LINKAGE TVM_FFI_DLL_EXPORT
#endif

static int gq_fail(const char* message) {
  TVMFFIErrorSetRaisedFromCStr("RuntimeError", message);
  return -1;
}

static const DLTensor* gq_tensor(const TVMFFIAny& value) {
  if (value.type_index == kTVMFFIDLTensorPtr) return static_cast<const DLTensor*>(value.v_ptr);
  if (value.type_index != kTVMFFITensor) return nullptr;
  return reinterpret_cast<const DLTensor*>(static_cast<const char*>(value.v_ptr) + sizeof(TVMFFIObject));
}

static void* gq_data(const TVMFFIAny& value) {
  const DLTensor* tensor = gq_tensor(value);
  return static_cast<char*>(tensor->data) + tensor->byte_offset;
}

// `kinds` has a letter for each argument: a tensor, an integer or a float.
static bool gq_arguments_match(const TVMFFIAny* args, int count, const char* kinds) {
  for (int i = 0; i < count; ++i) {
    int wanted = kinds[i] == 'i' ? kTVMFFIInt : kTVMFFIFloat;
    if (!kinds[i] || (kinds[i] == 't' ? !gq_tensor(args[i]) : args[i].type_index != wanted)) return false;
  }
  return !kinds[count];
}

// Converts to whichever pointer type the generated function declares.
struct GqPointer {
  void* address;
  template <class T> operator T*() const { return static_cast<T*>(address); }
};

struct alignas(64) GqTensorMap { uint64_t opaque[16]; };

// One kernel on any number of devices. The few driver calls are declared here, so that no CUDA header is needed.
class GqKernel {
 public:
  GqKernel(const void* image, const char* entry) {
    void* library = nullptr;
    driver_ = dlopen("libcuda.so.1", RTLD_NOW);
    if (!driver_) return;
    launch_ = find<Launch>("cuLaunchKernel");
    encode_ = find<Encode>("cuTensorMapEncodeTiled");
    current_context_ = find<int (*)(void**)>("cuCtxGetCurrent");
    using Load = int (*)(void**, const void*, void*, void*, unsigned, void*, void*, unsigned);
    status_ = find<Load>("cuLibraryLoadData")(&library, image, nullptr, nullptr, 0, nullptr, nullptr, 0);
    if (!status_) status_ = find<int (*)(void**, void*, const char*)>("cuLibraryGetKernel")(&kernel_, library, entry);
  }

  // A matrix that is read in boxes of 128 bytes by `box_rows`, swizzled, with zeros outside it.
  int describe(GqTensorMap* map, void* data, uint64_t rows, uint64_t columns, unsigned element_bytes, uint64_t row_bytes,
               unsigned box_rows) {
    const uint64_t shape[] = {columns, rows};
    const unsigned box[] = {128 / element_bytes, box_rows}, steps[] = {1, 1};
    const int unsigned_type = element_bytes - 1, no_interleave = 0, swizzle128 = 3, promote128 = 2, zero_fill = 0;
    return check(encode_(map, unsigned_type, 2, data, shape, &row_bytes, box, steps, no_interleave, swizzle128, promote128,
                         zero_fill));
  }

  // Makes the device current until `leave`, and lets the kernel use its shared memory there.
  int enter(int device, int shared_bytes, bool* switched) {
    if (!driver_) return gq_fail("the NVIDIA driver (libcuda.so.1) was not found");
    if (check(status_)) return -1;
    if (device < 0 || device >= kDevices) return gq_fail("the device's index is too high");
    void* context = __atomic_load_n(&contexts_[device], __ATOMIC_ACQUIRE);
    if (!context) {
      const int max_dynamic_shared = 8;
      using Set = int (*)(int, int, void*, int);
      if (check(find<int (*)(void**, int)>("cuDevicePrimaryCtxRetain")(&context, device))) return -1;
      if (check(find<Set>("cuKernelSetAttribute")(max_dynamic_shared, shared_bytes, kernel_, device))) return -1;
      __atomic_store_n(&contexts_[device], context, __ATOMIC_RELEASE);
    }
    void* current = nullptr;
    current_context_(&current);
    *switched = current != context;
    return *switched ? check(find<int (*)(void*)>("cuCtxPushCurrent_v2")(context)) : 0;
  }

  void leave(bool switched) {
    void* context;
    if (switched) find<int (*)(void**)>("cuCtxPopCurrent_v2")(&context);
  }

  int launch(int device, unsigned blocks, unsigned threads, unsigned shared_bytes, void** parameters) {
    void* stream = TVMFFIEnvGetStream(kDLCUDA, device);
    return check(launch_(kernel_, blocks, 1, 1, threads, 1, 1, shared_bytes, stream, parameters, nullptr));
  }

 private:
  using Launch = int (*)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**, void**);
  using Encode = int (*)(void*, int, unsigned, void*, const uint64_t*, const uint64_t*, const unsigned*, const unsigned*, int,
                         int, int, int);
  static constexpr int kDevices = 64;

  template <class Function> Function find(const char* name) { return reinterpret_cast<Function>(dlsym(driver_, name)); }

  int check(int status) {
    if (!status) return 0;
    const char* text = "unknown error";
    find<int (*)(int, const char**)>("cuGetErrorString")(status, &text);
    char message[256];
    snprintf(message, sizeof message, "CUDA driver error %d: %s", status, text);
    return gq_fail(message);
  }

  void *driver_ = nullptr, *kernel_ = nullptr, *contexts_[kDevices] = {};
  int status_ = 0;
  int (*current_context_)(void**) = nullptr;
  Launch launch_ = nullptr;
  Encode encode_ = nullptr;
};
