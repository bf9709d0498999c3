// Tensors are read and written as raw bits, whatever their semantic type.
// An index counts in units of the access. Every tensor starts on a 16-byte boundary.
#pragma once

#define GQ_ACCESS(bits, Value) \
  GQ_FN Value gq_ld_global_b##bits(const void* tensor, int64_t index) { \
    return static_cast<const uint##bits##_t*>(__builtin_assume_aligned(tensor, 16))[index]; \
  } \
  GQ_FN void gq_st_global_b##bits(void* tensor, int64_t index, Value value) { \
    static_cast<uint##bits##_t*>(__builtin_assume_aligned(tensor, 16))[index] = value; \
  }
GQ_ACCESS(8, int)
GQ_ACCESS(16, int)
GQ_ACCESS(32, uint)
GQ_ACCESS(64, int64_t)

GQ_FN float gq_mean(const void* totals, int64_t slot) {
  const double* pair = static_cast<const double*>(totals) + 2 * slot;
  return float(pair[0] / pair[1]);
}
