// The descriptors of tcgen05, field by field. A setting with no model is an error, and so is a reserved bit.
#pragma once
#include "accesses.h"

namespace ptx {

static b32 field(b64 descriptor, int first, int bits) { return descriptor >> first & ((1u << bits) - 1); }

// A matrix in shared memory whose rows run along K. It is made of cores of eight rows by 16 bytes.
struct SharedMatrix {
  b32 start, leading, stride;
  bool is_swizzled;

  static SharedMatrix decode(b64 descriptor) {
    if (field(descriptor, 46, 2) != 1) fail("a shared-memory descriptor of tcgen05 must have version 1 at bit 46");
    if (field(descriptor, 14, 2) || field(descriptor, 30, 2) || field(descriptor, 48, 13))
      fail("the shared-memory descriptor 0x%016llx has a base offset or a reserved bit", (unsigned long long)descriptor);
    b32 layout = field(descriptor, 61, 3), start = field(descriptor, 0, 14) << 4;
    if (layout != 0 && layout != 2) fail("the layout %u of a shared-memory descriptor has no model", layout);
    if (layout && start % 1024 >= 128) fail("a swizzled matrix at offset %d needs a base offset", shared_offset(start));
    return {start, field(descriptor, 16, 14) << 4, field(descriptor, 32, 14) << 4, layout == 2};
  }

  // Appends the first `chunks` times 16 bytes of each row.
  void read(int rows, int chunks, std::vector<b32>& words) const {
    for (int row = 0; row < rows; ++row)
      for (int chunk = 0; chunk < chunks; ++chunk) {
        b32 core = start + row / 8 * stride;
        b32 address = is_swizzled ? swizzled(core + row % 8 * 128 + chunk * 16) : core + row % 8 * 16 + chunk * leading;
        const b32* from = reinterpret_cast<const b32*>(shared(address, 16, 16));
        words.insert(words.end(), from, from + 4);
      }
  }
};

// A dense product of 128 x K by K x N.
struct Multiplication {
  Type a_type, b_type;
  int n, a_scale_byte, b_scale_byte;
  bool is_scaled;

  static Type operand_type(Kind kind, b32 code) {
    if (kind == Kind::f16 && code < 2) return code ? Type::bf16 : Type::f16;
    if (kind == Kind::i8 && code == 1) return Type::s8;
    if ((kind == Kind::f8f6f4 || kind == Kind::mxf8f6f4) && code < 2) return code ? Type::e5m2 : Type::e4m3;
    fail("the operand format %u of this kind of tcgen05.mma has no model", code);
  }

  static Multiplication decode(Kind kind, b32 descriptor) {
    auto expect = [&](int first, int bits, b32 wanted, const char* what) {
      if (field(descriptor, first, bits) != wanted)
        fail("the instruction descriptor 0x%08x has %u instead of %u for %s", descriptor, field(descriptor, first, bits),
             wanted, what);
    };
    bool is_scaled = kind == Kind::mxf8f6f4;
    expect(0, 4, 0, "sparsity and saturation");
    expect(6, 1, 0, "a reserved bit");
    expect(13, 2, 0, "negation");
    expect(15, 2, 0, "transposition");
    expect(23, 1, is_scaled, "the scales' format");
    expect(24, 5, 128 >> 4, "M / 16");
    expect(31, 1, 0, "its top bit");
    if (!is_scaled) expect(4, 2, kind == Kind::i8 ? 2 : 1, "the accumulators' format"), expect(29, 2, 0, "a shift");
    int n = field(descriptor, 17, 6) << 3;
    if (n < 8 || n > 256 || (kind == Kind::i8 && n > 8 && n % 16)) fail("this kind of tcgen05.mma has no N of %d", n);
    Type a_type = operand_type(kind, field(descriptor, 7, 3)), b_type = operand_type(kind, field(descriptor, 10, 3));
    if (kind == Kind::f16 && a_type != b_type) fail("tcgen05.mma cannot multiply float16 by bfloat16");
    return {a_type, b_type, n, int(field(descriptor, 29, 2)), int(field(descriptor, 4, 2)), is_scaled};
  }
};

}  // namespace ptx
