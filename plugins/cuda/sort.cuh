#pragma once

#include "cuda/context.cuh"

namespace arctune::cuda {

struct alignas(16) SortedIndex {
  int64_t value, position;
};

size_t sort_indices_workspace(int64_t count);

// Sorts by value, and equal values by position, into workspace. A value out of range is reported
// and becomes range.limit.
const SortedIndex* sort_indices(Indices values, int64_t count, RangeCheck range, Context& context);

}  // namespace arctune::cuda
