// Threads and vector code for the CPU kernels. OpenMP shares torch's pool of threads.
#pragma once
#include <algorithm>
#include <vector>

#include "../common.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

// Compiles a function once per instruction set; the loader picks one for the processor.
#if defined(__SANITIZE_ADDRESS__)
#define VECTORISED
#elif defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && __GNUC__ >= 12
#define VECTORISED __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#elif defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORISED
#endif

template <class Task> void parallel_for(i64 count, int threads, Task task) {
  const i64 grain = std::max<i64>(1, count / (64 * threads));
#pragma omp parallel for schedule(dynamic, grain) num_threads(threads) if (count > 1)
  for (i64 index = 0; index < count; ++index) task(index);
}
