#include <algorithm>

#include "cuda/updates.cuh"
#include "ops/adamw/adamw.h"

namespace arctune::cuda {
namespace {

template <class T, class A = Accumulator<T>>
struct Pointers {
  static Pointers of(const AdamWTensors& t) {
    return {t.param.as<T>(),     t.grad.as<T>(),       t.param_out.as<T>(),
            t.first.as<A>(),     t.second.as<A>(),     t.master.as<A>(),
            t.first_out.as<A>(), t.second_out.as<A>(), t.master_out.as<A>()};
  }

  bool aligned() const {
    return pack_aligned(param, grad, param_out, first, second, master, first_out, second_out,
                        master_out);
  }

  template <int kSize>
  __device__ Array<A, kSize> gradient(int64_t at) const {
    return converted<A>(run_at<kSize>(grad, at));
  }

  T *param, *grad, *param_out;
  A *first, *second, *master, *first_out, *second_out, *master_out;
};

template <class T, class A = Accumulator<T>>
struct Weights : Pointers<T> {
  // Every input is read before any output, which may share its buffer, is written.
  template <int kSize>
  __device__ void update(int64_t at, const Array<A, kSize>& gradients) const {
    const Pointers<T>& p = *this;
    Array<A, kSize> first = run_at<kSize>(p.first, at), second = run_at<kSize>(p.second, at);
    Array<A, kSize> weights =
        p.master ? run_at<kSize>(p.master, at) : converted<A>(run_at<kSize>(p.param, at));
    const AdamWCoefficients<A> c = settings.coefficients(decays);
    const bool steps = c.grad_scale != 0;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const A g = gradients.at[i] * c.grad_scale;
      const A m = c.beta1 * first.at[i] + c.rest1 * g;
      const A v = c.beta2 * second.at[i] + c.rest2 * g * g;
      const A w = c.kept * weights.at[i] - c.step_size * m / (c.root_scale * sqrt(v) + c.epsilon);
      // Not a branch, behind which the gradient's load would wait for the scale's.
      first.at[i] = steps ? m : first.at[i];
      second.at[i] = steps ? v : second.at[i];
      weights.at[i] = steps ? w : weights.at[i];
    }
    run_at<kSize>(p.param_out, at) = steps ? converted<T>(weights) : run_at<kSize>(p.param, at);
    run_at<kSize>(p.first_out, at) = first;
    run_at<kSize>(p.second_out, at) = second;
    if (p.master_out) run_at<kSize>(p.master_out, at) = weights;
  }

  AdamWSettings<A> settings;
  bool decays;
};

// The tensors of one launch. They travel as the kernel's argument, which a CUDA graph keeps a copy
// of, so nothing is uploaded.
template <class T, int kCapacity>
struct TensorList {
  struct Entry {
    Pointers<T> pointers;
    int64_t size;
    bool aligned, decays;
  };

  AdamWSettings<Accumulator<T>> settings;
  int count = 0;
  unsigned first_block[kCapacity] = {};
  Entry entries[kCapacity] = {};
};

// A launch's arguments hold 4 KB, and from CUDA 12.1 on 32 KB.
constexpr int kFewTensors = 39;
constexpr int kMostTensors = CUDART_VERSION >= 12010 ? 9 * kFewTensors : kFewTensors;
static_assert(sizeof(TensorList<double, kFewTensors>) <= 4096);
static_assert(sizeof(TensorList<double, kMostTensors>) <= 32764);

template <class T>
constexpr int kBlockElements = kBlock * kRun<T>;

// A block takes one stretch of one tensor, which it finds by bisection.
template <class T, int kCapacity>
__global__ void __launch_bounds__(kBlock) dense_kernel(const TensorList<T, kCapacity> list) {
  int low = 0;
  for (int high = list.count; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (list.first_block[middle] <= blockIdx.x) {
      low = middle;
    } else {
      high = middle;
    }
  }
  const auto entry = list.entries[low];
  const Weights<T> weights{entry.pointers, list.settings, entry.decays};
  const int64_t start = int64_t{blockIdx.x - list.first_block[low]} * kBlockElements<T>;
  int64_t at = start + threadIdx.x * (entry.aligned ? kRun<T> : 1);
  if (entry.aligned && at + kRun<T> <= entry.size) {
    return weights.update(at, weights.template gradient<kRun<T>>(at));
  }
  // The end of an aligned tensor, or any part of another.
  const int stride = entry.aligned ? 1 : kBlock;
#pragma unroll 1
  for (int i = 0; i < kRun<T> && at < entry.size; ++i, at += stride) {
    weights.update(at, weights.template gradient<1>(at));
  }
}

// Takes the shortest list that holds the tensors, since a launch copies all of it.
template <class T, int kCapacity = kMostTensors>
void launch_dense(const Call& call, const AdamWTensors* groups, int count, Context& context) {
  if constexpr (kCapacity > kFewTensors) {
    if (count <= kCapacity / 3) return launch_dense<T, kCapacity / 3>(call, groups, count, context);
  }
  TensorList<T, kCapacity> list{{call, adamw_input::kLearningRate}, count};
  int64_t blocks = 0;
  for (int i = 0; i < count; ++i) {
    const auto pointers = Pointers<T>::of(groups[i]);
    list.entries[i] = {pointers, groups[i].param.size(), pointers.aligned(), groups[i].decays};
    list.first_block[i] = static_cast<unsigned>(blocks);
    blocks += ceil_div(groups[i].param.size(), kBlockElements<T>);
  }
  context.launch(dense_kernel<T, kCapacity>, {blocks}, list);
}

}  // namespace

void adamw(const Call& call, Context& context) {
  for (const auto& of_type : adamw_groups(call)) {
    const std::vector<AdamWTensors>& groups = of_type.second;
    with_float_type(of_type.first, [&](auto t) {
      for (int done = 0, all = groups.size(); done < all; done += kMostTensors) {
        launch_dense<decltype(t)>(call, &groups[done], std::min(all - done, kMostTensors), context);
      }
    });
  }
}

void sparse_adamw(const Call& call, Context& context) {
  const AdamWTensors tensors = sparse_adamw_tensors(call);
  context.copy(tensors.param_out, tensors.param);
  context.copy(tensors.first_out, tensors.first);
  context.copy(tensors.second_out, tensors.second);
  context.copy(tensors.master_out, tensors.master);
  with_float_type(tensors.param.type, [&](auto t) {
    using T = decltype(t);
    const Weights<T> weights{
        Pointers<T>::of(tensors), {call, sparse_adamw_input::kLearningRate}, tensors.decays};
    update_rows<T>(weights, call, sparse_adamw_input::kRows, context);
  });
}

size_t adamw_workspace(const Call&) { return 0; }

size_t sparse_adamw_workspace(const Call& call) {
  return sort_indices_workspace(call.in[sparse_adamw_input::kRows].size());
}

}  // namespace arctune::cuda
