// Y = the sum of X over the ranks of a group.
#pragma once

#include "core/group.h"

namespace arctune {

struct AllReduceArgs {
  enum { kRankCount, kRingId };

  explicit AllReduceArgs(const Call& call)
      : x(call.in[0]), y(call.out[0]), ranks(call.integer(kRankCount)), call(call) {}

  void sum(Peers::Memory memory, void* stream) const {
    Peers(call, call.integer(kRingId), Peers::kAnyRank, ranks, memory, stream)
        .sum(x.as<float>(), y.as<float>(), x.size());
  }

  Tensor x, y;
  int64_t ranks;
  const Call& call;
};

ARCTUNE_DECLARE_KERNELS(all_reduce)

}  // namespace arctune
