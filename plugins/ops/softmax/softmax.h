// Softmax:     Y = exp(X - max X) / sum(exp(X - max X)), along `axis`
// SoftmaxGrad: dX = Y * (dY - sum(dY * Y))
#pragma once

#include "core/op.h"

namespace arctune {

// Input 0 seen as [outer, width, inner], with the axis in the middle.
struct AxisSplit {
  int64_t outer, width, inner;
};

AxisSplit split_at_axis(const Call& call);

ARCTUNE_DECLARE_KERNELS(softmax)
ARCTUNE_DECLARE_KERNELS(softmax_grad)

}  // namespace arctune
