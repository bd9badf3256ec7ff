// 3x3 convolutions in float32 by Winograd's F(4x4, 3x3), which needs a quarter of the products.
//
// A tile is 4x4 outputs and their 6x6 inputs. Tiles and weights are transformed to 36 points, where
// the convolution is one matrix product a point. Maps are channels-last, with channels in multiples
// of 16, and the padding is 1. No sum's order depends on the number of threads.
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC optimize("fp-contract=fast")
#endif
#include "winograd.h"

#include "cpu.h"

namespace {

typedef float Lanes __attribute__((vector_size(32), aligned(4), may_alias));
constexpr int LANES = 8, PANEL = 16, ROWS = 6, POINTS = 36;
constexpr i64 BLOCK_TILES = 48, FEW_TILES = 96, SUMMED_TILES = 192;
constexpr i64 SKEW = 16;  // keeps the planes of the points out of each other's cache sets

// The points are 0, +-A, +-B and infinity. These round several times less than +-1 and +-2.
constexpr float A = 0.625f, B = 1.5f, A2 = A * A, B2 = B * B;
constexpr float N0 = 1 / (A2 * B2), NA = 1 / (2 * A2 * (A2 - B2)), NB = 1 / (2 * B2 * (B2 - A2));
struct OfInput {
  static constexpr int rows = 6, columns = 6;
  static constexpr float at[6][6] = {
      {A2 * B2, 0, -A2 - B2, 0, 1, 0}, {0, -A * B2, -B2, A, 1, 0}, {0, A * B2, -B2, -A, 1, 0},
      {0, -B * A2, -A2, B, 1, 0},      {0, B * A2, -A2, -B, 1, 0}, {0, A2 * B2, 0, -A2 - B2, 0, 1}};
};
struct OfWeight {
  static constexpr int rows = 6, columns = 3;
  static constexpr float at[6][3] = {{N0, 0, 0},            {NA, NA * A, NA * A2},  {NA, -NA * A, NA * A2},
                                     {NB, NB * B, NB * B2}, {NB, -NB * B, NB * B2}, {0, 0, 1}};
};
struct ToOutput {
  static constexpr int rows = 4, columns = 6;
  static constexpr float at[4][6] = {
      {1, 1, 1, 1, 1, 0}, {0, A, -A, B, -B, 0}, {0, A2, A2, B2, B2, 0}, {0, A * A2, -A * A2, B * B2, -B * B2, 1}};
};

// Multiplies a square by the matrix M, or by its transpose, from both sides.
template <class M, bool TRANSPOSED, class Load, class Store> SHARED_FN void transform(Load load, Store store) {
  constexpr int OUT = TRANSPOSED ? M::columns : M::rows, IN = TRANSPOSED ? M::rows : M::columns;
  auto along = [](const Lanes* line, int row, Lanes& sum) __attribute__((always_inline)) {
    bool is_first = true;
#pragma GCC unroll 6
    for (int i = 0; i < IN; ++i) {
      const float factor = TRANSPOSED ? M::at[i][row] : M::at[row][i];
      if (factor == 0) continue;
      sum = is_first ? factor * line[i] : sum + factor * line[i];
      is_first = false;
    }
  };
  Lanes half[OUT][IN], line[IN], value;
  for (int x = 0; x < IN; ++x) {
#pragma GCC unroll 6
    for (int y = 0; y < IN; ++y) load(y, x, line[y]);
#pragma GCC unroll 6
    for (int y = 0; y < OUT; ++y) along(line, y, half[y][x]);
  }
  for (int y = 0; y < OUT; ++y) {
#pragma GCC unroll 6
    for (int x = 0; x < OUT; ++x) along(half[y], x, value), store(y, x, value);
  }
}

#define INLINE __attribute__((always_inline))
SHARED_FN Lanes& lanes(const float* at) { return *reinterpret_cast<Lanes*>(const_cast<float*>(at)); }

// `out` [6, 16] becomes, or gains, `left` [6, depth] times the panel `right` [depth, 16].
template <bool ADDS>
SHARED_FN void multiply(const float* left, i64 row_step, i64 depth_step, const float* right, i64 depth, float* out) {
  Lanes sums[ROWS][2] = {};
#pragma GCC unroll 2
  for (i64 i = 0; i < depth; ++i, left += depth_step, right += PANEL) {
    const Lanes low = lanes(right), high = lanes(right + LANES);
#pragma GCC unroll 6
    for (int row = 0; row < ROWS; ++row) {
      sums[row][0] += left[row * row_step] * low;
      sums[row][1] += left[row * row_step] * high;
    }
  }
#pragma GCC unroll 6
  for (int row = 0; row < ROWS; ++row) {
    Lanes &low = lanes(out + row * PANEL), &high = lanes(out + row * PANEL + LANES);
    low = ADDS ? low + sums[row][0] : sums[row][0];
    high = ADDS ? high + sums[row][1] : sums[row][1];
  }
}

struct Tile {
  i64 pixel, top, left;  // `pixel` counts through all images, to the tile's first output

