#include <algorithm>
#include <vector>

#include "core/checks.h"
#include "cpu/dispatch.h"
#include "cpu/parallel.h"
#include "cpu/sparse_rows.h"
#include "ops/adamw/adamw.h"

namespace arctune::cpu {
namespace {

// Weights are shared among threads in pieces of this many.
constexpr int64_t kPiece = 1024;

template <class T, class A = Accumulator<T>>
AdamWSpan<T> span_of(const AdamWTensors& tensors, const AdamWSettings<A>& settings) {
  return {tensors.param.as<T>(),
          tensors.first.as<A>(),
          tensors.second.as<A>(),
          tensors.master.as<A>(),
          tensors.param_out.as<T>(),
          tensors.first_out.as<A>(),
          tensors.second_out.as<A>(),
          tensors.master_out.as<A>(),
          settings.coefficients(tensors.decays)};
}

void copy_state(const AdamWTensors& tensors, const Context& context) {
  const auto copy = [&](const Tensor& to, const Tensor& from) {
    parallel_copy(context, to.data, from.data, to.bytes());
  };
  copy(tensors.param_out, tensors.param);
  copy(tensors.first_out, tensors.first);
  copy(tensors.second_out, tensors.second);
  copy(tensors.master_out, tensors.master);
}

// The pieces of all tensors are numbered through, so that small tensors share a task.
template <class T, class A = Accumulator<T>>
void update_all(const Kernels<T>& kernels, const Call& call,
                const std::vector<AdamWTensors>& groups, const Context& context) {
  const AdamWSettings<A> settings(call, adamw_input::kLearningRate);
  std::vector<int64_t> starts{0};
  for (const AdamWTensors& tensors : groups) {
    starts.push_back(starts.back() + ceil_div(tensors.param.size(), kPiece));
  }
  parallel_ranges(context, starts.back(), kPiece, [&](int64_t begin, int64_t end) {
    size_t group = std::upper_bound(starts.begin(), starts.end(), begin) - starts.begin() - 1;
    for (; starts[group] < end; ++group) {
      const AdamWTensors& tensors = groups[group];
      const int64_t offset = std::max<int64_t>(begin - starts[group], 0) * kPiece;
      const int64_t stop = std::min((end - starts[group]) * kPiece, tensors.param.size());
      kernels.adamw(span_of<T>(tensors, settings), offset, stop - offset,
                    tensors.grad.as<T>() + offset);
    }
  });
}

template <class T, class A = Accumulator<T>>
void update_named(const Kernels<T>& kernels, const Call& call, const AdamWTensors& tensors,
                  const Context& context) {
  const AdamWSettings<A> settings(call, sparse_adamw_input::kLearningRate);
  const AdamWSpan<T> span = span_of<T>(tensors, settings);
  if (span.coefficients.grad_scale == 0) return;
  const SparseRows rows(kernels, tensors.param, call.in[sparse_adamw_input::kRows], tensors.grad);
  rows.update(context, span, kernels.adamw, kernels.adamw_summed, span.param_out, span.first,
              span.second, span.master);
}

}  // namespace

void adamw(const Call& call, const Context& context) {
  const bool skips = *call.in[adamw_input::kGradScale].as<float>() == 0;
  for (const auto& of_type : adamw_groups(call)) {
    if (skips) {
      for (const AdamWTensors& tensors : of_type.second) copy_state(tensors, context);
    } else {
      with_kernels(of_type.first, [&](const auto& kernels) {
        update_all(kernels, call, of_type.second, context);
      });
    }
  }
}

void sparse_adamw(const Call& call, const Context& context) {
  const AdamWTensors tensors = sparse_adamw_tensors(call);
  expect_in_range(call, sparse_adamw_input::kRows, tensors.param.shape[0]);
  copy_state(tensors, context);
  with_kernels(tensors.param.type,
               [&](const auto& kernels) { update_named(kernels, call, tensors, context); });
}

}  // namespace arctune::cpu
