// What follows a convolution, in one pass over a channels-last map: its bias, residual and ReLU.
// Backward, one pass applies the ReLU's gate and sums the bias's gradient.
#pragma once
#include "common.h"

constexpr int EPILOGUE_ROWS = 32;  // pixels in a chunk, the unit of work

struct EpilogueArgs {
  void* values;          // [rows, channels]; forward: changed in place; backward: the gated gradient, out
  const void* addend;    // like `values`; forward: the residual, or null; backward: the gradient
  const void* operand;   // forward: the bias [channels], or null; backward: the forward's result
  float* sums;           // backward: [chunks, channels] out, or null
  i64 rows, channels, relu;
};

// NaN passes both ways, as in torch.
SHARED_FN float rectified(float x, bool relu) { return relu && x < 0 ? 0 : x; }
SHARED_FN float gated(float gradient, float result) { return result <= 0 ? 0 : gradient; }
