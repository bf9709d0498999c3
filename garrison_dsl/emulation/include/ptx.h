// Models of PTX instructions. Registers are raw bits. Parameters that come from the opcode go first, then the
// operands in the manual's order.
#pragma once
#include <stdint.h>

#include <initializer_list>

#define GQ_EMULATOR ptx

namespace ptx {

using b16 = uint16_t;
using b32 = uint32_t;
using b64 = uint64_t;
using b128 = unsigned __int128;
using Vector = std::initializer_list<b32*>;

enum class Type { f16, bf16, e4m3, e5m2, e2m3, e3m2, e2m1, s8, ue4m3, ue8m0 };
enum class Kind { f16, f8f6f4, i8, mxf8f6f4, mxf4, mxf4nvf4 };
enum class Shuffle { idx, up, down, bfly };

// Which bytes of a register of block scales count, and which of every four lanes hand theirs in.
struct Selector { b32 byte, thread; };

template <class To, class From> inline To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From), "the operand's size does not match its constraint");
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

// The variable itself, since wgmma uses its registers after the statement has ended.
template <class Bits, class Variable> inline Bits& in_place(const Variable& variable) {
  static_assert(sizeof(Bits) == sizeof(Variable), "the operand's size does not match its constraint");
  return *(Bits*)&variable;
}
template <class Bits, class Variable> void in_place(const Variable&&) = delete;

[[noreturn]] void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));
void read_argument(void* to, int position, int bytes);
unsigned thread_index();
unsigned block_index();
unsigned thread_count();
unsigned block_count();

// Arithmetic
void cvt_widen(Type from, b32& d, b16 a);
void cvt_widen_pair(Type from, b32& d, b16 a);
void cvt_narrow(Type to, b16& d, b32 a);
void cvt_pair(Type to, b32& d, b32 a, b32 b);
void cvt_saturated_pair(Type to, b16& d, b32 a, b32 b);
void max_nan(b32& d, b32 a, b32 b);
void min_nan(b32& d, b32 a, b32 b);
void lop3(b32& d, b32 a, b32 b, b32 c, b32 table);
void prmt(b32& d, b32 a, b32 b, b32 selector);
void fma_pair(Type type, b32& d, b32 a, b32 b, b32 c);
inline void dp4a(b32& d, b32 a, b32 b, b32 c) {
  for (d = c; a; a >>= 8, b >>= 8) d += (a & 255) * (b & 255);
}
inline void mov(b32& d, b32 a) { d = a; }
inline void mov(b32& d, b16* const (&halves)[2]) { d = *halves[0] | b32(*halves[1]) << 16; }
inline void mov(b16* const (&halves)[2], b32 a) { *halves[0] = b16(a), *halves[1] = b16(a >> 16); }
inline void mov(b128& d, b64* const (&halves)[2]) { d = *halves[0] | b128(*halves[1]) << 64; }
inline void mov(b64* const (&halves)[2], b128 a) { *halves[0] = b64(a), *halves[1] = b64(a >> 64); }
inline void setp(bool when_equal, bool& p, b32 a, b32 b) { p = (a == b) == when_equal; }
inline void elect(b64&, bool& p, b32) { p = thread_index() % 32 == 0; }
inline void selp(b32& d, b32 a, b32 b, bool p) { d = p ? a : b; }
template <class... Operands> inline void no_effect(Operands...) {}

// Memory
void griddepcontrol_wait();
unsigned char* shared_memory();
b32 shared_address(const void* pointer);
void ld_shared(int bytes, b32& d, b32 address);
void ld_shared(int bytes, b16& d, b32 address);
void st_shared(int bytes, b32 address, b32 a);
void ld_shared_vector(int count, Vector d, b32 address);
void st_shared_vector(int count, b32 address, Vector a);
void ld_global(b32& d, b64 address);
void ld_global_polling(b128& d, b64 address);
void st_global_packet(b64 address, b128 a);
void st_global(b64 address, b32 a);
void ld_global_vector(int count, Vector d, b64 address);
void st_global_vector(int count, b64 address, Vector a);
void add_in_shared(b32 address, b32 b);

