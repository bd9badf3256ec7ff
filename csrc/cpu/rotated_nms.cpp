#include "../polygons.h"
#include "cpu.h"

// Only survivors are compared with the rest, so a pile of boxes on one object costs one pass.
EXPORT void rotated_nms(const RotatedNmsArgs* arguments, int) {
  const RotatedNmsArgs a = *arguments;
  for (i64 stronger = 0; stronger < a.count; ++stronger) {
    if (!a.keep[stronger]) continue;
    for (i64 weaker = stronger + 1; weaker < a.count; ++weaker) suppress_if_covered(a, stronger, weaker);
  }
}
