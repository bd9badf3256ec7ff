// One block an output. Neighbouring threads write neighbouring values, and the cache serves the reads.
#include "../folding.h"

template <class T, bool BACKWARD> __device__ void run(const FoldArgs& a) {
  const i64 output = blockIdx.x;
  const int inputs = int(a.inputs), window = int(a.window), count = inputs * window;
  const float scale = fold_norm<T>(a, output, !BACKWARD && threadIdx.x == 0);
  float* weight = a.weight + output * count;
  T* folded = static_cast<T*>(a.folded) + output * count;
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    if (BACKWARD) weight[i] = widen(folded[i % window * inputs + i / window]) * scale;
    else store(folded[i], weight[i % inputs * window + i / inputs] * scale);
  }
}

#define DEFINE(T)                                                                      \
  extern "C" __global__ void fold_forward_##T(const FoldArgs a) { run<T, false>(a); } \
  extern "C" __global__ void fold_backward_##T(const FoldArgs a) { run<T, true>(a); }
FOR_EACH_FLOAT_TYPE(DEFINE)
