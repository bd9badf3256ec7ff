// One block. For each survivor in turn, its threads share out the weaker boxes.
#include "../polygons.h"

extern "C" __global__ void __launch_bounds__(512) rotated_nms(const RotatedNmsArgs a) {
  for (i64 stronger = 0; stronger < a.count; ++stronger) {
    if (!a.keep[stronger]) continue;  // It was settled before the last barrier, so all threads agree.
    for (i64 weaker = stronger + 1 + threadIdx.x; weaker < a.count; weaker += blockDim.x) {
      suppress_if_covered(a, stronger, weaker);
    }
    __syncthreads();
  }
}