  SHARED_FN Tile(const WinogradArgs& a, i64 index) {
    const i64 columns = ceil_div(a.width, 4), rows = ceil_div(a.height, 4);
    top = index / columns % rows * 4, left = index % columns * 4;
    pixel = (index / (columns * rows) * a.height + top) * a.width + left;
  }
  SHARED_FN bool has(const WinogradArgs& a, int y, int x) const {
    return u64(top + y) < u64(a.height) && u64(left + x) < u64(a.width);
  }
};

SHARED_FN i64 tile_count(const WinogradArgs& a) { return a.images * ceil_div(a.height, 4) * ceil_div(a.width, 4); }

// One tile of a map to its points. A point's channels go in panels, `panel_step` apart.
template <class M, bool TRANSPOSED, int MARGIN>
SHARED_FN void spread(const WinogradArgs& a, const float* map, i64 channels, i64 index, float* out, i64 plane,
                      i64 panel_step) {
  const Tile tile(a, index);
  const bool is_inside = tile.has(a, -MARGIN, -MARGIN) && tile.has(a, 3 + MARGIN, 3 + MARGIN);
  const i64 width = a.width, start = (tile.pixel - MARGIN * (width + 1)) * channels;
  for (i64 c = 0; c < channels; c += LANES) {
    float* to = out + c / PANEL * panel_step + c % PANEL;
    transform<M, TRANSPOSED>(
        [&](int y, int x, Lanes& value) INLINE {
          const bool exists = is_inside || tile.has(a, y - MARGIN, x - MARGIN);
          value = exists ? lanes(map + (start + (y * width + x) * channels + c)) : Lanes{};
        },
        [&](int y, int x, const Lanes& value) INLINE { lanes(to + (6 * y + x) * plane) = value; });
  }
}

// Each thread keeps its scratch memory, whose pages would otherwise fault at every call.
enum Use { SHARED, OWN };
template <Use> float* scratch(i64 count) {
  thread_local std::vector<float> memory;
  if (i64(memory.size()) < count + PANEL) memory.resize(count + PANEL);
  return reinterpret_cast<float*>((reinterpret_cast<u64>(memory.data()) + 63) / 64 * 64);
}

// One panel of outputs, as [36, inputs, 16].
SHARED_FN i64 weight_plane(const WinogradArgs& a) { return a.inputs * PANEL + SKEW; }

VECTORISED void spread_weights(const WinogradArgs& a, i64 panel, float* out) {
  const i64 plane = weight_plane(a), *steps = a.strides, s = steps[0];
  for (i64 c = 0; c < a.inputs; ++c) {
    for (i64 k = 0; k < PANEL; k += LANES) {
      const float* from = a.weight + (panel * PANEL + k) * s + c * steps[1];
      transform<OfWeight, false>(
          [&](int y, int x, Lanes& value) INLINE {
            const float* at = from + (a.flipped ? 2 - y : y) * steps[2] + (a.flipped ? 2 - x : x) * steps[3];
            value = s == 1 ? lanes(at)
                           : Lanes{at[0], at[s], at[2 * s], at[3 * s], at[4 * s], at[5 * s], at[6 * s], at[7 * s]};
          },
          [&](int y, int x, const Lanes& value) INLINE { lanes(out + (6 * y + x) * plane + c * PANEL + k) = value; });
    }
  }
}

// The points of some tiles of the input, [36, rows, inputs]. The last tile fills up the rows.
struct Block {
  i64 first, count, rows, line, plane, product_plane;
  float* points = nullptr;

