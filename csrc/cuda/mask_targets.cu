#include "../mask_targets.h"

extern "C" __global__ void mask_targets(const MaskTargetArgs a) {
  const i64 index = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index < a.rois * a.side) draw_column(a, index / a.side, int(index % a.side));
}
