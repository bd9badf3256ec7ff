// One task a head of an image, so that no two threads add to the same gradient.
#include "deformable_attention.h"

#include "cpu.h"

namespace {

// The four pixels around a point, row by row. One outside the map is replaced, and counts as 0.
struct Around {
  i64 pixels[4];
  float inside[4], right, down;
};

SHARED_FN Around around(const float* location, Level level) {
  const float x = clamp(location[0] * float(level.width) - 0.5f, -2.f, float(level.width + 1));
  const float y = clamp(location[1] * float(level.height) - 0.5f, -2.f, float(level.height + 1));
  const int left = int(x + 2) - 2, top = int(y + 2) - 2;
  // A location that is not a number must spoil the result, so that the run notices.
  const float spoil = location[0] != location[0] || location[1] != location[1] ? NAN : 0;
  Around found{{}, {}, x - float(left) + spoil, y - float(top)};
  for (int corner = 0; corner < 4; ++corner) {
    const int column = left + corner % 2, row = top + corner / 2;
    const bool inside = (unsigned(column) < unsigned(level.width)) & (unsigned(row) < unsigned(level.height));
    found.pixels[corner] = level.first + inside * (i64(row) * level.width + column);
    found.inside[corner] = inside;
  }
  return found;
}

typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));

SHARED_FN void add_scaled(float* to, const float* from, float factor, i64 count) {
  i64 i = 0;
  for (; i + 4 <= count; i += 4) *(Four*)(to + i) += factor * *(const Four*)(from + i);
  for (; i < count; ++i) to[i] += factor * from[i];
}

SHARED_FN float dot(const float* a, const float* b, i64 count) {
  Four parts = {};
  i64 i = 0;
  for (; i + 4 <= count; i += 4) parts += *(const Four*)(a + i) * *(const Four*)(b + i);
  float sum = (parts[0] + parts[2]) + (parts[1] + parts[3]);
  for (; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

// CHANNELS that are known here let the compiler unroll its loops; 0 stands for any other number.
template <bool BACKWARD, int CHANNELS> VECTORISED void run_head(const AttentionArgs& a, i64 image, i64 head) {
  const i64 channels = CHANNELS ? CHANNELS : a.channels;
  const i64 origin = (image * a.heads + head) * a.pixels * channels;
  for (i64 query = 0; query < a.queries; ++query) {
    const i64 row = (image * a.queries + query) * a.heads + head;
    float* sum = a.sums + row * channels;
    if (!BACKWARD) std::fill_n(sum, channels, 0.f);
    for (i64 point = 0; point < a.points; ++point) {
      const i64 index = row * a.points + point;
      const Level level = a.levels[point];
      const Around at = around(a.locations + 2 * index, level);
      const float weight = a.weights[index];
      const float shares[4] = {(1 - at.right) * (1 - at.down), at.right * (1 - at.down),
                               (1 - at.right) * at.down, at.right * at.down};
      float dots[4];
      for (int corner = 0; corner < 4; ++corner) {
        const i64 offset = origin + at.pixels[corner] * channels;
        const float factor = weight * shares[corner] * at.inside[corner];
        if (BACKWARD) {
          add_scaled(a.of_values + offset, sum, factor, channels);
          dots[corner] = at.inside[corner] * dot(sum, a.values + offset, channels);
        } else {
          add_scaled(sum, a.values + offset, factor, channels);
        }
      }
      if (BACKWARD) {
        const float along_x = (dots[1] - dots[0]) * (1 - at.down) + (dots[3] - dots[2]) * at.down;
        const float along_y = (dots[2] - dots[0]) * (1 - at.right) + (dots[3] - dots[1]) * at.right;
        a.of_locations[2 * index] = weight * float(level.width) * along_x;
        a.of_locations[2 * index + 1] = weight * float(level.height) * along_y;
        a.of_weights[index] = dots[0] * shares[0] + dots[1] * shares[1] + dots[2] * shares[2] + dots[3] * shares[3];
      }
    }
  }
}

template <bool BACKWARD> void run(const AttentionArgs& a, int threads) {
  parallel_for(a.images * a.heads, threads, [&](i64 task) {
    const i64 image = task / a.heads, head = task % a.heads;
    if (a.channels == 16) run_head<BACKWARD, 16>(a, image, head);
    else if (a.channels == 32) run_head<BACKWARD, 32>(a, image, head);
    else run_head<BACKWARD, 0>(a, image, head);
  });
}

}  // namespace

EXPORT void deformable_attention_forward(const AttentionArgs* a, int threads) { run<false>(*a, threads); }
EXPORT void deformable_attention_backward(const AttentionArgs* a, int threads) { run<true>(*a, threads); }
