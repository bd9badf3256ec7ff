// Winograd's transforms and products. winograd.cpp includes this once for each instruction set. It
// defines LANES; ROWS, the tiles whose sums fit in the registers; and PER_WORD, which is 2 where a
// word of points holds a pair of bfloat16 that a product sums over.

typedef float Lanes __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef unsigned Words __attribute__((vector_size(4 * LANES)));
typedef unsigned short Halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
constexpr int PANEL = 2 * LANES, POINTS = 36;
constexpr i64 BLOCK_TILES = 48, FEW_TILES = 96, SUMMED_TILES = 96;
constexpr i64 PIECE = 48;  // With few tiles, the weights of this many channels are transformed at a time.
constexpr i64 AHEAD = 8;  // Weights and pixels come from memory at long strides, so they are fetched this early.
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

SHARED_FN Lanes& lanes(const float* at) { return *reinterpret_cast<Lanes*>(const_cast<float*>(at)); }
SHARED_FN Lanes read(const float* at) { return lanes(at); }
SHARED_FN void write(float* at, const Lanes& value) { lanes(at) = value; }
SHARED_FN Lanes read(const bf16* at) {
  return Lanes(__builtin_convertvector(*reinterpret_cast<const Halves*>(at), Words) << 16);
}
SHARED_FN void write(bf16* at, const Lanes& value) {
  const Words bits = Words(value), rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  *reinterpret_cast<Halves*>(at) = __builtin_convertvector(value == value ? rounded : Words{} + 0x7fc0, Halves);
}

// `transform` for the PER_WORD squares that share their words. `load` first gets which one it is.
template <class M, bool TRANSPOSED, class Load> SHARED_FN void to_words(Load load, float* out, i64 plane) {
  Lanes held[POINTS];
  if (PER_WORD == 2) {
    transform<M, TRANSPOSED>([&](int y, int x, Lanes& value) INLINE { value = load(1, y, x); },
                             [&](int y, int x, const Lanes& value) INLINE { held[6 * y + x] = value; });
  }
  auto put = [&](int y, int x, const Lanes& value) INLINE {
    Lanes& to = lanes(out + (6 * y + x) * plane);
    if (PER_WORD == 1) to = value;
    else to = Lanes((Words(value) + 0x8000) >> 16 | ((Words(held[6 * y + x]) + 0x8000) & 0xffff0000));
  };
  transform<M, TRANSPOSED>([&](int y, int x, Lanes& value) INLINE { value = load(0, y, x); }, put);
}

// `out` [COUNT, PANEL] becomes, or gains, `left` [COUNT, depth] times `right` [depth, PANEL].
// Meanwhile, what a later product needs is fetched from `ahead`.
template <bool ADDS, int COUNT = ROWS>
SHARED_FN void multiply(const float* left, i64 row_step, i64 depth_step, const float* right, i64 depth, float* out,
                        const float* ahead, i64 ahead_step) {
  Lanes sums[COUNT][2] = {};
  for (int line = 0; line < COUNT * PANEL; line += 16) __builtin_prefetch(out + line, 1);
#pragma GCC unroll 2
  for (i64 i = 0; i < depth; ++i, left += depth_step, right += PANEL) {
    const Lanes low = lanes(right), high = lanes(right + LANES);
    __builtin_prefetch(ahead + i * ahead_step, 0, 2);
#pragma GCC unroll 8
    for (int row = 0; row < COUNT; ++row) {
      ADD_PRODUCT(sums[row][0], left[row * row_step], low);
      ADD_PRODUCT(sums[row][1], left[row * row_step], high);
    }
  }
#pragma GCC unroll 8
  for (int row = 0; row < COUNT; ++row) {
    Lanes &low = lanes(out + row * PANEL), &high = lanes(out + row * PANEL + LANES);
    low = ADDS ? low + sums[row][0] : sums[row][0];
    high = ADDS ? high + sums[row][1] : sums[row][1];
  }
}

SHARED_FN i64 tile_count(const WinogradArgs& a) { return a.images * ceil_div(a.height, 4) * ceil_div(a.width, 4); }

// One past the last has no pixels.
struct Tile {
  i64 pixel, top, left;  // `pixel` counts through all images, to the tile's first output

  SHARED_FN Tile(const WinogradArgs& a, i64 index) {
    const i64 columns = ceil_div(a.width, 4), rows = ceil_div(a.height, 4), image = index / (columns * rows);
    top = image < a.images ? index / columns % rows * 4 : a.height + 1, left = index % columns * 4;
    pixel = (image * a.height + top) * a.width + left;
  }
  SHARED_FN bool has(const WinogradArgs& a, int y, int x) const {
    return u64(top + y) < u64(a.height) && u64(left + x) < u64(a.width);
  }
};

