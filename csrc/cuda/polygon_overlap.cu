#include "../polygons.h"

extern "C" __global__ void polygon_overlap(const PolygonOverlapArgs a) {
  const i64 pair = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (pair < a.count) measure_pair(a, pair);
}
