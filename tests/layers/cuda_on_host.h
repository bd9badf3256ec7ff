// Runs a CUDA kernel's own source on the host. Compile with -DARGUMENTS=<the kernels' struct>
// and -DSOURCE=<the quoted path of the .cu file>.
//
// Blocks run one after another. A block's threads are fibers, each of which runs alone up to its
// next barrier. Their order is shuffled at each barrier, so a missing one gives wrong results.
#include <math.h>
#include <string.h>
#include <ucontext.h>

#include <algorithm>
#include <memory>
#include <numeric>
#include <random>
#include <vector>

namespace host {

constexpr int FINISHED = -1, STACK_BYTES = 32 * 1024;

struct Fiber {
  ucontext_t context;
  int stopped_at;  // a barrier's line, or FINISHED
};

ucontext_t scheduler;
Fiber* running;

void stop(int place) {
  running->stopped_at = place;
  swapcontext(&running->context, &scheduler);
}

template <class To, class From> To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class Half> void convert(float& out, Half x) { out = same_bits<_Float16>(x); }
template <class Half> void convert(Half& out, float x) { out = same_bits<Half>(_Float16(x)); }

}  // namespace host

struct Index { unsigned x, y; };
Index threadIdx, blockIdx, blockDim, gridDim;

#define __CUDACC__
#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static
#define __syncthreads() host::stop(__LINE__)
#define __float_as_uint host::same_bits<unsigned>
#define __uint_as_float host::same_bits<float>
#define __expf expf
#define __fdividef(a, b) ((a) / (b))
#define __ffsll __builtin_ffsll
// The only assembly converts `x` to `out`, between float and half precision.
#define asm(...) host::convert(out, x)

template <class T> void atomicOr(T* at, T value) { *at |= value; }
template <class T> void atomicMax(T* at, T value) { *at = std::max(*at, value); }

#include SOURCE

namespace host {

void (*kernel)(ARGUMENTS);
ARGUMENTS arguments;

void run_thread() {
  for (;;) {
    kernel(arguments);
    stop(FINISHED);
  }
}

}  // namespace host

// Returns what went wrong, or null.
extern "C" const char* launch_on_host(void (*kernel)(ARGUMENTS), const char* arguments, int bytes,
                                      unsigned columns, unsigned rows, unsigned threads) {
  if (bytes != sizeof(ARGUMENTS)) return "the arguments do not fill the kernel's struct";
  if (threads > 1024 || rows > 65535) return "the launch exceeds CUDA's limits";
  host::kernel = kernel;
  memcpy(&host::arguments, arguments, bytes);
  gridDim = {columns, rows}, blockDim = {threads, 1};

  std::vector<host::Fiber> fibers(threads);
  std::unique_ptr<char[]> stacks(new char[threads * host::STACK_BYTES]);
  for (unsigned thread = 0; thread < threads; ++thread) {
    ucontext_t& context = fibers[thread].context;
    getcontext(&context);
    context.uc_stack.ss_sp = &stacks[thread * host::STACK_BYTES];
    context.uc_stack.ss_size = host::STACK_BYTES;
    makecontext(&context, host::run_thread, 0);
  }

  std::vector<unsigned> order(threads);
  std::iota(order.begin(), order.end(), 0);
  std::minstd_rand random;
  for (unsigned block = 0; block < columns * rows; ++block) {
    blockIdx = {block % columns, block / columns};
    do {
      std::shuffle(order.begin(), order.end(), random);
      for (unsigned thread : order) {
        threadIdx = {thread, 0};
        host::running = &fibers[thread];
        swapcontext(&host::scheduler, &host::running->context);
      }
      for (const host::Fiber& fiber : fibers) {
        if (fiber.stopped_at != fibers[0].stopped_at) return "a block's threads miss a barrier";
      }
    } while (fibers[0].stopped_at != host::FINISHED);
  }
  return nullptr;
}
