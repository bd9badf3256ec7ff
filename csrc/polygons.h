// The overlap of polygons, and the suppression of rotated boxes by it. A polygon is the x and y of
// its vertices in order, clockwise or not. layers/rotated_overlap.py explains the method.
#pragma once
#include "boxes.h"

template <class T> struct Edge { T x1, y1, x2, y2; };

template <class T> SHARED_FN T magnitude(T x) { return x < 0 ? -x : x; }

// The edge that starts at vertex `index`, seen from `origin`. Far from zero, that keeps its digits.
template <class T> SHARED_FN Edge<T> edge_of(const T* polygon, i64 vertices, i64 index, const T* origin) {
  const T* start = polygon + 2 * index;
  const T* end = index + 1 < vertices ? start + 2 : polygon;
  return {start[0] - origin[0], start[1] - origin[1], end[0] - origin[0], end[1] - origin[1]};
}

template <class T> SHARED_FN T polygon_area(const T* polygon, i64 vertices) {
  T twice = 0;
  for (i64 i = 0; i < vertices; ++i) {
    const Edge<T> e = edge_of(polygon, vertices, i, polygon);
    twice += e.x1 * e.y2 - e.y1 * e.x2;
  }
  return magnitude(twice) / 2;
}

template <class T> SHARED_FN T height_at(T x, Edge<T> e) {
  return e.y1 + (x - e.x1) / (e.x2 - e.x1) * (e.y2 - e.y1);
}

// The area between two edges, over the x that both span. It is negative if they run opposite ways.
template <class T> SHARED_FN T area_between(Edge<T> a, Edge<T> b) {
  const T left = greater(lesser(a.x1, a.x2), lesser(b.x1, b.x2));
  const T right = lesser(greater(a.x1, a.x2), greater(b.x1, b.x2));
  if (!(left < right)) return 0;
  const T gap_left = height_at(left, a) - height_at(left, b);
  const T gap_right = height_at(right, a) - height_at(right, b);
  T gaps = magnitude(gap_left) + magnitude(gap_right);
  // Edges that cross enclose two triangles, which are smaller than the trapezoid.
  if (gap_left * gap_right < 0) gaps += 2 * gap_left * gap_right / gaps;
  const T between = (right - left) * gaps / 2;
  return (a.x1 < a.x2) == (b.x1 < b.x2) ? between : -between;
}

// The IoU of two polygons, or the share of `a` that lies in `b` if that is a region. NaN becomes 0.
template <class T> SHARED_FN T polygon_iou(const T* a, const T* b, i64 vertices, bool is_region) {
  T twice = 0;
  for (i64 i = 0; i < vertices; ++i) {
    const Edge<T> edge = edge_of(a, vertices, i, a);
    for (i64 j = 0; j < vertices; ++j) twice += area_between(edge, edge_of(b, vertices, j, a));
  }
  const T shared = magnitude(twice) / 2, own = polygon_area(a, vertices);
  const T whole = is_region ? own : own + polygon_area(b, vertices) - shared;
  return clamp(shared / greater(T(1e-12), whole), T(0), T(1));
}

struct PolygonOverlapArgs {
  const i64* pairs;      // [count, 2], an index into `first` and one into `second`
  const double* first;   // [first_count, vertices, 2]
  const double* second;  // [second_count, vertices, 2]
  const bool* regions;   // [second_count]
  double* overlaps;      // [count]
  i64 count, first_count, second_count, vertices;
};

// A pair with an index out of range gets 0.
SHARED_FN void measure_pair(const PolygonOverlapArgs& a, i64 pair) {
  const i64 i = a.pairs[2 * pair], j = a.pairs[2 * pair + 1], stride = 2 * a.vertices;
  a.overlaps[pair] = 0;
  if (i < 0 || i >= a.first_count || j < 0 || j >= a.second_count) return;
  a.overlaps[pair] = polygon_iou(a.first + i * stride, a.second + j * stride, a.vertices, a.regions[j]);
}

struct RotatedNmsArgs {
  const float* corners;  // [count, 4, 2], best first
  const Box* bounds;     // [count], the upright boxes around them
  const i64* labels;     // [count]; only equal labels suppress each other
  bool* keep;            // [count], all true
  i64 count;
  double threshold;
};

// Drops the box `weaker` if `stronger`, which stays, overlaps it by more than the threshold.
SHARED_FN void suppress_if_covered(const RotatedNmsArgs& a, i64 stronger, i64 weaker) {
  const Box s = a.bounds[stronger], w = a.bounds[weaker];
  const bool meet = (s.x1 < w.x2) & (w.x1 < s.x2) & (s.y1 < w.y2) & (w.y1 < s.y2);
  if (!(meet & a.keep[weaker] & (a.labels[stronger] == a.labels[weaker]))) return;
  if (polygon_iou(a.corners + 8 * stronger, a.corners + 8 * weaker, 4, false) > float(a.threshold)) a.keep[weaker] = false;
}