// One tile of a map to its points. A point's words go in panels, `panel_step` apart. Words pair
// the tile with the one `partner` further on, or if that is 0 the two halves of its channels.
template <class M, bool TRANSPOSED, int MARGIN, class T>
SHARED_FN void spread(const WinogradArgs& a, const T* map, i64 channels, i64 index, i64 partner, float* out, i64 plane,
                      i64 panel_step) {
  const Tile tiles[] = {{a, index}, {a, index + partner}};
  const i64 width = a.width, words = partner ? channels : channels / PER_WORD;
  bool is_inside = true;
  i64 starts[2];
  for (int part = 0; part < PER_WORD; ++part) {
    is_inside &= tiles[part].has(a, -MARGIN, -MARGIN) && tiles[part].has(a, 3 + MARGIN, 3 + MARGIN);
    starts[part] = (tiles[part].pixel - MARGIN * (width + 1)) * channels + part * (channels - words);
  }
  for (i64 c = 0; c < words; c += LANES) {
    auto load = [&](int part, int y, int x) INLINE {
      if (y >= 2 && x >= 2) __builtin_prefetch(map + (starts[part] + (y * width + x + AHEAD) * channels + c));
      const bool exists = is_inside || tiles[part].has(a, y - MARGIN, x - MARGIN);
      return exists ? read(map + (starts[part] + (y * width + x) * channels + c)) : Lanes{};
    };
    to_words<M, TRANSPOSED>(load, out + c / PANEL * panel_step + c % PANEL, plane);
  }
}

template <size_t... LANE> SHARED_FN Lanes strided(const float* at, i64 step, std::index_sequence<LANE...>) {
  return Lanes{at[i64(LANE) * step]...};
}

// The weights from `count` words of inputs to one panel of outputs, as [36, count, PANEL].
struct Weights {
  i64 panel, first, count;
  float* points;

  SHARED_FN i64 plane() const { return count * PANEL + SKEW; }
};

void spread_weights(const WinogradArgs& a, const Weights& w) {
  const i64 plane = w.plane(), *steps = a.strides, s = steps[0];
  const i64 to_partner = a.inputs / PER_WORD * steps[1];
  for (i64 c = 0; c < w.count; ++c) {
    for (i64 k = 0; k < PANEL; k += LANES) {
      const float* from = a.weight + (w.panel * PANEL + k) * s + (w.first + c) * steps[1];
      auto load = [&](int part, int y, int x) INLINE {
        const float* at = from + part * to_partner + (a.flipped ? 2 - y : y) * steps[2] + (a.flipped ? 2 - x : x) * steps[3];
        __builtin_prefetch(at + AHEAD * steps[1] + (3 * y + x) * LANES / 9 * s);
        return s == 1 ? read(at) : strided(at, s, std::make_index_sequence<LANES>());
      };
      to_words<OfWeight, false>(load, w.points + c * PANEL + k, plane);
    }
  }
}

// The points of some tiles of the input, [36, rows, words]. The last tile fills up the rows.
struct Block {
  i64 first, count, rows, line, plane, product_plane;
  float* points = nullptr;

  Block(const WinogradArgs& a, i64 first, i64 count) : first(first), count(count) {
    rows = ceil_div(count, ROWS) * ROWS, line = a.inputs / PER_WORD + SKEW;
    plane = rows * line + SKEW, product_plane = rows * PANEL + SKEW;
  }
};

template <class T> void spread_row(const WinogradArgs& a, const Block& b, i64 t) {
  spread<OfInput, false, 1>(a, static_cast<const T*>(a.x), a.inputs, b.first + lesser(t, b.count - 1), 0,
                            b.points + t * b.line, b.plane, PANEL);
}

template <bool ADDS> void convolve(const Block& b, const Weights& w, float* products) {
  for (int point = 0; point < POINTS; ++point) {
    for (i64 t = 0; t < b.rows; t += ROWS) {
      const float *left = b.points + point * b.plane + t * b.line + w.first, *right = w.points + point * w.plane();
      // A piece may come from memory, so the next point's weights are fetched at an even pace.
      const i64 step = w.count <= PIECE ? ceil_div(PANEL * ROWS, b.rows) : 16;
      const float* ahead = right + w.plane() + t / ROWS * w.count * step;
      if (t >= LANES && w.count > PIECE) ahead = left + ROWS * b.line;
      for (int row = 0; row < ROWS && w.count <= PIECE; ++row) {
        for (i64 c = 0; c < w.count; c += 16) __builtin_prefetch(left + b.plane + row * b.line + c);
      }
      float* out = products + point * b.product_plane + t * PANEL;
      if (b.count - t > ROWS / 2) multiply<ADDS>(left, b.line, 1, right, w.count, out, ahead, step);
      else multiply<ADDS, ROWS / 2>(left, b.line, 1, right, w.count, out, ahead, step);
    }
  }
}

