// Max pooling of channels-last maps in 3x3 windows, with a stride of 2 and a padding of 1.
#include "cpu.h"

struct MaxPoolingArgs {
  const void* x;  // [images, height, width, channels]
  void* y;        // the same, with half the height and width, rounded up
  i64 images, height, width, channels;
};

namespace {

// One row of the output. A window that leaves the map repeats the map's edge, which changes no maximum.
template <class T> VECTORISED void pool_row(const MaxPoolingArgs& a, i64 index) {
  const i64 rows = ceil_div(a.height, 2), columns = ceil_div(a.width, 2), channels = a.channels;
  const T* image = static_cast<const T*>(a.x) + index / rows * a.height * a.width * channels;
  for (i64 column = 0; column < columns; ++column) {
    const T* window[9];
    for (int place = 0; place < 9; ++place) {
      const i64 y = clamp<i64>(index % rows * 2 + place / 3 - 1, 0, a.height - 1);
      const i64 x = clamp<i64>(column * 2 + place % 3 - 1, 0, a.width - 1);
      window[place] = image + (y * a.width + x) * channels;
    }
    T* __restrict out = static_cast<T*>(a.y) + (index * columns + column) * channels;
#pragma omp simd
    for (i64 c = 0; c < channels; ++c) {
      float most = widen(window[0][c]);
#pragma GCC unroll 8
      for (int place = 1; place < 9; ++place) {
        const float value = widen(window[place][c]);
        most = (value > most) | (value != value) ? value : most;
      }
      store(out[c], most);
    }
  }
}

}  // namespace

#define DEFINE(T)                                                                                     \
  EXPORT void max_pooling_##T(const MaxPoolingArgs* a, int threads) {                                 \
    parallel_for(a->images * ceil_div(a->height, 2), threads, [&](i64 i) { pool_row<T>(*a, i); });    \
  }
FOR_EACH_FLOAT_TYPE(DEFINE)
