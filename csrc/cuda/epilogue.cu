// A thread takes N channels through a chunk of pixels. Sums have a fixed order, so results repeat.
#include "../epilogue.h"

constexpr int ROWS_IN_FLIGHT = 4;  // A thread loads this many rows before it waits for the first.

template <class T, int N, bool BACKWARD> __device__ void run_pack(const EpilogueArgs& a, i64 chunk, i64 pack) {
  const i64 packs = a.channels / N, end = lesser((chunk + 1) * EPILOGUE_ROWS, a.rows);
  Pack<T, N>* values = static_cast<Pack<T, N>*>(a.values);
  const Pack<T, N>* addend = static_cast<const Pack<T, N>*>(a.addend);
  const Pack<T, N>* operand = static_cast<const Pack<T, N>*>(a.operand);
  const Pack<T, N> zeros = {}, bias = !BACKWARD && operand ? operand[pack] : zeros;
  float sums[N] = {};
  for (i64 first = chunk * EPILOGUE_ROWS; first < end; first += ROWS_IN_FLIGHT) {
    // The pointers may overlap, so the compiler would not move a load above an earlier store.
    Pack<T, N> own[ROWS_IN_FLIGHT], other[ROWS_IN_FLIGHT];
#pragma unroll
    for (int r = 0; r < ROWS_IN_FLIGHT; ++r) {
      const i64 at = lesser(first + r, end - 1) * packs + pack;
      own[r] = BACKWARD ? operand[at] : values[at];
      other[r] = addend ? addend[at] : zeros;
    }
#pragma unroll
    for (int r = 0; r < ROWS_IN_FLIGHT; ++r) {
      if (first + r >= end) break;
#pragma unroll
      for (int c = 0; c < N; ++c) {
        const float x = widen(own[r].at[c]), y = widen(other[r].at[c]);
        const float result = BACKWARD ? gated(y, x) : rectified(x + widen(bias.at[c]) + y, a.relu);
        store(own[r].at[c], result);
        sums[c] += result;
      }
      values[(first + r) * packs + pack] = own[r];
    }
  }
  if (!BACKWARD || !a.sums) return;
#pragma unroll
  for (int c = 0; c < N; ++c) a.sums[chunk * a.channels + pack * N + c] = sums[c];
}

// The grid has a thread for every eight channels of a chunk, or what is left of them.
template <class T, bool BACKWARD> __device__ void run(const EpilogueArgs& a) {
  const i64 index = i64(blockIdx.x) * blockDim.x + threadIdx.x, groups = ceil_div(a.channels, 8);
  const i64 chunk = index / groups, group = index % groups;
  if (chunk * EPILOGUE_ROWS >= a.rows) return;
  const u64 addresses = u64(a.values) | u64(a.addend) | u64(a.operand);
  if (a.channels % 8 == 0 && addresses % 16 == 0) return run_pack<T, 8, BACKWARD>(a, chunk, group);
  for (i64 c = group; c < a.channels; c += groups) run_pack<T, 1, BACKWARD>(a, chunk, c);
}

#define DEFINE(T)                                                                              \
  extern "C" __global__ void epilogue_forward_##T(const EpilogueArgs a) { run<T, false>(a); } \
  extern "C" __global__ void epilogue_backward_##T(const EpilogueArgs a) { run<T, true>(a); }
FOR_EACH_FLOAT_TYPE(DEFINE)
