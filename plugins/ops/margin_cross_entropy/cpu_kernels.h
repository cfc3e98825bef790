// join_target of margin.h, for a vector of rows. One at a time, its exp and log1p would cost more
// than a whole row of a hundred classes.
#pragma once

#include "cpu/kernels.h"
#include "cpu/vector_math.h"
#include "cpu/vector_memory.h"

namespace arctune::cpu {
namespace {

template <class A>
void join_targets(int count, TargetJoins<A>& rows) {
  using V = Vector<A>;
  each_vector<A>(0, count, [&](int64_t i, auto extent) ARCTUNE_INLINE_LAMBDA {
    const V target_logit = load(rows.target_logit + i, extent);
    const V others_max = load(rows.others_max + i, extent);
    const V max = larger(others_max, target_logit);
    const V target = exp_nonpositive(target_logit - max);
    const V rescale = exp_nonpositive(others_max - max);
    const V others = load(rows.others_sum + i, extent) * rescale;
    const V inverse = 1 / (target + others);
    // A row of -inf has no softmax; log_one_plus(-1) is NaN.
    store(rows.loss + i, log_one_plus(others + (target - 1)) + (max - target_logit));
    store(rows.target_probability + i, target * inverse);
    store(rows.others_probability + i, others * inverse);
    store(rows.others_weight + i, rescale * inverse);
  });
}

}  // namespace
}  // namespace arctune::cpu
