#include "../roi_align.h"

#include "cpu.h"

namespace {

constexpr int TILE_HEIGHT = 16, TILE_WIDTH = 32;  // 512 KB at 256 channels: fits the L2 cache
constexpr int LANES = 64;                         // channels summed in registers

struct Weight {
  int pixel;
  float value;
};

// For each bin of one axis, the pixels in [first, last] that it reads, each once.
struct AxisWeights {
  std::vector<Weight> weights;
  size_t starts[MAX_BINS + 1];

  void fill(Axis axis, i64 bins, int first, int last) {
    weights.clear();
    for (int bin = 0; bin < bins; ++bin) {
      starts[bin] = weights.size();
      auto add = [&](int pixel, float value) {
        if (value == 0 || pixel < first || pixel > last) return;
        for (size_t i = weights.size(); i > starts[bin] && i + 2 > weights.size(); --i) {
          if (weights[i - 1].pixel == pixel) return void(weights[i - 1].value += value);
        }
        weights.push_back({pixel, value});
      };
      for (int sample = 0; sample < axis.samples; ++sample) {
        const Tap t = tap(axis, bin, sample);
        add(t.low, t.low_weight);
        add(t.high, t.high_weight);
      }
    }
    starts[bins] = weights.size();
  }
  const Weight* begin(i64 bin) const { return weights.data() + starts[bin]; }
  const Weight* end(i64 bin) const { return begin(bin + 1); }
};

template <class T>
SHARED_FN void pool_bin(const T* map, i64 width, i64 channels, const AxisWeights& ys, i64 row,
                        const AxisWeights& xs, i64 column, T* out, i64 lanes) {
  float sum[LANES] = {};
  for (const Weight* y = ys.begin(row); y != ys.end(row); ++y) {
    for (const Weight* x = xs.begin(column); x != xs.end(column); ++x) {
      const T* pixel = map + (y->pixel * width + x->pixel) * channels;
      const float weight = y->value * x->value;
#pragma omp simd
      for (i64 c = 0; c < lanes; ++c) sum[c] += weight * widen(pixel[c]);
    }
  }
#pragma omp simd
  for (i64 c = 0; c < lanes; ++c) store(out[c], sum[c]);
}

template <class T> VECTORISED void pool_roi(const RoiAlignArgs& a, i64 roi) {
  const i64 plane = a.planes[roi], channels = a.channels, size = a.out_height * a.out_width * channels;
  T* out = static_cast<T*>(a.pooled) + roi * size;
  if (plane < 0 || plane >= a.levels * a.images) return void(std::fill_n(out, size, T{}));
  const i64 level = plane / a.images, width = a.widths[level];
  const T* map = plane_data<T>(a, level, plane % a.images);
  thread_local AxisWeights ys, xs;
  ys.fill(y_axis(a, level, a.boxes[roi]), a.out_height, 0, int(a.heights[level] - 1));
  xs.fill(x_axis(a, level, a.boxes[roi]), a.out_width, 0, int(width - 1));
  for (i64 row = 0; row < a.out_height; ++row) {
    for (i64 column = 0; column < a.out_width; ++column, out += channels) {
      i64 c = 0;
      for (; c + LANES <= channels; c += LANES) {
        pool_bin(map + c, width, channels, ys, row, xs, column, out + c, LANES);
      }
      if (c < channels) pool_bin(map + c, width, channels, ys, row, xs, column, out + c, channels - c);
    }
  }
}

template <class T> VECTORISED void spread_into_tile(const RoiAlignArgs& a, i64 index) {
  const Tile tile = find_tile(a, index, TILE_HEIGHT, TILE_WIDTH);
  const i64 channels = a.channels, width = a.widths[tile.level], plane = tile.level * a.images + tile.image;
  const int bottom = int(std::min<i64>(tile.top + TILE_HEIGHT, a.heights[tile.level])) - 1;
  const int right = int(std::min<i64>(tile.left + TILE_WIDTH, width)) - 1;
  thread_local AxisWeights ys, xs;
  thread_local std::vector<float> scratch;
  scratch.resize(TILE_HEIGHT * TILE_WIDTH * channels);
  float* sums = scratch.data();
  bool touched[TILE_HEIGHT * TILE_WIDTH] = {};  // the other pixels of `sums` hold stale values

  for (i64 i = a.starts[plane]; i < a.starts[plane + 1]; ++i) {
    const i64 roi = a.order[i];
    const Axis down = y_axis(a, tile.level, a.boxes[roi]), across = x_axis(a, tile.level, a.boxes[roi]);
    if (!reaches(down, a.out_height, tile.top, bottom) || !reaches(across, a.out_width, tile.left, right)) continue;
    ys.fill(down, a.out_height, tile.top, bottom);
    xs.fill(across, a.out_width, tile.left, right);
    for (i64 row = 0; row < a.out_height; ++row) {
      for (i64 column = 0; column < a.out_width; ++column) {
        const T* from = static_cast<T*>(a.pooled) + ((roi * a.out_height + row) * a.out_width + column) * channels;
        for (const Weight* y = ys.begin(row); y != ys.end(row); ++y) {
          for (const Weight* x = xs.begin(column); x != xs.end(column); ++x) {
            const int pixel = (y->pixel - tile.top) * TILE_WIDTH + x->pixel - tile.left;
            float* to = sums + pixel * channels;
            if (!touched[pixel]) std::fill_n(to, channels, 0.f);
            touched[pixel] = true;
            const float weight = y->value * x->value;
#pragma omp simd
            for (i64 c = 0; c < channels; ++c) to[c] += weight * widen(from[c]);
          }
        }
      }
    }
  }

  for (int y = tile.top; y <= bottom; ++y) {
    for (int x = tile.left; x <= right; ++x) {
      const int pixel = (y - tile.top) * TILE_WIDTH + x - tile.left;
      const float* from = sums + pixel * channels;
      T* to = plane_data<T>(a, tile.level, tile.image) + (y * width + x) * channels;
      if (!a.accumulate) std::fill_n(to, channels, T{});
      if (!touched[pixel]) continue;
#pragma omp simd
      for (i64 c = 0; c < channels; ++c) store(to[c], widen(to[c]) + from[c]);
    }
  }
}

}  // namespace

#define DEFINE(T)                                                                          \
  EXPORT void roi_align_forward_##T(const RoiAlignArgs* a, int threads) {                  \
    parallel_for(a->rois, threads, [&](i64 roi) { pool_roi<T>(*a, roi); });                \
  }                                                                                        \
  EXPORT void roi_align_backward_##T(const RoiAlignArgs* a, int threads) {                 \
    i64 tiles = 0;                                                                         \
    for (i64 l = 0; l < a->levels; ++l) tiles += tiles_in_level(*a, l, TILE_HEIGHT, TILE_WIDTH); \
    parallel_for(tiles, threads, [&](i64 tile) { spread_into_tile<T>(*a, tile); });        \
  }
FOR_EACH_FLOAT_TYPE(DEFINE)
