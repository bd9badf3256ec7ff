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

// Only a GPU trains with the `bits` kernels, so these two are written for clarity.
template <class T> void bits_forward(const EpilogueArgs& a, i64 chunk) {
  forward<T>(a, chunk);
  const T* values = static_cast<const T*>(a.values);
  const i64 end = lesser((chunk + 1) * EPILOGUE_ROWS, a.rows) * a.channels / 8;
  for (i64 byte = chunk * EPILOGUE_ROWS * a.channels / 8; byte < end; ++byte) {
    a.bits[byte] = 0;
    for (int c = 0; c < 8; ++c) a.bits[byte] |= is_open(widen(values[8 * byte + c])) << c;
  }
}

template <class T> void bits_backward(const EpilogueArgs& a, i64 chunk) {
  const T *gradient = static_cast<const T*>(a.addend), *second = static_cast<const T*>(a.operand);
  float* sums = a.sums ? a.sums + chunk * a.channels : nullptr;
  if (sums) std::fill_n(sums, a.channels, 0.f);
  const i64 end = lesser((chunk + 1) * EPILOGUE_ROWS, a.rows) * a.channels;
  for (i64 i = chunk * EPILOGUE_ROWS * a.channels; i < end; ++i) {
    const float result = a.bits[i / 8] >> i % 8 & 1 ? widen(gradient[i]) + (second ? widen(second[i]) : 0) : 0;
    store(static_cast<T*>(a.values)[i], result);
    if (sums) sums[i % a.channels] += result;
  }
}

template <void task(const EpilogueArgs&, i64)> void run(const EpilogueArgs& a, int threads) {
  parallel_for(ceil_div(a.rows, EPILOGUE_ROWS), threads, [&](i64 chunk) { task(a, chunk); });
}

}  // namespace

#define DEFINE(T)                                                                                                  \
  EXPORT void epilogue_forward_##T(const EpilogueArgs* a, int threads) { run<forward<T>>(*a, threads); }           \
  EXPORT void epilogue_backward_##T(const EpilogueArgs* a, int threads) { run<backward<T>>(*a, threads); }         \
  EXPORT void epilogue_bits_forward_##T(const EpilogueArgs* a, int threads) { run<bits_forward<T>>(*a, threads); } \
  EXPORT void epilogue_bits_backward_##T(const EpilogueArgs* a, int threads) { run<bits_backward<T>>(*a, threads); }
FOR_EACH_FLOAT_TYPE(DEFINE)