template <class T> void gather_outputs(const WinogradArgs& a, const Block& b, i64 panel, const float* products) {
  const i64 plane = b.product_plane, width = a.width, outputs = a.outputs;
  const T* residual = static_cast<const T*>(a.residual);
  T* result = static_cast<T*>(a.y);
  const bool relu = a.relu;
  for (i64 t = 0; t < b.count; ++t) {
    const Tile tile(a, b.first + t);
    const bool is_inside = tile.has(a, 3, 3);
    for (i64 k = 0; k < PANEL; k += LANES) {
      const i64 channel = panel * PANEL + k;
      const Lanes bias = a.bias ? lanes(a.bias + channel) : Lanes{};
      transform<ToOutput, false>(
          [&](int y, int x, Lanes& value) INLINE { value = lanes(products + (6 * y + x) * plane + t * PANEL + k); },
          [&](int y, int x, const Lanes& value) INLINE {
            if (!is_inside && !tile.has(a, y, x)) return;
            const i64 at = (tile.pixel + y * width + x) * outputs + channel;
            __builtin_prefetch(result + at + AHEAD * outputs, 1);
            if (residual) __builtin_prefetch(residual + at + AHEAD * outputs);
            const Lanes sum = residual ? value + bias + read(residual + at) : value + bias;
            write(result + at, relu ? (sum < 0 ? Lanes{} : sum) : sum);
          });
    }
  }
}

// The points of up to SUMMED_TILES words of tiles: of the input in panels, and of the output's gradient.
struct Summands {
  i64 first, count, input_plane, output_plane;
  float *inputs, *outputs;
};

template <class T> void spread_both(const WinogradArgs& a, const Summands& s, i64 t) {
  const T *x = static_cast<const T*>(a.x), *y = static_cast<const T*>(a.y);
  const i64 index = s.first + t, partner = ceil_div(tile_count(a), PER_WORD);
  spread<OfInput, false, 1>(a, x, a.inputs, index, partner, s.inputs + t * PANEL, s.input_plane, s.count * PANEL);
  spread<ToOutput, true, 0>(a, y, a.outputs, index, partner, s.outputs + t * (a.outputs + SKEW), s.output_plane, PANEL);
}

// The gradient from one panel of inputs to `count` outputs, as [36, rows, PANEL]. Further rows mean nothing.
struct Sums {
  i64 panel, first, count;
  float* points;

  SHARED_FN i64 plane() const { return ceil_div(count, ROWS) * ROWS * PANEL + SKEW; }
};

void add_up(const WinogradArgs& a, const Summands& s, i64 point, const Sums& sums) {
  const float* right = s.inputs + point * s.input_plane + sums.panel * s.count * PANEL;
  const float* ahead = right + (sums.count < a.outputs ? s.input_plane : s.count * PANEL);
  const i64 step = ceil_div(PANEL * ROWS, sums.count);
  for (i64 k = 0; k < sums.count; k += ROWS, ahead += step * s.count) {
    const float* left = s.outputs + point * s.output_plane + sums.first + k;
    float* out = sums.points + point * sums.plane() + k * PANEL;
    s.first ? multiply<true>(left, 1, a.outputs + SKEW, right, s.count, out, ahead, step)
            : multiply<false>(left, 1, a.outputs + SKEW, right, s.count, out, ahead, step);
  }
}

void gather_weights(const WinogradArgs& a, const Sums& of) {
  const i64 s = a.strides[1], plane = of.plane();
  const float* sums = of.points;
  for (i64 k = 0; k < of.count; ++k) {
    for (i64 c = 0; c < PANEL; c += LANES) {
      float* to = a.weight + (of.first + k) * a.strides[0] + (of.panel * PANEL + c) * s;
      transform<OfWeight, true>(
          [&](int y, int x, Lanes& value) INLINE { value = lanes(sums + (6 * y + x) * plane + k * PANEL + c); },
          [&](int y, int x, const Lanes& value) INLINE {
            float* at = to + y * a.strides[2] + x * a.strides[3];
            __builtin_prefetch(at + AHEAD * a.strides[0] + (3 * y + x) * LANES / 9 * s, 1);
            if (s == 1) lanes(at) = value;
            for (int lane = 0; lane < LANES && s != 1; ++lane) at[lane * s] = value[lane];
          });
    }
  }
}

