#include "core/checks.h"
#include "ops/cross_entropy/cross_entropy.h"

namespace arctune {
namespace {

void check_shapes(const Call& call) {
  expect_min_rank(call, 0, 1);
  const CrossEntropyArgs args(call);
  if (args.soft_label == is_index(args.label.type)) {
    reject(call, "Label",
           args.soft_label ? type_name(args.x.type) + " when soft_label is 1"
                           : "int32 or int64 when soft_label is 0",
           type_name(args.label.type));
  }
  if (args.soft_label) {
    expect_same_shape(call, 1, 0);
  } else {
    expect_one_per_row(call, 1);
  }
  if (args.d_loss.present()) expect_one_per_row(call, 2);
}

}  // namespace

Implementation cross_entropy_op() {
  return {check_shapes, cpu::cross_entropy, ARCTUNE_CUDA_KERNEL(cross_entropy)};
}

Implementation cross_entropy_grad_op() {
  return {check_shapes, cpu::cross_entropy_grad, ARCTUNE_CUDA_KERNEL(cross_entropy_grad)};
}

}  // namespace arctune