// Warps and named barriers
void sync_warp(b32 mask);
b32 shuffle(Shuffle mode, b32 mask, b32 value, int operand, int width);
b32 ballot(b32 mask, bool holds);
void movmatrix(b32& d, b32 a);
void ldmatrix(int count, bool transposed, Vector d, b32 address);
void ldmatrix_b4x16_p64(int count, Vector d, b32 address);
void stmatrix(int count, b32 address, Vector a);
void bar_sync(b32 barrier);
void bar_sync(b32 barrier, b32 threads);

// mbarriers and asynchronous copies
void mbarrier_init(b32 address, b32 count);
void mbarrier_arrive(b64& state, b32 address);
void mbarrier_expect_tx(b32 address, b32 bytes);
void mbarrier_arrive_expect_tx(b64& state, b32 address, b32 bytes);
void mbarrier_test_parity(bool& done, b32 address, b32 parity);
void cp_async(b32 to, b64 from, b32 bytes);
void cp_async(b32 to, b64 from, b32 bytes, b32 source_bytes);
void cp_async_arrive_noinc(b32 barrier);
void cp_async_commit_group();
void cp_async_wait_group(b32 pending);
void cp_async_wait_all();
void cp_async_bulk(b32 to, b64 from, b32 bytes, b32 barrier, b64 cache_policy = 0);
void cp_async_bulk_tensor(b32 to, b64 map, Vector coordinates, b32 barrier, b64 cache_policy = 0);
void cp_async_bulk_tensor_store(b64 map, Vector coordinates, b32 from);
void cp_async_bulk_prefetch(b64 from, b32 bytes, b64 cache_policy);
inline void cp_async_bulk_prefetch_tensor(b64, Vector) {}
void cp_async_bulk_commit_group();
void cp_async_bulk_wait_group(b32 pending);

// Clusters
void mapa(b32& d, b32 address, b32 rank);
void barrier_cluster_wait();
void mbarrier_arrive_cluster(b64& sink, b32 address);
void cp_async_bulk_multicast(b32 to, b64 from, b32 bytes, b32 barrier, b16 ranks);
void cp_async_bulk_tensor_multicast(b32 to, b64 map, Vector coordinates, b32 barrier, b16 ranks);

// Tensor cores
void mma(Type a_type, Type b_type, Vector d, Vector a, Vector b, Vector c);
void mma_scaled(int k, int scale_count, Type a_type, Type b_type, Type scale_type, Vector d, Vector a, Vector b,
                Vector c, Vector a_scales, Selector a_selector, Vector b_scales, Selector b_selector);
void wgmma(int n, Type a_type, Type b_type, Vector d, Vector a, b64 descriptor, bool scale_d, int scale_a = 1,
           int scale_b = 1, int transpose_b = 0);
void wgmma(int n, Type a_type, Type b_type, Vector d, b64 a, b64 b, bool scale_d, int scale_a = 1, int scale_b = 1,
           int transpose_a = 0, int transpose_b = 0);
void wgmma_commit_group();
void wgmma_wait_group(b32 pending);

// Tensor memory. `ctas` is the N of `.cta_group::N`.
void tcgen05_alloc(int ctas, b32 to, b32 count);
void tcgen05_dealloc(int ctas, b32 address, b32 count);
void tcgen05_relinquish(int ctas);
void tcgen05_fence_before();
void tcgen05_fence_after();
void tcgen05_mma(int ctas, Kind kind, b32 d, b64 a, b64 b, b32 descriptor, bool accumulates);
void tcgen05_mma(int ctas, Kind kind, int scale_count, b32 d, b64 a, b64 b, b32 descriptor, b32 a_scales, b32 b_scales,
                 bool accumulates);
void tcgen05_cp(int ctas, b32 to, b64 from);
void tcgen05_commit(int ctas, b32 barrier);
void tcgen05_commit(int ctas, b32 barrier, b16 ranks);
void tcgen05_ld(int repeats, Vector d, b32 address);
void tcgen05_wait_ld();

}  // namespace ptx
