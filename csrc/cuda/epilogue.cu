// A thread takes N channels through a chunk of pixels. Sums have a fixed order, so results repeat.
#include "../epilogue.h"

constexpr int ROWS_IN_FLIGHT = 4;  // A thread loads this many rows before it waits for the first.

// Like a `Pack`, for values at any address.
template <class T, int N> struct Unaligned {
  T at[N];
};

// P holds N values. With BITS, N is 8, so that a pack's index is also that of its byte.
template <class P, int N, bool BACKWARD, bool BITS>
__device__ void run_pack(const EpilogueArgs& a, i64 chunk, i64 pack) {
  const i64 packs = a.channels / N, end = lesser((chunk + 1) * EPILOGUE_ROWS, a.rows);
  P* values = static_cast<P*>(a.values);
  const P* addend = static_cast<const P*>(a.addend);
  const P* operand = static_cast<const P*>(a.operand);
  const P zeros = {}, bias = !BACKWARD && operand ? operand[pack] : zeros;
  float sums[N] = {};
  for (i64 first = chunk * EPILOGUE_ROWS; first < end; first += ROWS_IN_FLIGHT) {
    // The pointers may overlap, so the compiler would not move a load above an earlier store.
    P own[ROWS_IN_FLIGHT], other[ROWS_IN_FLIGHT];
    unsigned bits[ROWS_IN_FLIGHT];
#pragma unroll
    for (int r = 0; r < ROWS_IN_FLIGHT; ++r) {
      const i64 at = lesser(first + r, end - 1) * packs + pack;
      own[r] = !BACKWARD ? values[at] : !BITS || operand ? operand[at] : zeros;
      other[r] = addend ? addend[at] : zeros;
      bits[r] = BACKWARD && BITS ? a.bits[at] : 0;
    }
#pragma unroll
    for (int r = 0; r < ROWS_IN_FLIGHT; ++r) {
      if (first + r >= end) break;
#pragma unroll
      for (int c = 0; c < N; ++c) {
        const float x = widen(own[r].at[c]), y = widen(other[r].at[c]);
        float result;
        if (!BACKWARD) result = rectified(x + widen(bias.at[c]) + y, a.relu);
        else if (BITS) result = bits[r] >> c & 1 ? x + y : 0;
        else result = gated(y, x);
        if (!BACKWARD && BITS) bits[r] |= unsigned(is_open(result)) << c;
        store(own[r].at[c], result);
        sums[c] += result;
      }
      values[(first + r) * packs + pack] = own[r];
      if (!BACKWARD && BITS) a.bits[(first + r) * packs + pack] = bits[r];
    }
  }
  if (!BACKWARD || !a.sums) return;
#pragma unroll
  for (int c = 0; c < N; ++c) a.sums[chunk * a.channels + pack * N + c] = sums[c];
}

// The grid has a thread for every eight channels of a chunk, or what is left of them.
template <class T, bool BACKWARD, bool BITS> __device__ void run(const EpilogueArgs& a) {
  const i64 index = i64(blockIdx.x) * blockDim.x + threadIdx.x, groups = ceil_div(a.channels, 8);
  const i64 chunk = index / groups, group = index % groups;
  if (chunk * EPILOGUE_ROWS >= a.rows) return;
  const bool aligned = (u64(a.values) | u64(a.addend) | u64(a.operand)) % 16 == 0;
  if (BITS && !aligned) return run_pack<Unaligned<T, 8>, 8, BACKWARD, BITS>(a, chunk, group);
  if (BITS || (a.channels % 8 == 0 && aligned)) return run_pack<Pack<T, 8>, 8, BACKWARD, BITS>(a, chunk, group);
  for (i64 c = group; c < a.channels; c += groups) run_pack<Pack<T, 1>, 1, BACKWARD, false>(a, chunk, c);
}

#define DEFINE(T)                                                                                         \
  extern "C" __global__ void epilogue_forward_##T(const EpilogueArgs a) { run<T, false, false>(a); }      \
  extern "C" __global__ void epilogue_backward_##T(const EpilogueArgs a) { run<T, true, false>(a); }      \
  extern "C" __global__ void epilogue_bits_forward_##T(const EpilogueArgs a) { run<T, false, true>(a); }  \
  extern "C" __global__ void epilogue_bits_backward_##T(const EpilogueArgs a) { run<T, true, true>(a); }
FOR_EACH_FLOAT_TYPE(DEFINE)
