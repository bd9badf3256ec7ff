// Mask targets, drawn straight at the head's resolution, one column of one RoI at a time.
#pragma once
#include "boxes.h"

struct Point { float x, y; };

// Where an object's outline lies in the batch's flat arrays. It has polygons or runs.
struct Span { int first_polygon, end_polygon, first_run, end_run; };

// How a run-length bitmap lies in the network's input: input x is bitmap `x * scale_x + shift_x`.
// With a threshold, a box is rounded to whole pixels and resized, as in the original. With a
// negative one, each cell takes the bitmap's pixel under its centre.
struct Frame { float width, height, scale_x, shift_x, scale_y, shift_y, threshold; };

struct MaskTargetArgs {
  const Box* boxes;          // [rois]
  const float* image_sizes;  // [rois, 2] height, width
  const Span* spans;         // [rois]
  const Frame* frames;       // [rois]
  const int* vertex_starts;  // [polygons + 1]
  const Point* vertices;
  const int* run_ends;       // running sums of column-major counts
  float* targets;            // [rois, side, side]
  i64 rois, side, polygons, num_vertices, num_runs;
};

// COCO's rasteriser walks each edge on a grid five times finer, and flips the fill wherever the
// walk passes a column's centre. The functions below find that place without walking.
constexpr int FINE = 5;

SHARED_FN int fine_coordinate(float x, float origin, float scale) {
  return int(clamp(FINE * double((x - origin) * scale) + 0.5, -1e9, 1e9));
}

SHARED_FN int walk(int start, double slope, int steps) { return int(start + slope * steps + 0.5); }

// The fine row at which the edge steps from fine column `u` to `u + 1`. Needs x0 <= u < x1.
SHARED_FN int crossing(int x0, int y0, int x1, int y1, int u) {
  int dx = x1 - x0, dy = y1 - y0;
  if (dx >= greater(dy, -dy)) {
    double slope = double(dy) / dx;
    return lesser(walk(y0, slope, u - x0), walk(y0, slope, u - x0 + 1));
  }
  bool rightward = dy > 0;  // steep edges are walked downwards
  int x = rightward ? x0 : x1, before = 0, after = greater(dy, -dy);
  double slope = double(rightward ? dx : -dx) / after;
  while (after - before > 1) {
    int middle = before + (after - before) / 2;
    if ((walk(x, slope, middle) > u) == rightward) after = middle; else before = middle;
  }
  return lesser(y0, y1) + before;
}

// Bit i says whether row `top + i` of the column lies inside any of the object's polygons.
SHARED_FN u64 polygon_rows(const MaskTargetArgs& a, i64 roi, int column, int top) {
  Box box = a.boxes[roi];
  float left = clamp(box.x1, 0.f, a.image_sizes[2 * roi + 1] - 1);
  float upper = clamp(box.y1, 0.f, a.image_sizes[2 * roi] - 1);
  float scale_x = float(double(a.side) / greater(box.x2 - box.x1, 1e-3f));
  float scale_y = float(double(a.side) / greater(box.y2 - box.y1, 1e-3f));
  int centre = FINE * column + FINE / 2, end_polygon = lesser(a.spans[roi].end_polygon, int(a.polygons));
  u64 united = 0;
  for (int polygon = greater(a.spans[roi].first_polygon, 0); polygon < end_polygon; ++polygon) {
    int first = greater(a.vertex_starts[polygon], 0);
    int end = lesser(a.vertex_starts[polygon + 1], int(a.num_vertices));
    if (end <= first) continue;
    u64 inside = 0;
    int previous = end - 1, x0 = fine_coordinate(a.vertices[previous].x, left, scale_x);
    for (int i = first; i < end; previous = i++) {
      int x1 = fine_coordinate(a.vertices[i].x, left, scale_x);
      if ((x0 > centre) != (x1 > centre)) {
        int y0 = fine_coordinate(a.vertices[previous].y, upper, scale_y);
        int y1 = fine_coordinate(a.vertices[i].y, upper, scale_y);
        int v = x0 < x1 ? crossing(x0, y0, x1, y1, centre) : crossing(x1, y1, x0, y0, centre);
        int row = (greater(v, 0) + FINE / 2) / FINE - top;
        if (row < 64) inside ^= ~0ull << greater(row, 0);
      }
      x0 = x1;
    }
    united |= inside;
  }
  return united;
}

