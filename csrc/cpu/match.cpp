#include "../boxes.h"
#include "cpu.h"

namespace {

constexpr int BLOCK = 512;

// A run of one image's candidates, stored column by column.
struct Block {
  float x1[BLOCK], y1[BLOCK], x2[BLOCK], y2[BLOCK];
  i64 image, first;
  int size;

  Block(const MatchArgs& a, i64 index) {
    const i64 blocks = ceil_div(a.count, BLOCK);
    image = index / blocks, first = index % blocks * BLOCK;
    size = int(std::min<i64>(BLOCK, a.count - first));
    const Box* boxes = a.candidates + image * a.candidate_stride + first;
    for (int i = 0; i < size; ++i) {
      x1[i] = boxes[i].x1, y1[i] = boxes[i].y1, x2[i] = boxes[i].x2, y2[i] = boxes[i].y2;
    }
  }
};

VECTORISED void raise_best(const MatchArgs& a, i64 index) {
  const Block b(a, index);
  const float extent = float(a.extent);
  std::vector<float> highest(used_slots(a, b.image));
  for (size_t slot = 0; slot < highest.size(); ++slot) {
    const Box truth = a.truth[b.image * a.slots + slot];
    float top = 0;
#pragma omp simd reduction(max : top)
    for (int i = 0; i < b.size; ++i) {
      top = greater(top, iou(truth, {b.x1[i], b.y1[i], b.x2[i], b.y2[i]}, extent));
    }
    highest[slot] = top;
  }
  float* best = a.best + b.image * a.slots;
#pragma omp critical
  for (size_t slot = 0; slot < highest.size(); ++slot) best[slot] = greater(best[slot], highest[slot]);
}

VECTORISED void assign(const MatchArgs& a, i64 index) {
  const Block b(a, index);
  const float extent = float(a.extent);
  float top[BLOCK];
  int choice[BLOCK], rescued[BLOCK] = {};
  std::fill_n(top, BLOCK, -1.f);
  std::fill_n(choice, BLOCK, BACKGROUND);
  for (int slot = 0; slot < used_slots(a, b.image); ++slot) {
    const Box truth = a.truth[b.image * a.slots + slot];
    const float best = a.best ? a.best[b.image * a.slots + slot] : 0;
#pragma omp simd
    for (int i = 0; i < b.size; ++i) {
      const float overlap = iou(truth, {b.x1[i], b.y1[i], b.x2[i], b.y2[i]}, extent);
      rescued[i] |= (overlap == best) & (best > 0);
      choice[i] = overlap > top[i] ? slot : choice[i];
      top[i] = greater(overlap, top[i]);
    }
  }
  int* matches = a.matches + b.image * a.count + b.first;
  for (int i = 0; i < b.size; ++i) matches[i] = match_of(a, choice[i], top[i], rescued[i]);
}

}  // namespace

EXPORT void match_best(const MatchArgs* a, int threads) {
  parallel_for(a->images * ceil_div(a->count, BLOCK), threads, [&](i64 i) { raise_best(*a, i); });
}

EXPORT void match_assign(const MatchArgs* a, int threads) {
  parallel_for(a->images * ceil_div(a->count, BLOCK), threads, [&](i64 i) { assign(*a, i); });
}
