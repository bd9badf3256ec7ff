#include "../boxes.h"
#include "cpu.h"

namespace {

constexpr i64 BLOCK = 128;  // survivors compared between looks for an early exit

// Each candidate meets only the survivors so far, which are stored column by column.
VECTORISED void suppress_segment(const NmsArgs& a, i64 segment) {
  const i64 first = segment * a.count, room = std::min(a.count, a.limit);
  const float threshold = float(a.threshold), extent = float(a.extent);
  std::vector<float> x1(room), y1(room), x2(room), y2(room);
  int* labels = a.survivors + first;
  i64 kept = 0;
  for (i64 i = first; i < first + a.count && kept < room; ++i) {
    if (!a.valid[i]) continue;
    const Box box = a.boxes[i];
    const int label = a.labels ? a.labels[i] : 0;
    int suppressed = 0;
    for (i64 start = 0; start < kept && !suppressed; start += BLOCK) {
      const i64 end = std::min(start + BLOCK, kept);
#pragma omp simd reduction(| : suppressed)
      for (i64 j = start; j < end; ++j) {
        suppressed |= (iou({x1[j], y1[j], x2[j], y2[j]}, box, extent) > threshold) & (labels[j] == label);
      }
    }
    if (suppressed) continue;
    x1[kept] = box.x1, y1[kept] = box.y1, x2[kept] = box.x2, y2[kept] = box.y2;
    labels[kept++] = label;
    a.keep[i] = true;
  }
}

}  // namespace

EXPORT void nms(const NmsArgs* a, int threads) {
  parallel_for(a->segments, threads, [&](i64 segment) { suppress_segment(*a, segment); });
}
