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
  expect_rows_of(call, 0, AdagradArgs::kRowsInput, 2);
  check_state(call, 3);
}

}  // namespace

Implementation adagrad_op() { return {check_dense, cpu::adagrad, ARCTUNE_CUDA_KERNEL(adagrad)}; }

Implementation sparse_adagrad_op() {
  return {check_sparse, cpu::sparse_adagrad, ARCTUNE_CUDA_KERNEL(sparse_adagrad)};
}

}  // namespace arctune
