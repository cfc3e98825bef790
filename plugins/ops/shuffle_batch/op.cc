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

Op shuffle_batch_op() {
  return {"ShuffleBatch",
          {{"X", Accepts::kFloatOrIndex}, {"Seed", Accepts::kInt64, kOptional}},
          {{"Out", kRequired, ARCTUNE_TYPE_DATA, ARCTUNE_SHAPE_SAME, -1},
           {"ShuffleIdx", kRequired, ARCTUNE_TYPE_INT64, ARCTUNE_SHAPE_ROW_COUNT, -1},
           {"SeedOut", kRequired, ARCTUNE_TYPE_INT64, ARCTUNE_SHAPE_ONE, 1}},
          {integer_attribute("startup_seed", 0)},
          check_shuffle,
          cpu::shuffle_batch,
          ARCTUNE_CUDA_KERNEL(shuffle_batch)};
}

Op shuffle_batch_grad_op() {
  return {"ShuffleBatchGrad",
          {{"dOut", Accepts::kFloatOrIndex}, {"ShuffleIdx", Accepts::kIndex}},
          {{"dX", kRequired, ARCTUNE_TYPE_DATA, ARCTUNE_SHAPE_SAME, -1}},
          {},
          check_shuffle_grad,
          cpu::shuffle_batch_grad,
          ARCTUNE_CUDA_KERNEL(shuffle_batch_grad)};
}

}  // namespace arctune
