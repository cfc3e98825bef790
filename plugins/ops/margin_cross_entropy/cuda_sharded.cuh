// What the sharded kernels borrow from the plain ones.
#pragma once

#include <algorithm>
#include <limits>

#include "cuda/statistics.cuh"
#include "ops/margin_cross_entropy/margin_cross_entropy.h"

namespace arctune::cuda {

// At scale 0 the smallest rate keeps a masked -inf from becoming NaN, and changes no number.
template <class A>
A rate_of(A scale) {
  return std::max(A(std::abs(scale) * kLog2E), std::numeric_limits<A>::denorm_min());
}

// Writes each row's MaxAndSum, of -x if the scale is negative, leaving out its entry of `columns`.
void reduce_other_classes(const MarginArgs& args, const int64_t* columns, void* statistics,
                          Context& context);

}  // namespace arctune::cuda
