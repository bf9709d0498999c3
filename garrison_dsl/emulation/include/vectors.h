// CUDA's built-in vector types, with the alignment that makes each one access.
#pragma once

// Clang checks no alignment in a trivial copy, so the copies are written out.
#define GQ_COPIES(Vector) \
  Vector() = default; \
  Vector(const Vector& other) { *this = other; } \
  Vector& operator=(const Vector& other) { return __builtin_memmove(this, &other, sizeof other), *this; }

#define GQ_VECTORS(name, Element) \
  struct alignas(2 * sizeof(Element)) name##2 { \
    Element x, y; \
    name##2(Element x, Element y) : x(x), y(y) {} \
    GQ_COPIES(name##2) \
  }; \
  struct alignas(sizeof(Element) < 4 ? 4 * sizeof(Element) : 16) name##4 { \
    Element x, y, z, w; \
    name##4(Element x, Element y, Element z, Element w) : x(x), y(y), z(z), w(w) {} \
    GQ_COPIES(name##4) \
  }; \
  inline name##2 make_##name##2(Element x, Element y) { return {x, y}; } \
  inline name##4 make_##name##4(Element x, Element y, Element z, Element w) { return {x, y, z, w}; }
GQ_VECTORS(char, signed char)
GQ_VECTORS(uchar, unsigned char)
GQ_VECTORS(short, short)
GQ_VECTORS(ushort, unsigned short)
GQ_VECTORS(int, int)
GQ_VECTORS(uint, unsigned)
GQ_VECTORS(longlong, long long)
GQ_VECTORS(ulonglong, unsigned long long)
GQ_VECTORS(float, float)
GQ_VECTORS(double, double)
