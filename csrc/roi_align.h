// ROIAlign over a pyramid of channels-last maps. A plane is one image at one level, numbered
// `level * images + image`. Bilinear weights are separable, so each axis is worked out alone.
#pragma once
#include "boxes.h"

constexpr int MAX_LEVELS = 8;
constexpr int MAX_BINS = 64;
constexpr int MAX_SAMPLES = 1024;  // a bin; bounds the work on absurd boxes

struct RoiAlignArgs {
  void* maps[MAX_LEVELS];  // [images, height, width, channels]; the backward pass writes them
  i64 heights[MAX_LEVELS], widths[MAX_LEVELS];
  double scales[MAX_LEVELS];
  void* pooled;       // [rois, out_height, out_width, channels]; the backward pass reads it
  const Box* boxes;   // [rois]
  const i64* planes;  // [rois]; anything outside the pyramid is padding, and pools to zero
  i64 rois, levels, images, channels, out_height, out_width, sampling_ratio, aligned;
  // The backward pass alone:
  const i64* order;   // [rois], sorted by plane
  const i64* starts;  // [levels * images + 1] into `order`
  i64 accumulate;     // add to the maps instead of overwriting them
};

struct Axis {
  float start, bin;
  int samples, size;
};

SHARED_FN Axis make_axis(const RoiAlignArgs& a, i64 level, float low, float high, i64 bins, i64 size) {
  float scale = float(a.scales[level]), shift = a.aligned ? 0.5f : 0.f;
  float start = low * scale - shift, length = high * scale - shift - start;
  if (length - length != 0) return {0.f, 0.f, 0, int(size)};  // not finite: no samples
  float bin = (a.aligned ? length : greater(length, 1.f)) / float(bins);
  float samples = a.sampling_ratio > 0 ? float(a.sampling_ratio) : ceilf(bin);
  return {start, bin, int(clamp(samples, 0.f, float(MAX_SAMPLES))), int(size)};
}
SHARED_FN Axis y_axis(const RoiAlignArgs& a, i64 level, Box box) {
  return make_axis(a, level, box.y1, box.y2, a.out_height, a.heights[level]);
}
SHARED_FN Axis x_axis(const RoiAlignArgs& a, i64 level, Box box) {
  return make_axis(a, level, box.x1, box.x2, a.out_width, a.widths[level]);
}

// The two pixels under one sample, weighted for the mean over the bin.
struct Tap {
  int low, high;
  float low_weight, high_weight;
};

SHARED_FN Tap tap(Axis axis, int bin, int sample) {
  float share = 1.f / float(axis.samples);
  float at = axis.start + float(bin) * axis.bin + (float(sample) + 0.5f) * axis.bin * share;
  if (!(at >= -1.f && at <= float(axis.size))) return {0, 0, 0.f, 0.f};
  at = clamp(at, 0.f, float(axis.size - 1));
  int low = int(at);
  float beyond = at - float(low);
  return {low, lesser(low + 1, axis.size - 1), (1.f - beyond) * share, beyond * share};
}

// Whether any sample of any bin may read a pixel in [first, last].
SHARED_FN bool reaches(Axis axis, i64 bins, int first, int last) {
  float end = axis.start + float(bins) * axis.bin;
  return greater(axis.start, end) >= float(first - 1) && lesser(axis.start, end) <= float(last + 1);
}

template <class T> SHARED_FN T* plane_data(const RoiAlignArgs& a, i64 level, i64 image) {
  return static_cast<T*>(a.maps[level]) + image * a.heights[level] * a.widths[level] * a.channels;
}

// The backward pass gives each tile of each plane one owner, who adds up the RoIs in order.
// It needs no atomics, and its result does not depend on the schedule.
struct Tile {
  i64 level, image;
  int top, left;
};

SHARED_FN i64 tiles_in_level(const RoiAlignArgs& a, i64 level, int height, int width) {
  return a.images * ceil_div(a.heights[level], height) * ceil_div(a.widths[level], width);
}

// Coarse levels come first: their tiles meet the most RoIs, and should not be left to the end.
SHARED_FN Tile find_tile(const RoiAlignArgs& a, i64 index, int height, int width) {
  i64 level = a.levels - 1;
  while (index >= tiles_in_level(a, level, height, width)) {
    index -= tiles_in_level(a, level--, height, width);
  }
  int rows = int(ceil_div(a.heights[level], height)), columns = int(ceil_div(a.widths[level], width));
  int at = int(index);
  return {level, at / columns / rows, at / columns % rows * height, at % columns * width};
}
