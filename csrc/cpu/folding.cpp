#include "../folding.h"

#include "cpu.h"

namespace {

// A WINDOW that is known here lets the compiler use vectors; 0 stands for any other.
template <class T, bool BACKWARD, int WINDOW> VECTORISED void run_output(const FoldArgs& a, i64 output) {
  const i64 inputs = a.inputs, window = WINDOW ? WINDOW : a.window;
  const float scale = fold_norm<T>(a, output, !BACKWARD);
  float* __restrict weight = a.weight + output * inputs * window;
  T* __restrict folded = static_cast<T*>(a.folded) + output * inputs * window;
  for (i64 outer = 0; outer < (BACKWARD ? inputs : window); ++outer) {  // Writes go in order.
    for (i64 inner = 0; inner < (BACKWARD ? window : inputs); ++inner) {
      const i64 c = BACKWARD ? outer : inner, place = BACKWARD ? inner : outer;
      if (BACKWARD) weight[c * window + place] = widen(folded[place * inputs + c]) * scale;
      else store(folded[place * inputs + c], weight[c * window + place] * scale);
    }
  }
}

template <class T, bool BACKWARD> void run(const FoldArgs& a, int threads) {
  parallel_for(a.outputs, threads, [&](i64 output) {
    if (a.window == 1) run_output<T, BACKWARD, 1>(a, output);
    else if (a.window == 9) run_output<T, BACKWARD, 9>(a, output);
    else run_output<T, BACKWARD, 0>(a, output);
  });
}

}  // namespace

#define DEFINE(T)                                                                               \
  EXPORT void fold_forward_##T(const FoldArgs* a, int threads) { run<T, false>(*a, threads); } \
  EXPORT void fold_backward_##T(const FoldArgs* a, int threads) { run<T, true>(*a, threads); }
FOR_EACH_FLOAT_TYPE(DEFINE)
