#include "cuda/pack.cuh"
#include "cuda/sort.cuh"
#include "ops/adagrad/adagrad.h"

namespace arctune::cuda {
namespace {

// A thread takes one pack of the accumulators, and as many elements of the narrower tensors.
template <class T>
constexpr int kRun = kPackSize<Accumulator<T>>;

template <int kSize, class T>
__device__ Array<T, kSize>& run_at(T* data, int64_t at) {
  return *reinterpret_cast<Array<T, kSize>*>(data + at);
}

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

  template <class To, class From, int kSize>
  static __device__ Array<To, kSize> converted(const Array<From, kSize> from) {
    Array<To, kSize> to;
#pragma unroll
    for (int i = 0; i < kSize; ++i) to.at[i] = To(from.at[i]);
    return to;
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

// The threads of a row's first mention sum all its mentions and update it.
template <class T, int kSize>
__global__ void __launch_bounds__(kBlock)
    sparse_kernel(Weights<T> weights, const SortedIndex* __restrict__ sorted, int64_t count,
                  int64_t rows, int64_t width) {
  const uint64_t at = thread_index() * kSize;
  const int64_t mention = at / static_cast<uint64_t>(width);
  if (mention >= count) return;
  const int64_t column = at - mention * width;
  const SortedIndex first = sorted[mention];
  const int64_t before = mention > 0 ? sorted[mention - 1].value : -1;
  const int64_t after = mention + 1 < count ? sorted[mention + 1].value : -1;
  if (before == first.value || first.value == rows) return;

  auto sum = weights.template gradient<kSize>(first.position * width + column);
  // A padding token may be named many thousands of times, so several loads are kept in flight.
  constexpr int kAhead = 4;
  bool more = after == first.value;
  for (int64_t next = mention + 1; more; next += kAhead) {
    decltype(sum) repeats[kAhead] = {};
#pragma unroll
    for (int r = 0; r < kAhead; ++r) {
      const SortedIndex repeat = sorted[min(next + r, count - 1)];
      more = next + r < count && repeat.value == first.value;
      if (more) repeats[r] = weights.template gradient<kSize>(repeat.position * width + column);
    }
#pragma unroll
    for (int r = 0; r < kAhead; ++r) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) sum.at[i] += repeats[r].at[i];
    }
  }
  weights.update(first.value * width + column, sum);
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
  const int64_t rows = args.param.shape[0], count = args.rows.size(), width = args.row_width();
  context.copy(args.param_out, args.param);
  context.copy(args.moment_out, args.moment);
  context.copy(args.master_out, args.master);
  const SortedIndex* sorted = sort_indices(
      args.rows.indices(), count, context.range_check(AdagradArgs::kRowsInput, rows), context);
  with_float_type(args.param.type, [&](auto t) {
    using T = decltype(t);
    const Weights<T> weights(args);
    const bool packed = weights.aligned() && width % kRun<T> == 0;
    context.launch(packed ? sparse_kernel<T, kRun<T>> : sparse_kernel<T, 1>,
                   {ceil_div(count * width, kBlock * (packed ? kRun<T> : 1))}, weights, sorted,
                   count, rows, width);
  });
}

size_t adagrad_workspace(const Call&) { return 0; }

size_t sparse_adagrad_workspace(const Call& call) {
  return sort_indices_workspace(call.in[AdagradArgs::kRowsInput].size());
}

}  // namespace arctune::cuda
