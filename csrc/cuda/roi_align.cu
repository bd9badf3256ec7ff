#include "../roi_align.h"

constexpr int THREADS = 128, TILE_HEIGHT = 4, TILE_WIDTH = 8;

__device__ bool can_pack(const RoiAlignArgs& a) {
  u64 addresses = reinterpret_cast<u64>(a.pooled);
  for (int level = 0; level < a.levels; ++level) addresses |= reinterpret_cast<u64>(a.maps[level]);
  return a.channels % 8 == 0 && addresses % 16 == 0;
}

// One block a row of bins of one RoI; a thread takes N channels of a bin.
template <class T, int N> __device__ void pool_row(const RoiAlignArgs& a) {
  const i64 roi = blockIdx.x;
  const int row = blockIdx.y, packs = int(a.channels) / N;
  const bool real = a.planes[roi] >= 0 && a.planes[roi] < a.levels * a.images;
  const int plane = real ? int(a.planes[roi]) : 0, level = plane / int(a.images);
  const Axis down = y_axis(a, level, a.boxes[roi]), across = x_axis(a, level, a.boxes[roi]);
  const Pack<T, N>* map = reinterpret_cast<Pack<T, N>*>(plane_data<T>(a, level, plane % int(a.images)));
  Pack<T, N>* out = static_cast<Pack<T, N>*>(a.pooled) + (roi * a.out_height + row) * a.out_width * packs;

  for (int i = threadIdx.x; i < a.out_width * packs; i += THREADS) {
    const int column = i / packs, pack = i % packs;
    float sum[N] = {};
    for (int sy = 0; real && sy < down.samples; ++sy) {
      const Tap y = tap(down, row, sy);
      for (int sx = 0; sx < across.samples; ++sx) {
        const Tap x = tap(across, column, sx);
#pragma unroll
        for (int corner = 0; corner < 4; ++corner) {
          const int pixel = (corner & 2 ? y.high : y.low) * across.size + (corner & 1 ? x.high : x.low);
          const float weight = (corner & 2 ? y.high_weight : y.low_weight) * (corner & 1 ? x.high_weight : x.low_weight);
          const Pack<T, N> values = map[i64(pixel) * packs + pack];
#pragma unroll
          for (int c = 0; c < N; ++c) sum[c] = fmaf(weight, widen(values.at[c]), sum[c]);
        }
      }
    }
    Pack<T, N> result;
#pragma unroll
    for (int c = 0; c < N; ++c) store(result.at[c], sum[c]);
    out[i] = result;
  }
}

// What the threads of a block share about the RoIs that reach their tile.
struct TileWork {
  u64 hits[THREADS / 64];
  Axis down[THREADS], across[THREADS];
  int rois[THREADS];
  // Two copies, so that the next RoI's weights can be written while these are still read.
  alignas(16) float y_weights[2][MAX_BINS][TILE_HEIGHT];
  alignas(16) float x_weights[2][MAX_BINS][TILE_WIDTH];
};

__device__ float weight_on_pixel(Axis axis, int bin, int pixel) {
  float weight = 0;
  for (int sample = 0; sample < axis.samples; ++sample) {
    const Tap t = tap(axis, bin, sample);
    weight += (t.low == pixel ? t.low_weight : 0) + (t.high == pixel ? t.high_weight : 0);
  }
  return weight;
}

// A range that holds all the bins with a sample within a pixel of [first, first + length).
struct BinRange { int begin, end; };

__device__ BinRange bins_near(Axis axis, int bins, int first, int length) {
  if (!(axis.bin > 1e-3f)) return {0, bins};
  const float begin = (float(first) - 1.01f - axis.start) / axis.bin;
  const float end = (float(first + length) + 0.01f - axis.start) / axis.bin + 1;
  return {int(clamp(begin, 0.f, float(bins))), int(clamp(end, 0.f, float(bins)))};
}

