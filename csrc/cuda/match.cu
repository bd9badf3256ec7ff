// One thread a candidate, one row of blocks an image.
#include "../boxes.h"

extern "C" __global__ void match_best(const MatchArgs a) {
  const i64 image = blockIdx.y, index = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index >= a.count) return;
  const Box box = a.candidates[image * a.candidate_stride + index];
  for (int slot = 0, used = used_slots(a, image); slot < used; ++slot) {
    const float overlap = iou(a.truth[image * a.slots + slot], box, float(a.extent));
    float* best = a.best + image * a.slots + slot;
    // Floats that are not negative are ordered like their bits.
    if (overlap > 0 && overlap > *best) atomicMax(reinterpret_cast<unsigned*>(best), bits_of(overlap));
  }
}

extern "C" __global__ void match_assign(const MatchArgs a) {
  const i64 image = blockIdx.y, index = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index >= a.count) return;
  const Box box = a.candidates[image * a.candidate_stride + index];
  float top = -1;
  int choice = BACKGROUND;
  bool rescued = false;
  for (int slot = 0, used = used_slots(a, image); slot < used; ++slot) {
    const float overlap = iou(a.truth[image * a.slots + slot], box, float(a.extent));
    rescued |= a.best && overlap > 0 && overlap == a.best[image * a.slots + slot];
    if (overlap > top) top = overlap, choice = slot;
  }
  a.matches[image * a.count + index] = match_of(a, choice, top, rescued);
}
