#pragma once
#include "../common.h"

struct MaxPoolingArgs {
  const void* x;  // [images, height, width, channels]
  void* y;        // the same, with half the height and width, rounded up
  i64 images, height, width, channels;
};
