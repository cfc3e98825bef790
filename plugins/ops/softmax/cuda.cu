#include "cuda/columns.cuh"
#include "cuda/rows.cuh"
#include "ops/softmax/softmax.h"

namespace arctune::cuda {
namespace {

template <class T, class A = Accumulator<T>>
struct Softmax : RowOp<T, 1, MaxAndSum<A>> {
  struct Result {
    A max, inverse_sum;
  };

  template <int kSize>
  __device__ void add(MaxAndSum<A>& row, const Array<A, kSize> (&x)[1]) const {
    row.add(x[0], this->rate);
  }

  // A row of -inf has sum 0, and 0 * inf makes it NaN.
  __device__ Result finish(MaxAndSum<A> row, typename Softmax::Row, int64_t, bool) const {
    return {row.max, FastMath::divide(A(1), row.sum)};
  }

  __device__ A apply(const Result& row, A x) const {
    return fast_exp2((x - row.max) * this->rate) * row.inverse_sum;
  }
};

template <class T, class A = Accumulator<T>>
struct SoftmaxGrad : RowOp<T, 2, Sum<A>> {
  using Result = Sum<A>;

  template <int kSize>
  __device__ void add(Sum<A>& row, const Array<A, kSize> (&x)[2]) const {
    Array<A, kSize> products;
#pragma unroll
    for (int i = 0; i < kSize; ++i) products.at[i] = x[0].at[i] * x[1].at[i];
    row.add(products);
  }

  __device__ Result finish(Sum<A> row, typename SoftmaxGrad::Row, int64_t, bool) const {
    return row;
  }

  __device__ A apply(const Result& row, A y, A dy) const { return y * (dy - row.sum); }
};

template <class Op>
void launch_along_axis(const Call& call, Context& context) {
  if (call.in[0].size() == 0) return;
  Op op{};
  for (int i = 0; i < Op::kInputs; ++i) op.in[i] = call.in[i].as<typename Op::T>();
  op.rate = kLog2E;
  op.out = call.out[0].as<typename Op::T>();
  const auto [outer, width, inner] = split_at_axis(call);
  if (inner == 1) return launch_rows(op, outer, width, context);
  launch_columns(op, outer, width, inner, context);
}

size_t workspace_along_axis(const Call& call, int inputs) {
  const auto [outer, width, inner] = split_at_axis(call);
  const size_t rows = rows_workspace(outer, width, call.in[0].type, inputs);
  return inner > 1 ? std::max(rows, kColumnsWorkspace) : rows;
}

}  // namespace

void softmax(const Call& call, Context& context) {
  with_float_type(call.in[0].type,
                  [&](auto t) { launch_along_axis<Softmax<decltype(t)>>(call, context); });
}

void softmax_grad(const Call& call, Context& context) {
  with_float_type(call.in[0].type,
                  [&](auto t) { launch_along_axis<SoftmaxGrad<decltype(t)>>(call, context); });
}

size_t softmax_workspace(const Call& call) { return workspace_along_axis(call, 1); }
size_t softmax_grad_workspace(const Call& call) { return workspace_along_axis(call, 2); }

}  // namespace arctune::cuda
