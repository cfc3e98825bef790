#include "core/checks.h"
#include "ops/softmax/softmax.h"

namespace arctune {
namespace {

void check_softmax(const Call& call) {
  expect_min_rank(call, 0, 1);
  split_at_axis(call);
}

void check_softmax_grad(const Call& call) {
  check_softmax(call);
  expect_same_shape(call, 1, 0);
}

}  // namespace

AxisSplit split_at_axis(const Call& call) {
  const Shape shape = call.in[0].shape;
  const int64_t given = call.integer(0);
  if (given < -shape.rank || given >= shape.rank) {
    reject(call, "axis",
           text("a value in [", -shape.rank, ", ", shape.rank - 1, "] for shape ", shape.str()),
           text(given));
  }
  const int axis = static_cast<int>(given < 0 ? given + shape.rank : given);
  return {shape.slice(0, axis).size(), shape[axis], shape.slice(axis + 1, shape.rank).size()};
}

Implementation softmax_op() { return {check_softmax, cpu::softmax, ARCTUNE_CUDA_KERNEL(softmax)}; }

Implementation softmax_grad_op() {
  return {check_softmax_grad, cpu::softmax_grad, ARCTUNE_CUDA_KERNEL(softmax_grad)};
}

}  // namespace arctune
