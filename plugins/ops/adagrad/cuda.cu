#include "cuda/updates.cuh"
#include "ops/adagrad/adagrad.h"

namespace arctune::cuda {
namespace {

template <class T, class A = Accumulator<T>>
struct Weights {
  explicit Weights(const AdagradArgs& args)
      : param(args.param.as<T>()),
        grad(args.grad.as<T>()),
        param_out(args.param_out.as<T>()),
        moment(args.moment.as<A>()),
        master(args.master.as<A>()),
        moment_out(args.moment_out.as<A>()),
        master_out(args.master_out.as<A>()),
        learning_rate(args.learning_rate.as<A>()),
        grad_scale(args.grad_scale.as<A>()),
        epsilon(A(args.epsilon)) {}

  bool aligned() const {
    return pack_aligned(param, grad, param_out, moment, master, moment_out, master_out);
  }

  template <int kSize>
  __device__ Array<A, kSize> gradient(int64_t at) const {
    return converted<A>(run_at<kSize>(grad, at));
  }

  // Every input is read before any output, which may share its buffer, is written.
  template <int kSize>
  __device__ void update(int64_t at, const Array<A, kSize>& gradients) const {
    Array<A, kSize> moments = run_at<kSize>(moment, at);
    Array<A, kSize> weights =
        master ? run_at<kSize>(master, at) : converted<A>(run_at<kSize>(param, at));
    const A scale = grad_scale ? *grad_scale : A(1);
    const A rate = *learning_rate;
    if (scale != 0) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        const A g = gradients.at[i] * scale;
        moments.at[i] += g * g;
        weights.at[i] -= rate * g / (sqrt(moments.at[i]) + epsilon);
      }
    }
    run_at<kSize>(param_out, at) = scale != 0 ? converted<T>(weights) : run_at<kSize>(param, at);
    run_at<kSize>(moment_out, at) = moments;
    if (master_out) run_at<kSize>(master_out, at) = weights;
  }

  T *param, *grad, *param_out;
  A *moment, *master, *moment_out, *master_out;
  const A *learning_rate, *grad_scale;
  A epsilon;
};

template <class T, int kSize>
__global__ void __launch_bounds__(kBlock) dense_kernel(Weights<T> weights, int64_t size) {
  const int64_t at = thread_index() * kSize;
  if (at + kSize <= size) return weights.update(at, weights.template gradient<kSize>(at));
  for (int64_t i = at; i < size; ++i) weights.update(i, weights.template gradient<1>(i));
}

}  // namespace

void adagrad(const Call& call, Context& context) {
  const AdagradArgs args(call, /*sparse=*/false);
  with_float_type(args.param.type, [&](auto t) {
    using T = decltype(t);
    const Weights<T> weights(args);
    const bool packed = weights.aligned();
    context.launch(packed ? dense_kernel<T, kRun<T>> : dense_kernel<T, 1>,
                   {ceil_div(args.param.size(), kBlock * (packed ? kRun<T> : 1))}, weights,
                   args.param.size());
  });
}

void sparse_adagrad(const Call& call, Context& context) {
  const AdagradArgs args(call, /*sparse=*/true);
  context.copy(args.param_out, args.param);
  context.copy(args.moment_out, args.moment);
  context.copy(args.master_out, args.master);
  with_float_type(args.param.type, [&](auto t) {
    using T = decltype(t);
    update_rows<T>(Weights<T>(args), call, AdagradArgs::kRowsInput, context);
  });
}

size_t adagrad_workspace(const Call&) { return 0; }

size_t sparse_adagrad_workspace(const Call& call) {
  return sort_indices_workspace(call.in[AdagradArgs::kRowsInput].size());
}

}  // namespace arctune::cuda
