// One block a chunk of anchors. Sums have a fixed order, so results repeat exactly.
#include "../focal_loss.h"

constexpr int THREADS = 128;

template <class T, int N, bool BACKWARD, bool SQUARE> __device__ void run_chunk(const FocalArgs& a) {
  __shared__ float partial[THREADS];
  const i64 image = blockIdx.y, start = i64(blockIdx.x) * FOCAL_ROWS, first = image * a.rows + start;
  const int packs = int(a.classes) / N, count = int(lesser<i64>(FOCAL_ROWS, a.rows - start)) * packs;
  const float alpha = float(a.alpha), gamma = float(a.gamma), scale = BACKWARD ? a.sums[image] : 1;
  const Pack<T, N>* logits = static_cast<const Pack<T, N>*>(a.logits) + first * packs;
  const Pack<float, N>* biases = reinterpret_cast<const Pack<float, N>*>(a.bias);
  const Pack<float, N> zeros = {};
  const int period = int(a.anchors) * packs, phase = int(start % a.anchors) * packs;
  float sum = 0;
  for (int i = threadIdx.x; i < count; i += THREADS) {
    const int label = a.labels[first + i / packs], positive = label - 1 - i % packs * N;
    Pack<T, N> values = logits[i];
    const Pack<float, N> bias = biases ? biases[(phase + i) % period] : zeros;
#pragma unroll
    for (int c = 0; c < N; ++c) {
      const float term = focal<BACKWARD, SQUARE>(widen(values.at[c]) + bias.at[c], c == positive, alpha, gamma);
      if (BACKWARD) store(values.at[c], label < 0 ? 0 : scale * term);
      else sum += label < 0 ? 0 : term;
    }
    if (BACKWARD) static_cast<Pack<T, N>*>(a.gradient)[first * packs + i] = values;
  }
  if (BACKWARD) return;
  partial[threadIdx.x] = sum;
  for (int half = THREADS / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) partial[threadIdx.x] += partial[threadIdx.x + half];
  }
  if (threadIdx.x == 0) a.sums[image * gridDim.x + blockIdx.x] = partial[0];
}

template <class T, bool BACKWARD> __device__ void run(const FocalArgs& a) {
  const bool packed = a.classes % 8 == 0 && (u64(a.logits) | u64(a.bias)) % 16 == 0;
  if (a.gamma != 2) run_chunk<T, 1, BACKWARD, false>(a);
  else if (packed) run_chunk<T, 8, BACKWARD, true>(a);
  else run_chunk<T, 1, BACKWARD, true>(a);
}

#define DEFINE(T)                                                                             \
  extern "C" __global__ void focal_loss_forward_##T(const FocalArgs a) { run<T, false>(a); } \
  extern "C" __global__ void focal_loss_backward_##T(const FocalArgs a) { run<T, true>(a); }
FOR_EACH_FLOAT_TYPE(DEFINE)
