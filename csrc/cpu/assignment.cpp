#include "../assignment.h"

#include "cpu.h"

namespace {

struct OneThread {
  static constexpr int lane = 0, lanes = 1;
  void wait() const {}
  Candidate least(Candidate own) const { return own; }
};

}  // namespace

EXPORT void assign(const AssignmentArgs* a, int threads) {
  parallel_for(a->problems, threads, [&](i64 problem) { solve_assignment(*a, problem, OneThread{}); });
}