// Where one piece of the weights lies among the `points` that are kept from call to call.
Weights kept_piece(const WinogradArgs& a, i64 panel, i64 first) {
  const i64 words = a.inputs / PER_WORD, index = panel * ceil_div(words, PIECE) + first / PIECE;
  return {panel, first, lesser(PIECE, words - first), a.points + index * POINTS * (PIECE * PANEL + SKEW)};
}

template <class> void keep_points(const WinogradArgs& a, int threads) {
  parallel_for(a.outputs / PANEL, threads, [&](i64 panel) {
    for (i64 first = 0; first < a.inputs / PER_WORD; first += PIECE) spread_weights(a, kept_piece(a, panel, first));
  });
}

// Whichever is smaller, the tiles or the weights, is transformed once and shared. The other is
// transformed a piece at a time, and used while it is in the cache.
template <class T> void forward(const WinogradArgs& a, int threads) {
  const i64 tiles = tile_count(a), panels = a.outputs / PANEL, words = a.inputs / PER_WORD;
  if (tiles <= FEW_TILES) {
    Block all(a, 0, tiles);
    all.points = scratch<SHARED>(POINTS * all.plane);
    parallel_for(all.rows, threads, [&](i64 t) { spread_row<T>(a, all, t); });
    return parallel_for(panels, threads, [&](i64 panel) {
      float* products = scratch<OWN>(POINTS * (all.product_plane + PIECE * PANEL + SKEW));
      for (i64 first = 0; first < words; first += PIECE) {
        Weights piece{panel, first, lesser(PIECE, words - first), products + POINTS * all.product_plane};
        if (a.points) piece = kept_piece(a, panel, first);
        else spread_weights(a, piece);
        first ? convolve<true>(all, piece, products) : convolve<false>(all, piece, products);
      }
      gather_outputs<T>(a, all, panel, products);
    });
  }
  const i64 each_panel = POINTS * (words * PANEL + SKEW);
  float* points = scratch<SHARED>(panels * each_panel);
  auto weights = [&](i64 panel) { return Weights{panel, 0, words, points + panel * each_panel}; };
  parallel_for(panels, threads, [&](i64 panel) { spread_weights(a, weights(panel)); });
  const i64 most = words <= 128 ? BLOCK_TILES / 2 : BLOCK_TILES;  // Few weights stay in the cache beside a small block.
  const i64 rounds = ceil_div(tiles, most * threads), each = ceil_div(tiles, rounds * threads * ROWS) * ROWS;
  parallel_for(ceil_div(tiles, each), threads, [&](i64 index) {
    Block block(a, index * each, lesser(each, tiles - index * each));
    block.points = scratch<OWN>(POINTS * (block.plane + block.product_plane));
    for (i64 t = 0; t < block.rows; ++t) spread_row<T>(a, block, t);
    for (i64 panel = 0; panel < panels; ++panel) {
      convolve<false>(block, weights(panel), block.points + POINTS * block.plane);
      gather_outputs<T>(a, block, panel, block.points + POINTS * block.plane);
    }
  });
}

template <class T> void weight_gradient(const WinogradArgs& a, int threads) {
  const i64 tiles = ceil_div(tile_count(a), PER_WORD), panels = a.inputs / PANEL;
  const i64 each = ceil_div(tiles, ceil_div(tiles, SUMMED_TILES));
  Summands s = {0, 0, each * a.inputs + SKEW, each * (a.outputs + SKEW) + SKEW};
  const i64 each_panel = POINTS * Sums{0, 0, a.outputs}.plane(), kept = tiles > each ? panels * each_panel : 0;
  float* points = scratch<SHARED>(kept + POINTS * (s.input_plane + s.output_plane));
  auto sums = [&](i64 panel) { return Sums{panel, 0, a.outputs, points + panel * each_panel}; };
  s.inputs = points + kept, s.outputs = s.inputs + POINTS * s.input_plane;
  for (; s.first < tiles; s.first += each) {
    s.count = lesser(each, tiles - s.first);
    parallel_for(s.count, threads, [&](i64 t) { spread_both<T>(a, s, t); });
    if (!kept) break;
    parallel_for(POINTS, threads, [&](i64 point) {
      for (i64 panel = 0; panel < panels; ++panel) add_up(a, s, point, sums(panel));
    });
  }
  if (kept) return parallel_for(panels, threads, [&](i64 panel) { gather_weights(a, sums(panel)); });
  parallel_for(ceil_div(a.outputs, PIECE), threads, [&](i64 index) {
    Sums piece{0, index * PIECE, lesser(PIECE, a.outputs - index * PIECE)};
    piece.points = scratch<OWN>(POINTS * piece.plane());
    for (; piece.panel < panels; ++piece.panel) {
      for (int point = 0; point < POINTS; ++point) add_up(a, s, point, piece);
      gather_weights(a, piece);
    }
  });
}
