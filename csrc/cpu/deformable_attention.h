// The core of deformable attention: each query's weighted sum of bilinear samples of a pyramid.
#pragma once
#include "../common.h"

struct Level { int height, width, first; };  // `first` is its first pixel among all levels'

struct AttentionArgs {
  const float* values;     // [images, heads, pixels, channels], so that a head's stay in the cache
  const float* locations;  // [images, queries, heads, points, 2] x and y, as shares of a level
  const float* weights;    // [images, queries, heads, points]
  const Level* levels;     // [points] the level that each point samples
  float* sums;             // [images, queries, heads, channels] out; backward: its gradient
  float *of_values, *of_locations, *of_weights;  // backward: gradients, out; the first starts at 0
  i64 images, pixels, queries, heads, points, channels;
};
