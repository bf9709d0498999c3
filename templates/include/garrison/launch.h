// The host side of a kernel's library. It needs tvm-ffi's C interface and, for CUDA, the driver at run time.
#pragma once
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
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

// The few driver calls are declared where they are used, so that no CUDA header is needed.
static void* gq_driver() {
  static void* library = dlopen("libcuda.so.1", RTLD_NOW);
  static void* driver = library && dlsym(library, "cuLibraryLoadData") ? library : nullptr;  // new in CUDA 12
  return driver;
}

template <class Function> static Function gq_find(const char* name) {
  return reinterpret_cast<Function>(dlsym(gq_driver(), name));
}

// Returns 0, or -1 after raising the driver's error.
static int gq_check(int status) {
  if (!status) return 0;
  const char* text = nullptr;
  gq_find<int (*)(int, const char**)>("cuGetErrorString")(status, &text);
  char message[256];
  snprintf(message, sizeof message, "CUDA driver error %d: %s", status, text ? text : "unknown error");
  return gq_fail(message);
}

constexpr int kGqDevices = 64;

// Makes a context of the device current until gq_leave_device. Work on the null stream goes to the current context,
// so one that the caller chose for this device stays: a green context, for one, confines the work to its own SMs.
static int gq_enter_device(int device, bool* switched) {
  *switched = false;
  if (!gq_driver()) return gq_fail("no NVIDIA driver (libcuda.so.1) of version 525 or later was found");
  if (device < 0 || device >= kGqDevices) return gq_fail("the device's index is too high");
  static const auto current_device = gq_find<int (*)(int*)>("cuCtxGetDevice");
  int current;
  if (!current_device(&current) && current == device) return 0;
  static void* primary_contexts[kGqDevices];
  void* context = __atomic_load_n(&primary_contexts[device], __ATOMIC_ACQUIRE);
  if (!context) {
    if (gq_check(gq_find<int (*)(void**, int)>("cuDevicePrimaryCtxRetain")(&context, device))) return -1;
    __atomic_store_n(&primary_contexts[device], context, __ATOMIC_RELEASE);
  }
  if (gq_check(gq_find<int (*)(void*)>("cuCtxPushCurrent_v2")(context))) return -1;
  *switched = true;
  return 0;
}

static void gq_leave_device(bool switched) {
  void* context;
  if (switched) gq_find<int (*)(void**)>("cuCtxPopCurrent_v2")(&context);
}

// Graphs can hold such launches from CUDA 12.3 on.
static bool gq_allows_dependent_launch() {
  static const bool allows = [] {
    const char* setting = getenv("GARRISON_DEPENDENT_LAUNCH");
    int version = 0;
    gq_find<int (*)(int*)>("cuDriverGetVersion")(&version);
    return version >= 12030 && !(setting && *setting == '0');
  }();
  return allows;
}

// The shared memory that keeps an SM from taking more than its share of the CTAs. A dependent launch starts as SMs fall
// free, so the first of those would otherwise take all that fit, and the last none.
static int gq_claimed_bytes(int needed, int of_an_sm, int ctas, int sms) {
  int claimed = of_an_sm / ((ctas > 1 ? ctas - 1 : 0) / sms + 2);
  return needed > claimed ? needed : claimed;
}

// One kernel, in any context of any device.
class GqKernel {
 public:
  GqKernel(const void* image, const char* entry) {
    void* library = nullptr;
    if (!gq_driver()) return;
    launch_ = gq_find<Launch>("cuLaunchKernelEx");
    encode_ = gq_find<Encode>("cuTensorMapEncodeTiled");
    using Load = int (*)(void**, const void*, void*, void*, unsigned, void*, void*, unsigned);
    status_ = gq_find<Load>("cuLibraryLoadData")(&library, image, nullptr, nullptr, 0, nullptr, nullptr, 0);
    if (!status_) status_ = gq_find<int (*)(void**, void*, const char*)>("cuLibraryGetKernel")(&kernel_, library, entry);
  }

  // Encodes a tensor map: TMA reads the matrix in boxes of 64 or 128 bytes by `box_rows`, swizzled, with zeros outside it.
  int describe(GqTensorMap* map, void* data, int type, uint64_t rows, uint64_t columns, unsigned element_bytes,
               uint64_t row_bytes, unsigned box_rows, unsigned box_bytes) {
    const uint64_t shape[] = {columns, rows};
    const unsigned box[] = {box_bytes / element_bytes, box_rows}, steps[] = {1, 1};
    const int no_interleave = 0, swizzle = box_bytes / 64 + 1, promote128 = 2, zero_fill = 0;
    return gq_check(encode_(map, type, 2, data, shape, &row_bytes, box, steps, no_interleave, swizzle,
                            promote128, zero_fill));
  }

  // Lets the kernel use its shared memory on the device, and makes the device current until `leave`.
  int enter(int device, int shared_bytes, bool* switched) {
    if (gq_check(status_) || gq_enter_device(device, switched)) return -1;
    if (__atomic_load_n(&has_shared_memory_[device], __ATOMIC_ACQUIRE)) return 0;
    const int max_dynamic_shared = 8;
    using Set = int (*)(int, int, void*, int);
    if (gq_check(gq_find<Set>("cuKernelSetAttribute")(max_dynamic_shared, shared_bytes, kernel_, device)))
      return leave(*switched), -1;
    __atomic_store_n(&has_shared_memory_[device], true, __ATOMIC_RELEASE);
    return 0;
  }

  void leave(bool switched) { gq_leave_device(switched); }

  int launch(int device, unsigned ctas, unsigned cluster, unsigned threads, unsigned shared_bytes, bool is_dependent,
             void** parameters) {
    const int cluster_dimension = 4, programmatic_stream_serialization = 6;
    Attribute attributes[2];
    unsigned count = 0;
    if (cluster > 1) attributes[count++] = {cluster_dimension, {cluster, 1, 1}};
    if (is_dependent && gq_allows_dependent_launch()) attributes[count++] = {programmatic_stream_serialization, {1}};
    const Config config = {{ctas, 1, 1}, {threads, 1, 1}, shared_bytes, TVMFFIEnvGetStream(kDLCUDA, device), attributes, count};
    return gq_check(launch_(&config, kernel_, parameters, nullptr));
  }

 private:
  // As cuda.h lays out CUlaunchAttribute and CUlaunchConfig.
  struct Attribute {
    int id;
    alignas(8) unsigned value[16];
  };
  struct Config {
    unsigned grid[3], block[3], shared_bytes;
    void* stream;
    const Attribute* attributes;
    unsigned attribute_count;
  };
  using Launch = int (*)(const Config*, void*, void**, void**);
  using Encode = int (*)(void*, int, unsigned, void*, const uint64_t*, const uint64_t*, const unsigned*, const unsigned*, int,
                         int, int, int);

  void* kernel_ = nullptr;
  bool has_shared_memory_[kGqDevices] = {};
  int status_ = 0;
  Launch launch_ = nullptr;
  Encode encode_ = nullptr;
};
