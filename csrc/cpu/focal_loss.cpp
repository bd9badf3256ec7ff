#include "../focal_loss.h"

#include "cpu.h"

namespace {

template <class T, bool BACKWARD, bool SQUARE, bool BIASED> VECTORISED void run_chunk(const FocalArgs& a, i64 index) {
  const i64 chunks = ceil_div(a.rows, FOCAL_ROWS), image = index / chunks, first = index % chunks * FOCAL_ROWS;
  const float alpha = float(a.alpha), gamma = float(a.gamma), scale = BACKWARD ? a.sums[image] : 0;
  const int classes = int(a.classes);
  const i64 end = image * a.rows + std::min(first + FOCAL_ROWS, a.rows);
  float total = 0;
  for (i64 row = image * a.rows + first; row < end; ++row) {
    const T* logits = static_cast<const T*>(a.logits) + row * classes;
    const float* bias = BIASED ? a.bias + (row - image * a.rows) % a.anchors * classes : nullptr;
    const int label = a.labels[row];
    if (BACKWARD) {
      T* gradient = static_cast<T*>(a.gradient) + row * classes;
      if (label < 0) {
        std::fill_n(gradient, classes, T{});
        continue;
      }
#pragma omp simd
      for (int c = 0; c < classes; ++c) {
        const float logit = BIASED ? widen(logits[c]) + bias[c] : widen(logits[c]);
        store(gradient[c], scale * focal<true, SQUARE>(logit, c + 1 == label, alpha, gamma));
      }
    } else if (label >= 0) {
      float sum = 0;
#pragma omp simd reduction(+ : sum)
      for (int c = 0; c < classes; ++c) {
        const float logit = BIASED ? widen(logits[c]) + bias[c] : widen(logits[c]);
        sum += focal<false, SQUARE>(logit, c + 1 == label, alpha, gamma);
      }
      total += sum;
    }
  }
  if (!BACKWARD) a.sums[index] = total;
}

template <class T, bool BACKWARD> void run(const FocalArgs& a, int threads) {
  parallel_for(a.images * ceil_div(a.rows, FOCAL_ROWS), threads, [&](i64 chunk) {
    if (a.bias) run_chunk<T, BACKWARD, false, true>(a, chunk);  // Only a GPU trains with one.
    else if (a.gamma == 2) run_chunk<T, BACKWARD, true, false>(a, chunk);
    else run_chunk<T, BACKWARD, false, false>(a, chunk);
  });
}

}  // namespace

#define DEFINE(T)                                                                                      \
  EXPORT void focal_loss_forward_##T(const FocalArgs* a, int threads) { run<T, false>(*a, threads); } \
  EXPORT void focal_loss_backward_##T(const FocalArgs* a, int threads) { run<T, true>(*a, threads); }
FOR_EACH_FLOAT_TYPE(DEFINE)