  Block(const WinogradArgs& a, i64 first, i64 count) : first(first), count(count) {
    rows = ceil_div(count, ROWS) * ROWS, line = a.inputs + SKEW;
    plane = rows * line + SKEW, product_plane = rows * PANEL + SKEW;
  }
};

VECTORISED void spread_row(const WinogradArgs& a, const Block& b, i64 t) {
  spread<OfInput, false, 1>(a, a.x, a.inputs, b.first + lesser(t, b.count - 1), b.points + t * b.line, b.plane, PANEL);
}

VECTORISED void convolve(const WinogradArgs& a, const Block& b, i64 panel, const float* weights, float* products) {
  const i64 line = b.line, plane = b.product_plane;
  for (int point = 0; point < POINTS; ++point) {
    for (i64 t = 0; t < b.rows; t += ROWS) {
      multiply<false>(b.points + point * b.plane + t * line, line, 1, weights + point * weight_plane(a), a.inputs,
                      products + point * plane + t * PANEL);
    }
  }
  for (i64 t = 0; t < b.count; ++t) {
    const Tile tile(a, b.first + t);
    for (i64 k = 0; k < PANEL; k += LANES) {
      const i64 channel = panel * PANEL + k;
      const Lanes bias = a.bias ? lanes(a.bias + channel) : Lanes{};
      transform<ToOutput, false>(
          [&](int y, int x, Lanes& value) INLINE { value = lanes(products + (6 * y + x) * plane + t * PANEL + k); },
          [&](int y, int x, const Lanes& value) INLINE {
            if (!tile.has(a, y, x)) return;
            const i64 at = (tile.pixel + y * a.width + x) * a.outputs + channel;
            const Lanes sum = a.residual ? value + bias + lanes(a.residual + at) : value + bias;
            lanes(a.y + at) = a.relu ? (sum < 0 ? Lanes{} : sum) : sum;
          });
    }
  }
}

// The points of up to SUMMED_TILES tiles: of the input in panels, and of the output's gradient.
struct Summands {
  i64 first, count, input_plane, output_plane, rows, sum_plane;
  float *inputs, *outputs;
};

VECTORISED void spread_both(const WinogradArgs& a, const Summands& s, i64 t) {
  spread<OfInput, false, 1>(a, a.x, a.inputs, s.first + t, s.inputs + t * PANEL, s.input_plane, s.count * PANEL);
  spread<ToOutput, true, 0>(a, a.y, a.outputs, s.first + t, s.outputs + t * (a.outputs + SKEW), s.output_plane, PANEL);
}

// The sums of one panel of inputs are [36, rows, 16]. Rows past the outputs mean nothing.
VECTORISED void add_up(const WinogradArgs& a, const Summands& s, i64 point, i64 panel, float* sums) {
  const float* right = s.inputs + point * s.input_plane + panel * s.count * PANEL;
  for (i64 k = 0; k < a.outputs; k += ROWS) {
    const float* left = s.outputs + point * s.output_plane + k;
    float* out = sums + point * s.sum_plane + k * PANEL;
    s.first ? multiply<true>(left, 1, a.outputs + SKEW, right, s.count, out)
            : multiply<false>(left, 1, a.outputs + SKEW, right, s.count, out);
  }
}

VECTORISED void gather_weights(const WinogradArgs& a, i64 plane, i64 panel, const float* sums) {
  const i64 s = a.strides[1];
  for (i64 k = 0; k < a.outputs; ++k) {
    for (i64 c = 0; c < PANEL; c += LANES) {
      float* to = a.weight + k * a.strides[0] + (panel * PANEL + c) * s;
      transform<OfWeight, true>(
          [&](int y, int x, Lanes& value) INLINE { value = lanes(sums + (6 * y + x) * plane + k * PANEL + c); },
          [&](int y, int x, const Lanes& value) INLINE {
            float* at = to + y * a.strides[2] + x * a.strides[3];
            if (s == 1) lanes(at) = value;
            for (int lane = 0; lane < LANES && s != 1; ++lane) at[lane * s] = value[lane];
          });
    }
  }
}

}  // namespace

