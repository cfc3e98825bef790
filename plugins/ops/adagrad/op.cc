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

void check_master(const Call& call) {
  if (call.out[2].present() && !call.in[call.op->inputs.size() - 1].present()) {
    reject(call, "MasterParam", "a tensor, since MasterParamOut is asked for", "nothing");
  }
}

}  // namespace

Op adagrad_op() {
  return {"Adagrad",
          {{"Param", Accepts::kFloat},
           {"Grad", Accepts::kData},
           {"Moment", Accepts::kAccumulator},
           {"LearningRate", Accepts::kAccumulator},
           {"GradScale", Accepts::kAccumulator, kOptional},
           {"MasterParam", Accepts::kAccumulator, kOptional}},
          {{"ParamOut", kRequired, ARCTUNE_TYPE_DATA, ARCTUNE_SHAPE_SAME, 0},
           {"MomentOut", kRequired, ARCTUNE_TYPE_ACCUMULATOR, ARCTUNE_SHAPE_SAME, 2},
           {"MasterParamOut", kOptional, ARCTUNE_TYPE_ACCUMULATOR, ARCTUNE_SHAPE_SAME, 5}},
          {real_attribute("epsilon", 1e-6f, Range::kNonNegative)},
          check_dense,
          cpu::adagrad,
          ARCTUNE_CUDA_KERNEL(adagrad),
          /*check_attributes=*/nullptr,
          check_master,
          /*updates_state=*/true};
}

Op sparse_adagrad_op() {
  Op op = adagrad_op();
  op.name = "SparseAdagrad";
  op.inputs.insert(op.inputs.begin() + AdagradArgs::kRowsInput, {"Rows", Accepts::kIndex});
  for (Output& output : op.outputs) output.may_share += output.may_share >= AdagradArgs::kRowsInput;
  op.check_shapes = check_sparse;
  op.cpu = cpu::sparse_adagrad;
  op.cuda = ARCTUNE_CUDA_KERNEL(sparse_adagrad);
  return op;
}

}  // namespace arctune
