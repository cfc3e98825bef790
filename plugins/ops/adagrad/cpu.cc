#include <algorithm>

#include "core/checks.h"
#include "cpu/dispatch.h"
#include "cpu/parallel.h"
#include "cpu/sparse_rows.h"
#include "ops/adagrad/adagrad.h"

namespace arctune::cpu {
namespace {

// Weights are shared among threads in pieces of this many.
constexpr int64_t kPiece = 1024;

template <class T>
T* data_or_null(const Tensor& tensor) {
  return tensor.present() ? tensor.as<T>() : nullptr;
}

template <class T, class A = Accumulator<T>>
AdagradSpan<T> span_of(const AdagradArgs& args) {
  return {args.param.as<T>(),
          args.moment.as<A>(),
          data_or_null<A>(args.master),
          args.param_out.as<T>(),
          args.moment_out.as<A>(),
          data_or_null<A>(args.master_out),
          *args.learning_rate.as<A>(),
          args.grad_scale.present() ? *args.grad_scale.as<A>() : A(1),
          A(args.epsilon)};
}

void copy_state(const AdagradArgs& args, const Context& context) {
  parallel_copy(context, args.param_out.data, args.param.data, args.param_out.bytes());
  parallel_copy(context, args.moment_out.data, args.moment.data, args.moment_out.bytes());
  parallel_copy(context, args.master_out.data, args.master.data, args.master_out.bytes());
}

template <class T>
void update_all(const Kernels<T>& kernels, const AdagradArgs& args, const Context& context) {
  const AdagradSpan<T> span = span_of<T>(args);
  if (span.grad_scale == 0) return copy_state(args, context);
  const int64_t size = args.param.size();
  parallel_ranges(context, ceil_div(size, kPiece), kPiece, [&](int64_t begin, int64_t end) {
    const int64_t offset = begin * kPiece;
    kernels.adagrad(span, offset, std::min(end * kPiece, size) - offset,
                    args.grad.as<T>() + offset);
  });
}

template <class T>
void update_named(const Kernels<T>& kernels, const AdagradArgs& args, const Context& context) {
  const AdagradSpan<T> span = span_of<T>(args);
  if (span.grad_scale == 0) return;
  const SparseRows rows(kernels, args.param, args.rows, args.grad);
  rows.update(context, span, kernels.adagrad, kernels.adagrad_summed, span.param_out, span.moment,
              span.master);
}

}  // namespace

void adagrad(const Call& call, const Context& context) {
  const AdagradArgs args(call, /*sparse=*/false);
  with_kernels(args.param.type, [&](const auto& kernels) { update_all(kernels, args, context); });
}

void sparse_adagrad(const Call& call, const Context& context) {
  const AdagradArgs args(call, /*sparse=*/true);
  expect_in_range(call, AdagradArgs::kRowsInput, args.param.shape[0]);
  copy_state(args, context);
  with_kernels(args.param.type, [&](const auto& kernels) { update_named(kernels, args, context); });
}

}  // namespace arctune::cpu