// One block a tile; a thread holds N channels of all its pixels in registers.
template <class T, int N> __device__ void spread_into_tile(const RoiAlignArgs& a, TileWork& work, int pack) {
  const Tile tile = find_tile(a, blockIdx.x, TILE_HEIGHT, TILE_WIDTH);
  const int packs = int(a.channels) / N, rows = int(a.out_height), columns = int(a.out_width);
  const i64 plane = tile.level * a.images + tile.image, end = a.starts[plane + 1];
  float sums[TILE_HEIGHT][TILE_WIDTH][N] = {};
  int met = 0;

  for (i64 first = a.starts[plane]; first < end; first += THREADS) {
    __syncthreads();
    if (threadIdx.x < THREADS / 64) work.hits[threadIdx.x] = 0;
    __syncthreads();
    if (first + threadIdx.x < end) {
      const i64 roi = a.order[first + threadIdx.x];
      const Axis down = y_axis(a, tile.level, a.boxes[roi]), across = x_axis(a, tile.level, a.boxes[roi]);
      if (reaches(down, rows, tile.top, tile.top + TILE_HEIGHT - 1) &&
          reaches(across, columns, tile.left, tile.left + TILE_WIDTH - 1)) {
        work.down[threadIdx.x] = down, work.across[threadIdx.x] = across, work.rois[threadIdx.x] = int(roi);
        atomicOr(&work.hits[threadIdx.x / 64], 1ull << threadIdx.x % 64);
      }
    }
    __syncthreads();

    for (int word = 0; word < THREADS / 64; ++word) {
      for (u64 hits = work.hits[word]; hits; hits &= hits - 1) {
        const int hit = 64 * word + __ffsll(hits) - 1, copy = met++ % 2;
        const Axis down = work.down[hit], across = work.across[hit];
        const BinRange ys = bins_near(down, rows, tile.top, TILE_HEIGHT);
        const BinRange xs = bins_near(across, columns, tile.left, TILE_WIDTH);
        for (int i = ys.begin * TILE_HEIGHT + THREADS - 1 - threadIdx.x; i < ys.end * TILE_HEIGHT; i += THREADS) {
          work.y_weights[copy][i / TILE_HEIGHT][i % TILE_HEIGHT] =
              weight_on_pixel(down, i / TILE_HEIGHT, tile.top + i % TILE_HEIGHT);
        }
        for (int i = xs.begin * TILE_WIDTH + threadIdx.x; i < xs.end * TILE_WIDTH; i += THREADS) {
          work.x_weights[copy][i / TILE_WIDTH][i % TILE_WIDTH] =
              weight_on_pixel(across, i / TILE_WIDTH, tile.left + i % TILE_WIDTH);
        }
        __syncthreads();
        if (pack >= packs) continue;

        const Pack<T, N>* from = static_cast<Pack<T, N>*>(a.pooled) + i64(work.rois[hit]) * rows * columns * packs + pack;
        for (int row = ys.begin; row < ys.end; ++row) {
          float line[TILE_WIDTH][N] = {};
#pragma unroll 4
          for (int column = xs.begin; column < xs.end; ++column) {
            const Pack<T, N> values = from[(row * columns + column) * packs];
#pragma unroll
            for (int k = 0; k < TILE_WIDTH * N; ++k) {
              line[k / N][k % N] = fmaf(work.x_weights[copy][column][k / N], widen(values.at[k % N]), line[k / N][k % N]);
            }
          }
#pragma unroll
          for (int y = 0; y < TILE_HEIGHT; ++y) {
#pragma unroll
            for (int k = 0; k < TILE_WIDTH * N; ++k) {
              sums[y][k / N][k % N] = fmaf(work.y_weights[copy][row][y], line[k / N][k % N], sums[y][k / N][k % N]);
            }
          }
        }
      }
    }
  }

  if (pack >= packs || (a.accumulate && !met)) return;
  Pack<T, N>* map = reinterpret_cast<Pack<T, N>*>(plane_data<T>(a, tile.level, tile.image)) + pack;
  const int height = int(a.heights[tile.level]), width = int(a.widths[tile.level]);
#pragma unroll
  for (int y = 0; y < TILE_HEIGHT; ++y) {
    if (tile.top + y >= height) break;
    Pack<T, N>* to = map + (i64(tile.top + y) * width + tile.left) * packs;
    Pack<T, N> line[TILE_WIDTH] = {};
#pragma unroll
    for (int x = 0; x < TILE_WIDTH; ++x) {
      if (a.accumulate && tile.left + x < width) line[x] = to[x * packs];
    }
#pragma unroll
    for (int x = 0; x < TILE_WIDTH; ++x) {
#pragma unroll
      for (int c = 0; c < N; ++c) store(line[x].at[c], widen(line[x].at[c]) + sums[y][x][c]);
      if (tile.left + x < width) to[x * packs] = line[x];
    }
  }
}

template <class T> __device__ void spread(const RoiAlignArgs& a) {
  __shared__ TileWork work;
  const int first = blockIdx.y * 2 * THREADS;  // a block covers 2 * THREADS channels
  if (can_pack(a)) return spread_into_tile<T, 2>(a, work, first / 2 + threadIdx.x);
  for (int half = 0; half < 2; ++half) spread_into_tile<T, 1>(a, work, first + half * THREADS + threadIdx.x);
}

// `__grid_constant__` lets the arrays in the argument be indexed without a copy for each thread.
#define DEFINE(T)                                                                                  \
  extern "C" __global__ void roi_align_forward_##T(const __grid_constant__ RoiAlignArgs a) {       \
    can_pack(a) ? pool_row<T, 8>(a) : pool_row<T, 1>(a);                                           \
  }                                                                                                \
  extern "C" __global__ void __launch_bounds__(THREADS, 4)                                         \
      roi_align_backward_##T(const __grid_constant__ RoiAlignArgs a) { spread<T>(a); }
FOR_EACH_FLOAT_TYPE(DEFINE)
