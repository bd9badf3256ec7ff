// The sigmoid focal loss from integer labels, without a one-hot table.
#pragma once
#include "common.h"

constexpr int FOCAL_ROWS = 64;  // anchors in a chunk, the unit of work

struct FocalArgs {
  const void* logits;  // [images, rows, classes]
  const int* labels;   // [images, rows]: -1 ignored, 0 background, n for column n - 1
  float* sums;         // forward: [images, chunks] out; backward: [images], the loss's gradient
  void* gradient;      // backward: like `logits`
  i64 images, rows, classes;
  double alpha, gamma;
  const float* bias;   // [anchors, classes] or null; row r of an image gets row r % anchors of it
  i64 anchors;
};

#ifdef __CUDACC__
SHARED_FN float exp_of_negative(float x) { return __expf(x); }
SHARED_FN float quotient(float a, float b) { return __fdividef(a, b); }
#else
// libm's expf would keep the loop from vectorising. Good to 2e-7; NaN stays NaN.
SHARED_FN float exp_of_negative(float x) {
  x = x < -80.f ? -80.f : x;
  float shifted = x * 1.44269504f + 0x1.8p23f;  // the low bits now hold round(x / ln 2)
  float n = shifted - 0x1.8p23f, r = x - n * 0.693359375f + n * 2.12194440e-4f;
  float series = 1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f))))));
  return series * from_bits((bits_of(shifted) + 127u) << 23);
}
SHARED_FN float quotient(float a, float b) { return a / b; }
#endif

// log(1 + x) for x in [0, 1], as 2 atanh(x / (2 + x)).
SHARED_FN float log1p_of_fraction(float x) {
  float s = quotient(x, 2 + x), t = s * s;
  return s * (2 + t * (2 / 3.f + t * (2 / 5.f + t * (2 / 7.f + t * (2 / 9.f + t * (2 / 11.f))))));
}

// The loss of one logit, or its derivative. SQUARE says that gamma is 2.
template <bool DERIVATIVE, bool SQUARE>
SHARED_FN float focal(float logit, bool positive, float alpha, float gamma) {
  float z = positive ? -logit : logit;  // the evidence for the wrong answer
  float small = exp_of_negative(-fabsf(z));
  float wrong = quotient(z >= 0 ? 1.f : small, 1 + small);
  float entropy = greater(z, 0.f) + log1p_of_fraction(small);
  float focus = SQUARE ? wrong * wrong : exp_of_negative(gamma * (z - entropy));
  if (!DERIVATIVE) return (positive ? alpha : 1 - alpha) * focus * entropy;
  return (positive ? -alpha : 1 - alpha) * focus * (gamma * (1 - wrong) * entropy + wrong);
}
