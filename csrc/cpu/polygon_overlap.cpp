#include "../polygons.h"
#include "cpu.h"

EXPORT void polygon_overlap(const PolygonOverlapArgs* a, int threads) {
  parallel_for(a->count, threads, [&](i64 pair) { measure_pair(*a, pair); });
}
