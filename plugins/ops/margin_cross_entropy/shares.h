// The margin loss over ranks. Each rank reduces its own classes to a share of each row, all ranks
// gather all shares, and each joins them in the same order, and so to the same bits.
#pragma once

#include <vector>

#include "core/group.h"
#include "ops/margin_cross_entropy/margin.h"

namespace arctune {

template <class A>
struct Share {
  A others_max, others_sum;  // as for join_target
  A target_logit;            // -inf where the target is not held
  A owners;                  // how many ranks hold the target
};

// `shares` is [ranks, rows].
template <class A>
ARCTUNE_HOST_DEVICE Share<A> join_shares(const Share<A>* shares, int64_t ranks, int64_t rows,
                                         int64_t row) {
  Share<A> whole{shares[row].others_max, 0, A(-INFINITY), 0};
  for (int64_t rank = 1; rank < ranks; ++rank) {
    const A max = shares[rank * rows + row].others_max;
    if (max > whole.others_max) whole.others_max = max;
  }
  for (int64_t rank = 0; rank < ranks; ++rank) {
    const Share<A>& share = shares[rank * rows + row];
    if (share.others_sum != 0) {
      whole.others_sum += share.others_sum * std::exp(share.others_max - whole.others_max);
    }
    if (share.owners != 0) whole.target_logit = share.target_logit;
    whole.owners += share.owners;
  }
  return whole;
}

// The whole row's softmax, with others_weight for the powers that `own` summed.
template <class A>
ARCTUNE_HOST_DEVICE RowSoftmax<A> shared_softmax(const Share<A>& own, const Share<A>& whole) {
  RowSoftmax<A> softmax = join_target(whole.target_logit, whole.others_max, whole.others_sum);
  softmax.others_weight *= own.others_sum == 0 ? A(0) : std::exp(own.others_max - whole.others_max);
  return softmax;
}

// The head's LogSum: over all ranks' classes, but for a target that this rank holds.
template <class A>
ARCTUNE_HOST_DEVICE A shared_log_sum(const Share<A>& own, const Share<A>& whole) {
  const A others = whole.others_max + std::log(whole.others_sum);
  if (own.owners != 0) return others;
  const A max = others < whole.target_logit ? whole.target_logit : others;
  return max + std::log1p(std::exp(-std::abs(others - whole.target_logit)));
}

namespace cpu {

// The one collective. Returns the whole of each row, or raises on every rank for a bad label.
template <class A>
std::vector<Share<A>> exchange_shares(const Call& call, const Shard& shard,
                                      const std::vector<Share<A>>& own, int label_input,
                                      int64_t ignore_index);

}  // namespace cpu
}  // namespace arctune
