#include "../epilogue.h"

#include "cpu.h"

namespace {

template <class T> VECTORISED void forward(const EpilogueArgs& a, i64 chunk) {
  const i64 channels = a.channels, end = lesser((chunk + 1) * EPILOGUE_ROWS, a.rows);
  const T *bias = static_cast<const T*>(a.operand), *residual = static_cast<const T*>(a.addend);
  const bool relu = a.relu;
  for (i64 row = chunk * EPILOGUE_ROWS; row < end; ++row) {
    T* values = static_cast<T*>(a.values) + row * channels;
    for (i64 c = 0; c < channels; ++c) {
      const float biased = widen(values[c]) + (bias ? widen(bias[c]) : 0);
      store(values[c], rectified(biased + (residual ? widen(residual[row * channels + c]) : 0), relu));
    }
  }
}

template <class T> VECTORISED void backward(const EpilogueArgs& a, i64 chunk) {
  const i64 channels = a.channels, end = lesser((chunk + 1) * EPILOGUE_ROWS, a.rows);
  float* __restrict sums = a.sums ? a.sums + chunk * channels : nullptr;
  if (sums) std::fill_n(sums, channels, 0.f);
  for (i64 row = chunk * EPILOGUE_ROWS; row < end; ++row) {
    T* __restrict values = static_cast<T*>(a.values) + row * channels;
    const T* gradient = static_cast<const T*>(a.addend) + row * channels;
    const T* result = static_cast<const T*>(a.operand) + row * channels;
    for (i64 c = 0; c < channels; ++c) store(values[c], gated(widen(gradient[c]), widen(result[c])));
    for (i64 c = 0; sums && c < channels; ++c) sums[c] += widen(values[c]);
  }
}

}  // namespace

#define DEFINE(T)                                                                                    \
  EXPORT void epilogue_forward_##T(const EpilogueArgs* a, int threads) {                             \
    parallel_for(ceil_div(a->rows, EPILOGUE_ROWS), threads, [&](i64 i) { forward<T>(*a, i); });      \
  }                                                                                                  \
  EXPORT void epilogue_backward_##T(const EpilogueArgs* a, int threads) {                            \
    parallel_for(ceil_div(a->rows, EPILOGUE_ROWS), threads, [&](i64 i) { backward<T>(*a, i); });     \
  }
FOR_EACH_FLOAT_TYPE(DEFINE)
