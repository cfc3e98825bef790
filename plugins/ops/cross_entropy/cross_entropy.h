// Cross-entropy of probabilities.
//   hard labels: Loss = -log X[label]         dX[label] = -dLoss / X[label]
//   soft labels: Loss = -sum(Label * log X)   dX = -dLoss * Label / X
#pragma once

#include "core/op.h"

namespace arctune {

// In the loss, a logarithm of -inf or +inf counts as this, with its sign.
constexpr double kLogLimit = 1e20;

struct CrossEntropyArgs {
  static constexpr int kLabelInput = 1;

  explicit CrossEntropyArgs(const Call& call)
      : x(call.in[0]),
        label(call.in[kLabelInput]),
        d_loss(call.in[2]),
        out(call.out[0]),
        rows(x.shape.leading().size()),
        width(x.shape.last()),
        soft_label(call.integer(0)),
        ignore_index(call.integer(1)) {}

  Tensor x, label, d_loss;
  Tensor out;  // Loss, or dX
  int64_t rows, width;
  bool soft_label;
  int64_t ignore_index;
};

ARCTUNE_DECLARE_KERNELS(cross_entropy)
ARCTUNE_DECLARE_KERNELS(cross_entropy_grad)

}  // namespace arctune
