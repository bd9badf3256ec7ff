#pragma once
#include "../common.h"

struct WinogradArgs {
  const void* x;          // [images, height, width, inputs]
  float* weight;          // [outputs, inputs, 3, 3] by `strides`; written by the weight gradient
  const float* bias;      // [outputs], or null
  const void* residual;   // like `y`, or null
  void* y;                // [images, height, width, outputs]; read by the weight gradient
  i64 images, height, width, inputs, outputs, strides[4];
  i64 flipped;  // the kernel is turned by half a circle, as for the input's gradient
  i64 relu;
  i64 lanes;  // products an instruction: 8, 16, or 32 for points in bfloat16; at most winograd_lanes()
  float* points;  // what winograd_points makes of `weight`, or null; only read with few tiles
};
