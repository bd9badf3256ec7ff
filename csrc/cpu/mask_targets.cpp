#include "../mask_targets.h"

#include "cpu.h"

namespace {

VECTORISED void draw_roi(const MaskTargetArgs& a, i64 roi) {
  for (int column = 0; column < a.side; ++column) draw_column(a, roi, column);
}

}  // namespace

EXPORT void mask_targets(const MaskTargetArgs* a, int threads) {
  parallel_for(a->rois, threads, [&](i64 roi) { draw_roi(*a, roi); });
}