// The two input pixels that bilinear resizing of the rounded crop [low, high) blends for `index`.
struct Blend {
  int low, high;
  float beyond;
};

SHARED_FN Blend blend(float low, float high, float size, int index, i64 side) {
  size = clamp(size, 1.f, 1e6f);
  int first = int(clamp(rintf(low), 0.f, size - 1));
  int length = greater(int(clamp(rintf(high), 0.f, size)) - first, 1);
  float at = greater(float(length) / float(side) * (float(index) + 0.5f) - 0.5f, 0.f);
  int near = lesser(int(at), length - 1);
  return {first + near, first + lesser(near + 1, length - 1), at - float(near)};
}

SHARED_FN float bitmap_at(const MaskTargetArgs& a, i64 roi, float x, float y) {
  Frame frame = a.frames[roi];
  float u = floorf(x * frame.scale_x + frame.shift_x);
  float v = floorf(y * frame.scale_y + frame.shift_y);
  if (!(u >= 0 && u < frame.width && v >= 0 && v < frame.height)) return 0;
  double position = double(u) * frame.height + v;
  int first = greater(a.spans[roi].first_run, 0), end = lesser(a.spans[roi].end_run, int(a.num_runs));
  int low = first, high = end;
  while (low < high) {
    int middle = low + (high - low) / 2;
    if (a.run_ends[middle] > position) high = middle; else low = middle + 1;
  }
  return low < end && (low - first) % 2;
}

SHARED_FN float bitmap_pixel(const MaskTargetArgs& a, i64 roi, int x, int y) {
  return bitmap_at(a, roi, float(x) + 0.5f, float(y) + 0.5f);
}

SHARED_FN float cell_centre(float low, float high, int index, i64 side) {
  return low + (float(index) + 0.5f) * ((high - low) / float(side));
}

SHARED_FN void draw_column(const MaskTargetArgs& a, i64 roi, int column) {
  float* out = a.targets + roi * a.side * a.side + column;
  if (!is_finite(a.boxes[roi])) {
    for (int row = 0; row < a.side; ++row) out[row * a.side] = 0;
    return;
  }
  if (a.spans[roi].end_run <= a.spans[roi].first_run) {
    u64 rows = 0;
    for (int row = 0; row < a.side; ++row) {
      if (row % 64 == 0) rows = polygon_rows(a, roi, column, row);
      out[row * a.side] = float(rows >> row % 64 & 1);
    }
    return;
  }
  Box box = a.boxes[roi];
  if (a.frames[roi].threshold < 0) {
    float x = cell_centre(box.x1, box.x2, column, a.side);
    for (int row = 0; row < a.side; ++row) {
      out[row * a.side] = bitmap_at(a, roi, x, cell_centre(box.y1, box.y2, row, a.side));
    }
    return;
  }
  Blend x = blend(box.x1, box.x2, a.image_sizes[2 * roi + 1], column, a.side);
  for (int row = 0; row < a.side; ++row) {
    Blend y = blend(box.y1, box.y2, a.image_sizes[2 * roi], row, a.side);
    float above = (1 - x.beyond) * bitmap_pixel(a, roi, x.low, y.low) +
                  x.beyond * bitmap_pixel(a, roi, x.high, y.low);
    float below = (1 - x.beyond) * bitmap_pixel(a, roi, x.low, y.high) +
                  x.beyond * bitmap_pixel(a, roi, x.high, y.high);
    out[row * a.side] = (1 - y.beyond) * above + y.beyond * below > a.frames[roi].threshold;
  }
}
