// What follows a convolution, in one pass over a channels-last map: its bias, residual and ReLU.
// Backward, one pass applies the ReLU's gate and sums the bias's gradient.
//
// In the `bits` kernels, the gate reads one bit of each value in place of the result, and adds two gradients.
#pragma once
#include "common.h"

constexpr int EPILOGUE_ROWS = 32;  // pixels in a chunk, the unit of work

struct EpilogueArgs {
  void* values;          // [rows, channels]; forward: changed in place; backward: the gated gradient, out
  const void* addend;    // like `values`; forward: the residual, or null; backward: the gradient
  const void* operand;   // forward: the bias [channels], or null; backward: the forward's result,
                         // or for the `bits` kernel a second gradient, or null
  float* sums;           // backward: [chunks, channels] out, or null
  i64 rows, channels, relu;
  unsigned char* bits;   // [rows, channels / 8]: where the gate is open; forward: out
};

// NaN passes both ways, as in torch.
SHARED_FN float rectified(float x, bool relu) { return relu && x < 0 ? 0 : x; }
SHARED_FN bool is_open(float result) { return !(result <= 0); }
SHARED_FN float gated(float gradient, float result) { return result <= 0 ? 0 : gradient; }
