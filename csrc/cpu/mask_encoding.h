#pragma once
#include "../common.h"

struct EncodeArgs {
  const float* masks;  // [count, side, side], with their border of zeros
  const i64* windows;  // [count, 4] inclusive corners, which may lie outside the image
  const float* spans;  // [count, 4] the corners of each mask's grid, from its window's first corner
  char* text;          // [count, capacity]
  i64* lengths;        // [count]; above `capacity` where the text did not fit
  i64 count, side, width, height, capacity;
  double threshold;
};
