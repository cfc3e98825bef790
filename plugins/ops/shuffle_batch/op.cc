#include "core/checks.h"
#include "ops/shuffle_batch/shuffle_batch.h"

namespace arctune {
namespace {

void check_shuffle(const Call& call) {
  expect_min_rank(call, 0, 1);
  expect_one_element(call, 1);
}

void check_shuffle_grad(const Call& call) {
  expect_min_rank(call, 0, 1);
  const int64_t rows = ShuffleRows(call.in[0]).count;
  expect_shape(call, 1, {&rows, 1});
}

}  // namespace

Implementation shuffle_batch_op() {
  return {check_shuffle, cpu::shuffle_batch, ARCTUNE_CUDA_KERNEL(shuffle_batch)};
}

Implementation shuffle_batch_grad_op() {
  return {check_shuffle_grad, cpu::shuffle_batch_grad, ARCTUNE_CUDA_KERNEL(shuffle_batch_grad)};
}

}  // namespace arctune
