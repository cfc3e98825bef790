// Softmax cross-entropy of scale * Logits, with a margin on each row's target (see margin.h).
//   dLogits = dLoss * scale * p, and at the target dLoss * scale * (p - 1) * slope
#pragma once

#include "core/group.h"
#include "ops/margin_cross_entropy/margin.h"

namespace arctune {

// The arguments of both ops: the gradient op is the one with a dLoss.
struct MarginArgs {
  static constexpr int kLabelInput = 1;
  enum {
    kMargin1,
    kMargin2,
    kMargin3,
    kScale,
    kIgnoreIndex,
    kRank,
    kRankCount,
    kRingId,
    kClassOffset,
    kDetachMargin
  };

  explicit MarginArgs(const Call& call)
      : logits(call.in[0]),
        label(call.in[kLabelInput]),
        d_loss(call.in[2]),
        loss(call.out[d_loss.present() ? 1 : 0]),
        out(call.out[d_loss.present() ? 0 : 1]),
        rows(logits.shape.leading().size()),
        width(logits.shape.last()),
        ignore_index(call.integer(kIgnoreIndex)),
        shard(call, kRank),
        call(call) {}

  template <class A>
  Margin<A> margin() const {
    return {call.real(kMargin1), call.real(kMargin2), call.real(kMargin3), call.real(kScale),
            d_loss.present() && call.integer(kDetachMargin) != 0};
  }

  Tensor logits, label, d_loss;
  Tensor loss;  // may be absent in the gradient op
  Tensor out;   // dLogits, or Softmax, which may be absent
  int64_t rows, width, ignore_index;
  Shard shard;
  const Call& call;
};

ARCTUNE_DECLARE_KERNELS(margin_cross_entropy)
ARCTUNE_DECLARE_KERNELS(sharded_margin_cross_entropy)

}  // namespace arctune
