#include "core/checks.h"
#include "ops/adamw/adamw.h"

namespace arctune {
namespace {

// A beta of 1 would make the bias correction divide by 0.
void check_betas(const Call& call) {
  for (const int beta : {adamw_attribute::kBeta1, adamw_attribute::kBeta2}) {
    if (static_cast<float>(call.real(beta)) < 1) continue;
    reject(call, call.op->attributes[beta].info.name, "a value below 1", text(call.real(beta)));
  }
}

void check_dense(const Call& call) {
  using namespace adamw_input;
  for (const int input : {kLearningRate, kGradScale, kStep}) expect_one_element(call, input);
  for (const TensorGroup& group : call.op->groups) {
    for (const int input : {kGrad, kFirst, kSecond, kMaster}) {
      expect_same_shape(call, group.inputs[input], group.inputs[kParam]);
    }
  }
}

void check_sparse(const Call& call) {
  using namespace sparse_adamw_input;
  expect_rows_of(call, kParam, kRows, kGrad);
  for (const int input : {kFirst, kSecond, kMaster}) expect_same_shape(call, input, kParam);
  for (const int input : {kLearningRate, kGradScale, kStep}) expect_one_element(call, input);
}

}  // namespace

Implementation adamw_op() {
  return {check_dense, cpu::adamw, ARCTUNE_CUDA_KERNEL(adamw), check_betas};
}

Implementation sparse_adamw_op() {
  return {check_sparse, cpu::sparse_adamw, ARCTUNE_CUDA_KERNEL(sparse_adamw), check_betas};
}

}  // namespace arctune
