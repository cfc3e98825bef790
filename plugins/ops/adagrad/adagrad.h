// g = GradScale * Grad;  MomentOut = Moment + g^2;
// ParamOut = Param - LearningRate * g / (sqrt(MomentOut) + epsilon)
// SparseAdagrad first sums the gradients of repeated rows, in order of position.
#pragma once

#include "core/op.h"

namespace arctune {

// The arguments of both ops. Rows, where there is one, moves the later inputs along.
struct AdagradArgs {
  static constexpr int kRowsInput = 1;

  AdagradArgs(const Call& call, bool sparse)
      : param(call.in[0]),
        rows(sparse ? call.in[kRowsInput] : Tensor{}),
        grad(call.in[1 + sparse]),
        moment(call.in[2 + sparse]),
        learning_rate(call.in[3 + sparse]),
        grad_scale(call.in[4 + sparse]),
        master(call.in[5 + sparse]),
        param_out(call.out[0]),
        moment_out(call.out[1]),
        master_out(call.out[2]),
        epsilon(call.real(0)) {}

  Tensor param, rows, grad, moment, learning_rate, grad_scale, master;
  Tensor param_out, moment_out, master_out;
  double epsilon;
};

ARCTUNE_DECLARE_KERNELS(adagrad)
ARCTUNE_DECLARE_KERNELS(sparse_adagrad)

}  // namespace arctune
