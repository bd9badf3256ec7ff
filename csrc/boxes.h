// Box overlap, and the operators built on it. `extent` is 1 for inclusive corners, else 0.
#pragma once
#include "common.h"

struct Box { float x1, y1, x2, y2; };

// x - x is zero unless x is infinite or NaN.
SHARED_FN bool is_finite(Box b) { return (b.x1 - b.x1) + (b.y1 - b.y1) + (b.x2 - b.x2) + (b.y2 - b.y2) == 0; }

SHARED_FN float area(Box b, float extent) {
  return (b.x2 - b.x1 + extent) * (b.y2 - b.y1 + extent);
}

// Matching looks for exact ties, so this must not be compiled with fused multiply-adds.
SHARED_FN float iou(Box a, Box b, float extent) {
  float width = greater(lesser(a.x2, b.x2) - greater(a.x1, b.x1) + extent, 0.f);
  float height = greater(lesser(a.y2, b.y2) - greater(a.y1, b.y1) + extent, 0.f);
  float shared = width * height;
#ifdef __CUDACC__
  if (!(shared > 0)) return 0;  // most pairs; spares the GPU an exact division
#endif
  float ratio = shared / (area(a, extent) + area(b, extent) - shared);
  return ratio > 0 ? ratio : 0;
}

struct NmsArgs {
  const Box* boxes;   // [segments, count], best first
  const bool* valid;  // [segments, count]
  const int* labels;  // [segments, count] or null; only equal labels suppress each other
  bool* keep;         // [segments, count], zeroed
  int* survivors;     // [segments, count], scratch
  i64 segments, count, limit;
  double threshold, extent;
};

struct MatchArgs {
  const Box* candidates;  // [images, count], or [count] if `candidate_stride` is 0
  const Box* truth;       // [images, slots]
  const i64* used;        // [images], the slots that hold a box
  float* best;            // [images, slots], zeroed: each truth's highest IoU; null to skip the rescue
  int* matches;           // [images, count]
  i64 images, count, slots, candidate_stride;
  double low, high, extent;
};

constexpr int BACKGROUND = -1, IGNORED = -2;

SHARED_FN int used_slots(const MatchArgs& a, i64 image) {
  return int(clamp<i64>(a.used[image], 0, a.slots));
}

// `index` is the candidate's best truth, or BACKGROUND in an image without any.
SHARED_FN int match_of(const MatchArgs& a, int index, float overlap, bool rescued) {
  if (index < 0 || rescued || overlap >= float(a.high)) return index;
  return overlap < float(a.low) ? BACKGROUND : IGNORED;
}
