// One block a segment. It settles 64 candidates at a time against the survivors so far, so it
// needs no table of all pairs and stops at the limit.
#include "../boxes.h"

constexpr int CHUNK = 64;

extern "C" __global__ void __launch_bounds__(1024) nms(const NmsArgs a) {
  __shared__ Box boxes[CHUNK];
  __shared__ int labels[CHUNK];
  __shared__ bool alive[CHUNK];
  __shared__ u64 rivals[CHUNK];  // the better candidates of the chunk that overlap this one
  __shared__ int kept;

  const i64 first = blockIdx.x * a.count;
  const int mine = threadIdx.x % CHUNK, lane = threadIdx.x / CHUNK, lanes = blockDim.x / CHUNK;
  const float threshold = float(a.threshold), extent = float(a.extent);
  int* survivors = a.survivors + first;
  if (threadIdx.x == 0) kept = 0;
  __syncthreads();

  for (int start = 0; start < a.count && kept < a.limit; start += CHUNK) {
    if (lane == 0) {
      const i64 i = first + lesser<i64>(start + mine, a.count - 1);
      boxes[mine] = a.boxes[i];
      labels[mine] = a.labels ? a.labels[i] : 0;
      alive[mine] = start + mine < a.count && a.valid[i];
      rivals[mine] = 0;
    }
    __syncthreads();

    const Box box = boxes[mine];
    const int label = labels[mine], known = kept;
    bool suppressed = false;
#pragma unroll 4
    for (int j = lane; j < known; j += lanes) {
      const i64 i = first + survivors[j];
      suppressed |= (!a.labels || a.labels[i] == label) && iou(a.boxes[i], box, extent) > threshold;
    }
    if (suppressed) alive[mine] = false;
    for (int j = lane; j < mine; j += lanes) {
      if (labels[j] == label && iou(boxes[j], box, extent) > threshold) atomicOr(&rivals[mine], 1ull << j);
    }
    __syncthreads();

    if (threadIdx.x == 0) {
      u64 chosen = 0;
      int count = known;
      for (int j = 0; j < CHUNK && count < a.limit; ++j) {
        if (!alive[j] || rivals[j] & chosen) continue;
        chosen |= 1ull << j;
        survivors[count++] = start + j;
        a.keep[first + start + j] = true;
      }
      kept = count;
    }
    __syncthreads();
  }
}
