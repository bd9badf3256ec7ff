// Types and conversions for code that is compiled twice: by the host compiler, and by NVRTC,
// which has no standard library.
//
// Every kernel takes one struct whose fields are all 8 bytes wide. Python packs it in order.
#pragma once

#ifdef __CUDACC__
#define SHARED_FN __device__ __forceinline__
#else
#include <math.h>
#include <string.h>
#define SHARED_FN inline __attribute__((always_inline))
#endif

typedef long long i64;
typedef unsigned long long u64;

struct f16 { unsigned short bits; };
struct bf16 { unsigned short bits; };
typedef float f32;

#define FOR_EACH_FLOAT_TYPE(X) X(f32) X(f16) X(bf16)

template <class T> SHARED_FN T lesser(T a, T b) { return a < b ? a : b; }
template <class T> SHARED_FN T greater(T a, T b) { return a > b ? a : b; }
// NaN becomes `low`, so the result is always safe to turn into an index.
template <class T> SHARED_FN T clamp(T x, T low, T high) { return lesser(greater(x, low), high); }
SHARED_FN i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }

SHARED_FN float widen(float x) { return x; }
SHARED_FN void store(float& out, float x) { out = x; }

#ifdef __CUDACC__

SHARED_FN unsigned bits_of(float x) { return __float_as_uint(x); }
SHARED_FN float from_bits(unsigned x) { return __uint_as_float(x); }
SHARED_FN float widen(f16 x) {
  float out;
  asm("cvt.f32.f16 %0, %1;" : "=f"(out) : "h"(x.bits));
  return out;
}
SHARED_FN void store(f16& out, float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(out.bits) : "f"(x)); }

#else

SHARED_FN unsigned bits_of(float x) { unsigned out; memcpy(&out, &x, 4); return out; }
SHARED_FN float from_bits(unsigned x) { float out; memcpy(&out, &x, 4); return out; }

// Both directions are selects, not branches, so that loops over them vectorise.
SHARED_FN float widen(f16 x) {
  unsigned size = x.bits & 0x7fffu;
  unsigned normal = (size << 13) + (size >= 0x7c00u ? 224u << 23 : 112u << 23);
  unsigned wide = size < 0x400u ? bits_of(float(int(size)) * 0x1p-24f) : normal;
  return from_bits(wide | (x.bits & 0x8000u) << 16);
}
SHARED_FN void store(f16& out, float x) {
  unsigned size = bits_of(x) & 0x7fffffffu;
  unsigned normal = (size - (112u << 23) + 0xfffu + (size >> 13 & 1)) >> 13;
  unsigned small = bits_of(from_bits(size) + 0.5f) - bits_of(0.5f);  // the addition rounds
  unsigned narrow = size < 113u << 23 ? small : lesser(normal, 0x7c00u);
  out.bits = (size > 0x7f800000u ? 0x7e00u : narrow) | (bits_of(x) >> 16 & 0x8000u);
}

#endif

SHARED_FN float widen(bf16 x) { return from_bits(unsigned(x.bits) << 16); }
SHARED_FN void store(bf16& out, float x) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(out.bits) : "f"(x));
#else
  unsigned bits = bits_of(x);
  out.bits = x != x ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
#endif
}

// N neighbouring values that a GPU thread moves in one instruction.
template <class T, int N> struct alignas(sizeof(T) * N > 16 ? 16 : sizeof(T) * N) Pack {
  T at[N];
};
