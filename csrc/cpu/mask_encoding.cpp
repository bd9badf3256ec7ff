// Resizes each mask into its box and writes COCO's compressed counts, without a full-size bitmap.
#include "mask_encoding.h"

#include "cpu.h"

namespace {

constexpr i64 FAR = 1ll << 40;  // keeps sums of corners from overflowing

class CountWriter {
 public:
  CountWriter(char* text, i64 capacity) : text_(text), capacity_(capacity) {}

  // Ends the current run before the pixel at this column-major position.
  void end_run(i64 position) {
    const i64 count = position - start_;
    i64 rest = runs_ > 2 ? count - recent_[runs_ % 2] : count;
    recent_[runs_++ % 2] = count;
    start_ = position;
    for (bool more = true; more; ++length) {
      const int digit = int(rest & 31);
      rest >>= 5;
      more = rest != (digit & 16 ? -1 : 0);
      if (length < capacity_) text_[length] = char(48 + digit + 32 * more);
    }
  }

  i64 length = 0;

 private:
  char* text_;
  i64 capacity_, start_ = 0, runs_ = 0, recent_[2] = {};
};

struct Source {
  int low, high;
  float beyond;
};

// Where the centre of a window's pixel lies on a grid of `side` cells from `start` to `end`.
SHARED_FN Source source_of(i64 index, float start, float end, i64 side) {
  const float place = float(side) / (end - start) * (float(index) + 0.5f - start) - 0.5f;
  const float at = clamp(place, 0.f, float(side - 1));
  const int low = int(at);
  return {low, lesser(low + 1, int(side - 1)), at - float(low)};
}

VECTORISED void encode(const EncodeArgs& a, i64 index) {
  i64 window[4];
  for (int i = 0; i < 4; ++i) window[i] = clamp(a.windows[4 * index + i], -FAR, FAR);
  const float* mask = a.masks + index * a.side * a.side;
  const float* span = a.spans + 4 * index;
  const i64 left = greater(window[0], 0ll), right = lesser(window[2] + 1, a.width);
  const i64 top = greater(window[1], 0ll), rows = greater(lesser(window[3] + 1, a.height) - top, 0ll);
  const float threshold = float(a.threshold);

  // Rows that blend the same two mask rows form a band. Most bands lie wholly on one side.
  std::vector<Source> ys(rows);
  std::vector<i64> bands;
  for (i64 y = 0; y < rows; ++y) {
    ys[y] = source_of(top + y - window[1], span[1], span[3], a.side);
    if (y == 0 || ys[y].low != ys[y - 1].low) bands.push_back(y);
  }
  bands.push_back(rows);

  CountWriter writer(a.text + index * a.capacity, a.capacity);
  std::vector<float> column(a.side);
  bool inside = false;
  auto set = [&](bool value, i64 position) {
    if (value != inside) writer.end_run(position);
    inside = value;
  };
  for (i64 x = left; x < right && rows > 0; ++x) {
    const Source s = source_of(x - window[0], span[0], span[2], a.side);
    for (i64 y = 0; y < a.side; ++y) {
      column[y] = (1 - s.beyond) * mask[y * a.side + s.low] + s.beyond * mask[y * a.side + s.high];
    }
    const i64 origin = x * a.height + top;
    for (size_t band = 0; band + 1 < bands.size(); ++band) {
      const float above = column[ys[bands[band]].low], below = column[ys[bands[band]].high];
      if ((above > threshold) == (below > threshold)) {
        set(above > threshold, origin + bands[band]);
        continue;
      }
      for (i64 y = bands[band]; y < bands[band + 1]; ++y) {
        set((1 - ys[y].beyond) * above + ys[y].beyond * below > threshold, origin + y);
      }
    }
    const bool joins_next_column = rows == a.height && x + 1 < right;
    if (!joins_next_column && origin + rows < a.width * a.height) set(false, origin + rows);
  }
  writer.end_run(a.width * a.height);
  a.lengths[index] = writer.length;
}

}  // namespace

EXPORT void encode_masks(const EncodeArgs* a, int threads) {
  parallel_for(a->count, threads, [&](i64 index) { encode(*a, index); });
}