// Whichever is smaller, the tiles or the weights, is transformed once and shared. The other is
// transformed a piece at a time, and used while it is in the cache.
EXPORT void winograd_forward(const WinogradArgs* args, int threads) {
  const WinogradArgs& a = *args;
  const i64 tiles = tile_count(a), panels = a.outputs / PANEL, each_panel = POINTS * weight_plane(a);
  if (tiles <= FEW_TILES) {
    Block all(a, 0, tiles);
    all.points = scratch<SHARED>(POINTS * all.plane);
    parallel_for(all.rows, threads, [&](i64 t) { spread_row(a, all, t); });
    return parallel_for(panels, threads, [&](i64 panel) {
      float* weights = scratch<OWN>(each_panel + POINTS * all.product_plane);
      spread_weights(a, panel, weights);
      convolve(a, all, panel, weights, weights + each_panel);
    });
  }
  float* weights = scratch<SHARED>(panels * each_panel);
  parallel_for(panels, threads, [&](i64 panel) { spread_weights(a, panel, weights + panel * each_panel); });
  const i64 rounds = ceil_div(tiles, BLOCK_TILES * threads), each = ceil_div(tiles, rounds * threads * ROWS) * ROWS;
  parallel_for(ceil_div(tiles, each), threads, [&](i64 index) {
    Block block(a, index * each, lesser(each, tiles - index * each));
    block.points = scratch<OWN>(POINTS * (block.plane + block.product_plane));
    for (i64 t = 0; t < block.rows; ++t) spread_row(a, block, t);
    for (i64 panel = 0; panel < panels; ++panel) {
      convolve(a, block, panel, weights + panel * each_panel, block.points + POINTS * block.plane);
    }
  });
}

EXPORT void winograd_weight_gradient(const WinogradArgs* args, int threads) {
  const WinogradArgs& a = *args;
  const i64 tiles = tile_count(a), each = ceil_div(tiles, ceil_div(tiles, SUMMED_TILES)), panels = a.inputs / PANEL;
  Summands s = {0, 0, each * a.inputs + SKEW, each * (a.outputs + SKEW) + SKEW, ceil_div(a.outputs, ROWS) * ROWS};
  s.sum_plane = s.rows * PANEL + SKEW;
  const i64 each_panel = POINTS * s.sum_plane, kept = tiles > FEW_TILES ? panels * each_panel : 0;
  float* sums = scratch<SHARED>(kept + POINTS * (s.input_plane + s.output_plane));
  s.inputs = sums + kept, s.outputs = s.inputs + POINTS * s.input_plane;
  for (; s.first < tiles; s.first += each) {
    s.count = lesser(each, tiles - s.first);
    parallel_for(s.count, threads, [&](i64 t) { spread_both(a, s, t); });
    if (!kept) break;
    parallel_for(POINTS, threads, [&](i64 point) {
      for (i64 panel = 0; panel < panels; ++panel) add_up(a, s, point, panel, sums + panel * each_panel);
    });
  }
  parallel_for(panels, threads, [&](i64 panel) {
    float* own = kept ? sums + panel * each_panel : scratch<OWN>(each_panel);
    for (int point = 0; point < POINTS && !kept; ++point) add_up(a, s, point, panel, own);
    gather_weights(a, s.sum_plane, panel, own);
  });
}
