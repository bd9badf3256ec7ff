// 3x3 convolutions by Winograd's F(4x4, 3x3), which needs a quarter of the products.
//
// A tile is 4x4 outputs and their 6x6 inputs. Tiles and weights are transformed to 36 points, where
// the convolution is one matrix product a point. Maps are channels-last, with channels in multiples
// of two vectors, and the padding is 1. No sum's order depends on the number of threads.
//
// The arithmetic is float32, also for maps in bfloat16. For those, gradients and prediction may round
// the points to bfloat16 too, which doubles the products' speed and errs by about one part in 100.
#if defined(__x86_64__) && defined(__GNUC__) && !defined(__clang__) && __GNUC__ >= 11
#define HAS_TARGETS
#include <immintrin.h>
#define TARGET(names) _Pragma("GCC pop_options") _Pragma("GCC push_options") _Pragma(#names)
#pragma GCC optimize("fp-contract=fast")
#pragma GCC push_options
#endif
#include "winograd.h"

#include <utility>

#include "cpu.h"

#define INLINE __attribute__((always_inline))

#ifdef HAS_TARGETS
namespace {

// Each thread keeps its scratch memory, whose pages would otherwise fault at every call.
enum Use { SHARED, OWN };
template <Use> float* scratch(i64 count) {
  thread_local std::vector<float> memory;
  if (i64(memory.size()) < count + 16) memory.resize(count + 16);
  return reinterpret_cast<float*>((reinterpret_cast<u64>(memory.data()) + 63) / 64 * 64);
}

#define ADD_PRODUCT(sum, one, many) sum += one * many

TARGET(GCC target("avx2,fma"))
namespace narrow {
constexpr int LANES = 8, ROWS = 6, PER_WORD = 1;
#include "winograd_tiles.h"
}  // namespace narrow

TARGET(GCC target("avx512f,avx512bw,fma"))
namespace wide {
constexpr int LANES = 16, ROWS = 8, PER_WORD = 1;
#include "winograd_tiles.h"
}  // namespace wide

#undef ADD_PRODUCT
#define ADD_PRODUCT(sum, one, many) sum = _mm512_dpbf16_ps(sum, __m512bh(many), __m512bh(_mm512_set1_ps(one)))

TARGET(GCC target("avx512f,avx512bw,avx512bf16,fma"))
namespace paired {
constexpr int LANES = 16, ROWS = 8, PER_WORD = 2;
#include "winograd_tiles.h"
}  // namespace paired

#pragma GCC pop_options
}  // namespace

EXPORT int winograd_lanes() {
  if (__builtin_cpu_supports("avx512bw")) return __builtin_cpu_supports("avx512bf16") ? 32 : 16;
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? 8 : 0;
}

#define RUN(name, T)                                        \
  if (a->lanes == 32) paired::name<bf16>(*a, threads);      \
  else if (a->lanes == 16) wide::name<T>(*a, threads);      \
  else narrow::name<T>(*a, threads)
#else
EXPORT int winograd_lanes() { return 0; }
#define RUN(name, T)
#endif

EXPORT void winograd_points(const WinogradArgs* a, int threads) { RUN(keep_points, f32); }
EXPORT void winograd_forward_f32(const WinogradArgs* a, int threads) { RUN(forward, f32); }
EXPORT void winograd_forward_bf16(const WinogradArgs* a, int threads) { RUN(forward, bf16); }
EXPORT void winograd_weight_gradient_f32(const WinogradArgs* a, int threads) { RUN(weight_gradient, f32); }
EXPORT void winograd_weight_gradient_bf16(const WinogradArgs* a, int threads) { RUN(weight_gradient, bf16); }
