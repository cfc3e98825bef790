// Adam with decoupled weight decay. SparseAdamW first sums the gradients of repeated rows, in
// order of position, and leaves the other rows as they are.
#pragma once

#include <cmath>
#include <map>

#include "core/op.h"
#include "ops/adamw/coefficients.h"

namespace arctune {

// The positions in the descriptions.
namespace adamw_input {
enum { kLearningRate, kGradScale, kStep, kParam, kGrad, kFirst, kSecond, kMaster };
}
namespace sparse_adamw_input {
enum { kParam, kRows, kGrad, kFirst, kSecond, kLearningRate, kGradScale, kStep, kMaster };
}
namespace adamw_attribute {
enum { kBeta1, kBeta2, kEpsilon, kWeightDecay, kMinDecayRank };
}

// One weight, its gradient and its state.
struct AdamWTensors {
  Tensor param, grad, first, second, master;
  Tensor param_out, first_out, second_out, master_out;
  bool decays;
};

// The groups of an AdamW call that have elements, by their type.
inline std::map<DType, std::vector<AdamWTensors>> adamw_groups(const Call& call) {
  using namespace adamw_input;
  std::map<DType, std::vector<AdamWTensors>> groups;
  for (const auto& [in, out] : call.op->groups) {
    const Tensor& param = call.in[in[kParam]];
    if (param.size() == 0) continue;
    groups[param.type].push_back(
        {param, call.in[in[kGrad]], call.in[in[kFirst]], call.in[in[kSecond]], call.in[in[kMaster]],
         call.out[out[0]], call.out[out[1]], call.out[out[2]], call.out[out[3]],
         param.shape.rank >= call.integer(adamw_attribute::kMinDecayRank)});
  }
  return groups;
}

inline AdamWTensors sparse_adamw_tensors(const Call& call) {
  using namespace sparse_adamw_input;
  return {call.in[kParam], call.in[kGrad], call.in[kFirst], call.in[kSecond], call.in[kMaster],
          call.out[0],     call.out[1],    call.out[2],     call.out[3],      true};
}

// What all weights of a call share. The pointers are to the memory of the call's device.
template <class A>
class AdamWSettings {
 public:
  // `rate` is the position of LearningRate, which GradScale and Step follow.
  AdamWSettings(const Call& call, int rate)
      : learning_rate_(call.in[rate].as<float>()),
        grad_scale_(call.in[rate + 1].as<float>()),
        step_(call.in[rate + 2].as<int64_t>()),
        beta1_(A(call.real(adamw_attribute::kBeta1))),
        beta2_(A(call.real(adamw_attribute::kBeta2))),
        log_beta1_(std::log(beta1_)),
        log_beta2_(std::log(beta2_)),
        epsilon_(A(call.real(adamw_attribute::kEpsilon))),
        weight_decay_(A(call.real(adamw_attribute::kWeightDecay))) {}

  // 1 - beta^t is -expm1(t log(beta)), which loses no digits while beta^t is near 1.
  ARCTUNE_HOST_DEVICE AdamWCoefficients<A> coefficients(bool decays) const {
    const A rate = *learning_rate_, scale = *grad_scale_, t = A(*step_ > 1 ? *step_ : 1);
    return {scale,
            beta1_,
            1 - beta1_,
            beta2_,
            1 - beta2_,
            decays ? 1 - rate * weight_decay_ : 1,
            rate / -std::expm1(t * log_beta1_),
            1 / std::sqrt(-std::expm1(t * log_beta2_)),
            epsilon_};
  }

 private:
  const float *learning_rate_, *grad_scale_;
  const int64_t* step_;
  A beta1_, beta2_, log_beta1_, log_beta2_, epsilon_, weight_decay_;
};

ARCTUNE_DECLARE_KERNELS(adamw)
ARCTUNE_DECLARE_KERNELS(sparse_adamw)

}  // namespace arctune
