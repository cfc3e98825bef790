#include "core/checks.h"
#include "ops/adagrad/adagrad.h"

namespace arctune {
namespace {

// `moment` is the position of Moment; the other state follows it.
void check_state(const Call& call, int moment) {
  expect_same_shape(call, moment, 0);
  expect_one_element(call, moment + 1);
  expect_one_element(call, moment + 2);
  expect_same_shape(call, moment + 3, 0);
}

void check_dense(const Call& call) {
  expect_same_shape(call, 1, 0);
  check_state(call, 2);
}

void check_sparse(const Call& call) {
  expect_min_rank(call, 0, 1);
  expect_rank(call, AdagradArgs::kRowsInput, 1);
  const Shape param = call.in[0].shape;
  const Shape rows = call.in[AdagradArgs::kRowsInput].shape;
  std::vector<int64_t> grad(param.dims, param.dims + param.rank);
  grad[0] = rows[0];
  expect_shape(call, 2, {grad.data(), param.rank});
  check_state(call, 3);
}

}  // namespace

Implementation adagrad_op() { return {check_dense, cpu::adagrad, ARCTUNE_CUDA_KERNEL(adagrad)}; }

Implementation sparse_adagrad_op() {
  return {check_sparse, cpu::sparse_adagrad, ARCTUNE_CUDA_KERNEL(sparse_adagrad)};
}

}  // namespace arctune
