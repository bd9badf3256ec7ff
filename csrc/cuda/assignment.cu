// One block a problem.
#include "../assignment.h"

constexpr int THREADS = 128, PARTS = 8;

struct Block {
  static constexpr int lanes = THREADS;
  int lane;

  __device__ void wait() const { __syncthreads(); }

  // Each array is read before the barrier that precedes its next write, so two barriers suffice.
  __device__ Candidate least(Candidate own) const {
    __shared__ Candidate of_threads[THREADS], of_parts[PARTS];
    of_threads[lane] = own;
    __syncthreads();
    if (lane < PARTS) {
      for (int i = lane + PARTS; i < THREADS; i += PARTS) own = nearer(own, of_threads[i]);
      of_parts[lane] = own;
    }
    __syncthreads();
    for (int i = 0; i < PARTS; ++i) own = nearer(own, of_parts[i]);
    return own;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS) assign(const AssignmentArgs a) {
  solve_assignment(a, blockIdx.x, Block{int(threadIdx.x)});
}
