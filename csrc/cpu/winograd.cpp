// 3x3 convolutions by Winograd's F(4x4, 3x3), which needs a quarter of the products.
//
// A tile is 4x4 outputs and their 6x6 inputs. Tiles and weights are transformed to 36 points, where
// the convolution is one matrix product a point. Maps are channels-last, with channels in multiples
// of two vectors, and the padding is 1. The arithmetic is float32, also for maps in bfloat16, and no
// sum's order depends on the number of threads.
#if defined(__x86_64__) && defined(__GNUC__) && !defined(__clang__)
#define TARGET(names) _Pragma("GCC pop_options") _Pragma("GCC push_options") _Pragma(#names)
#pragma GCC optimize("fp-contract=fast")
#pragma GCC push_options
#define WIDEST (__builtin_cpu_supports("avx512bw") ? 16 : __builtin_cpu_supports("avx2") ? 8 : 0)
#else
#define TARGET(names)
#define WIDEST 0
#endif
#include "winograd.h"

#include <utility>

#include "cpu.h"

#define INLINE __attribute__((always_inline))

namespace {

// Each thread keeps its scratch memory, whose pages would otherwise fault at every call.
enum Use { SHARED, OWN };
template <Use> float* scratch(i64 count) {
  thread_local std::vector<float> memory;
  if (i64(memory.size()) < count + 16) memory.resize(count + 16);
  return reinterpret_cast<float*>((reinterpret_cast<u64>(memory.data()) + 63) / 64 * 64);
}

TARGET(GCC target("avx2,fma"))
namespace narrow {
constexpr int LANES = 8, ROWS = 6;
#include "winograd_tiles.h"
}  // namespace narrow

TARGET(GCC target("avx512f,avx512bw,fma"))
namespace wide {
constexpr int LANES = 16, ROWS = 8;
#include "winograd_tiles.h"
}  // namespace wide

TARGET(GCC target("sse2"))

}  // namespace

// The widest vectors that this build can use on this processor, in floats; 0 if none pays.
EXPORT int winograd_lanes() { return WIDEST; }

#define DEFINE(name, T)                                                               \
  EXPORT void winograd_##name##_##T(const WinogradArgs* a, int threads) {             \
    a->lanes == 16 ? wide::name<T>(*a, threads) : narrow::name<T>(*a, threads);       \
  }
DEFINE(forward, f32) DEFINE(forward, bf16) DEFINE(weight_gradient, f32) DEFINE(weight_gradient, bf16)
