#include "core/checks.h"
#include "ops/cross_entropy/cross_entropy.h"

namespace arctune {
namespace {

std::vector<Attribute> attributes() {
  return {integer_attribute("soft_label", 0, Range::kFlag),
          integer_attribute("ignore_index", -100)};
}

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

Op cross_entropy_op() {
  return {"CrossEntropy",
          {{"X", Accepts::kFloat}, {"Label", Accepts::kDataOrIndex}},
          {{"Loss", kRequired, ARCTUNE_TYPE_ACCUMULATOR, ARCTUNE_SHAPE_LEADING, -1}},
          attributes(),
          check_shapes,
          cpu::cross_entropy,
          ARCTUNE_CUDA_KERNEL(cross_entropy)};
}

Op cross_entropy_grad_op() {
  return {
      "CrossEntropyGrad",
      {{"X", Accepts::kFloat}, {"Label", Accepts::kDataOrIndex}, {"dLoss", Accepts::kAccumulator}},
      {{"dX", kRequired, ARCTUNE_TYPE_DATA, ARCTUNE_SHAPE_SAME, -1}},
      attributes(),
      check_shapes,
      cpu::cross_entropy_grad,
      ARCTUNE_CUDA_KERNEL(cross_entropy_grad)};
}

}  // namespace arctune
