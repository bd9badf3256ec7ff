// A convolution's weights as it reads them: channels-last, in its precision, with a frozen norm
// folded in. The way back takes the gradient to the parameter's layout.
#pragma once
#include "common.h"

struct FoldArgs {
  float* weight;  // [outputs, inputs, window]; backward: its gradient, out
  void* folded;   // [outputs, window, inputs]; backward: its gradient
  const float *gain, *bias, *mean, *variance;  // [outputs] of the norm, or null
  void* shift;                                 // forward, with a norm: [outputs] out
  i64 outputs, inputs, window;
  double eps;
};

// The factor of one output. Forward, the first of its threads also writes its shift.
template <class T> SHARED_FN float fold_norm(const FoldArgs& a, i64 output, bool writes) {
  if (!a.gain) return 1;
  const float scale = a.gain[output] * (1 / sqrtf(a.variance[output] + float(a.eps)));
  if (writes) store(static_cast<T*>(a.shift)[output], a.bias[output] - a.mean[output] * scale);
  return scale;
}
