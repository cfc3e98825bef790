#include "core/op.h"
#include "ops/adagrad/adagrad.h"
#include "ops/all_reduce/all_reduce.h"
#include "ops/cross_entropy/cross_entropy.h"
#include "ops/margin_cross_entropy/margin_cross_entropy.h"
#include "ops/margin_head/margin_head.h"
#include "ops/shuffle_batch/shuffle_batch.h"
#include "ops/softmax/softmax.h"

namespace arctune {

Attribute integer_attribute(const char* name, int64_t default_value, Range range) {
  Attribute attribute{{name, false, {}}, range};
  attribute.info.default_value.integer = default_value;
  return attribute;
}

Attribute real_attribute(const char* name, float default_value, Range range) {
  Attribute attribute{{name, true, {}}, range};
  attribute.info.default_value.real = default_value;
  return attribute;
}

// Positions are part of the C interface: append only.
const std::vector<Op>& op_table() {
  static const std::vector<Op> table = {
      softmax_op(),
      softmax_grad_op(),
      cross_entropy_op(),
      cross_entropy_grad_op(),
      margin_cross_entropy_op(),
      margin_cross_entropy_grad_op(),
      shuffle_batch_op(),
      shuffle_batch_grad_op(),
      adagrad_op(),
      sparse_adagrad_op(),
      margin_head_op(),
      margin_head_adagrad_op(),
      all_reduce_op(),
  };
  return table;
}

}  // namespace arctune
