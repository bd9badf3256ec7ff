// The cheapest one-to-one assignment of objects to queries, by shortest augmenting paths.
//
// The smaller side gives the rows, and the other the columns. A `Team` solves one problem: its
// lanes share the columns, `least` gives them all the best of their candidates, and `wait` is a
// barrier. Each step of a search reaches a new column, so no cost can make it run for ever.
#pragma once
#include "common.h"

struct AssignmentArgs {
  const float* costs;  // [problems, queries, slots]
  const i64* counts;   // [problems] the slots that hold objects
  i64* chosen;         // [problems, slots] out: each object's query, or -1
  double* reals;       // [problems, 3, max(queries, slots)] scratch
  int* integers;       // [problems, 4, max(queries, slots)] scratch
  i64 problems, queries, slots;
  double worst;  // the bound on a cost's size, and the value of one that is not finite
};

struct Candidate {
  double distance;
  int is_taken, column;
};

// Of equally near columns, a free one ends the search. The lowest index settles the rest.
SHARED_FN Candidate nearer(Candidate a, Candidate b) {
  if (a.distance != b.distance) return a.distance < b.distance ? a : b;
  if (a.is_taken != b.is_taken) return a.is_taken ? b : a;
  return a.column < b.column ? a : b;
}

SHARED_FN double bounded(float cost, double worst) {
  return cost - cost == 0 ? clamp(double(cost), -worst, worst) : worst;
}

template <class Team> SHARED_FN void solve_assignment(const AssignmentArgs& a, i64 problem, Team team) {
  const double FAR = 1e300;
  const int objects = int(clamp<i64>(a.counts[problem], 0, a.slots)), queries = int(a.queries);
  const bool by_object = objects <= queries;
  const int rows = lesser(objects, queries), columns = greater(objects, queries);
  const i64 row_stride = by_object ? 1 : a.slots, column_stride = by_object ? a.slots : 1;
  const float* costs = a.costs + problem * a.queries * a.slots;

  const i64 room = greater(a.queries, a.slots);
  double* row_dual = a.reals + problem * 3 * room;
  double* column_dual = row_dual + room;
  double* distance = column_dual + room;
  int* column_of = a.integers + problem * 4 * room;
  int* row_of = column_of + room;
  int* came_from = row_of + room;
  int* is_reached = came_from + room;
  for (int i = team.lane; i < columns; i += team.lanes) {
    row_dual[i] = column_dual[i] = 0;
    column_of[i] = row_of[i] = -1;
  }
  team.wait();

  for (int start = 0; start < rows; ++start) {
    for (int i = team.lane; i < columns; i += team.lanes) distance[i] = FAR, is_reached[i] = 0;
    Candidate last{0, 0, 0};
    for (int row = start; row >= 0; row = row_of[last.column]) {
      Candidate best{2 * FAR, 1, columns};
      const double dual = row_dual[row];
      for (int i = team.lane; i < columns; i += team.lanes) {
        if (is_reached[i]) continue;
        const double cost = bounded(costs[row * row_stride + i * column_stride], a.worst);
        const double through_row = cost - dual - column_dual[i] + last.distance;
        if (through_row < distance[i]) distance[i] = through_row, came_from[i] = row;
        best = nearer(best, {distance[i], row_of[i] >= 0, i});
      }
      last = team.least(best);
      if (last.column % team.lanes == team.lane) is_reached[last.column] = 1;
    }

    for (int i = team.lane; i < columns; i += team.lanes) {
      if (!is_reached[i] || row_of[i] < 0) continue;
      row_dual[row_of[i]] += last.distance - distance[i];
      column_dual[i] -= last.distance - distance[i];
    }
    team.wait();
    if (team.lane == 0) {
      row_dual[start] = last.distance;
      for (int column = last.column; column >= 0;) {
        const int row = came_from[column], given_up = column_of[row];
        row_of[column] = row;
        column_of[row] = column;
        column = given_up;
      }
    }
    team.wait();
  }

  for (int slot = team.lane; slot < a.slots; slot += team.lanes) {
    a.chosen[problem * a.slots + slot] = slot >= objects ? -1 : by_object ? column_of[slot] : row_of[slot];
  }
}
