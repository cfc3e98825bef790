// The kernels of trial_ops.py.
#include <cmath>

#include "core/checks.h"

namespace arctune {
namespace {

void check_powers(const Call& call) {
  expect_rank(call, 0, 1);
  expect_rank(call, 1, 2);
}

void powers(const Call& call, const cpu::Context&) {
  const Tensor &x = call.in[0], &w = call.in[1];
  float* y = call.out[0].as<float>();
  for (int64_t i = 0; i < x.size(); ++i) {
    for (int64_t j = 0; j < w.shape[0]; ++j) {
      double base = 0;
      for (int64_t d = 0; d < w.shape[1]; ++d) base += w.as<float>()[j * w.shape[1] + d];
      base *= x.as<float>()[i];
      for (int64_t p = 0; p < call.integer(0); ++p) *y++ = static_cast<float>(std::pow(base, p));
    }
  }
}

enum { kRate, kParam, kGrad, kSteps };
enum { kParamOut, kStepsOut };

void check_descend(const Call& call) {
  expect_one_element(call, kRate);
  for (const TensorGroup& group : call.op->groups) {
    expect_same_shape(call, group.inputs[kGrad], group.inputs[kParam]);
  }
}

template <class T>
void descend_one(float rate, const Tensor& param, const Tensor& grad, const Tensor& out) {
  for (int64_t i = 0; i < param.size(); ++i) {
    out.as<T>()[i] = param.as<T>()[i] - rate * grad.as<T>()[i];
  }
}

void descend(const Call& call, const cpu::Context&) {
  for (const auto& [in, out] : call.op->groups) {
    const Tensor &param = call.in[in[kParam]], &steps = call.in[in[kSteps]];
    const auto update = param.type == DType::kFloat64 ? descend_one<double> : descend_one<float>;
    update(*call.in[kRate].as<float>(), param, call.in[in[kGrad]], call.out[out[kParamOut]]);
    for (int64_t i = 0; i < steps.size(); ++i) {
      call.out[out[kStepsOut]].as<int64_t>()[i] = steps.as<int64_t>()[i] + 1;
    }
  }
}

}  // namespace

Implementation powers_op() { return {check_powers, powers, {}}; }
Implementation descend_op() { return {check_descend, descend, {}}; }

}  // namespace arctune
