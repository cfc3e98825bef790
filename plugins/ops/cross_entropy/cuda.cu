#include "cuda/rows.cuh"
#include "ops/cross_entropy/cross_entropy.h"

namespace arctune::cuda {
namespace {

template <class A>
__device__ A limited(A logarithm) {
  return isinf(logarithm) ? copysign(A(kLogLimit), logarithm) : logarithm;
}

template <class T, class A = Accumulator<T>>
struct SoftCrossEntropy : RowOp<T, 2, Sum<A>> {
  static constexpr bool kMayOnlyReduce = true;
  struct Result {};

  template <int kSize>
  __device__ void add(Sum<A>& row, const Array<A, kSize> (&x)[2]) const {
    const auto sum_with = [&](auto logarithm) {
      A sum = 0;
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        const A label = x[1].at[i], term = logarithm(x[0].at[i]);
        sum = label == 0 ? sum : sum - label * term;
      }
      return sum;
    };
    // Only a probability of 0, a subnormal one or an infinite one needs the slower form.
    A sum = sum_with([](A p) { return fast_log</*kFlushes=*/true>(p); });
    if (!isfinite(sum)) sum = sum_with([](A p) { return limited(fast_log(p)); });
    row.sum += sum;
  }

  __device__ Result finish(Sum<A> total, typename SoftCrossEntropy::Row, int64_t row,
                           bool is_leader) const {
    if (is_leader) loss[row] = total.sum;
    return {};
  }

  __device__ A apply(const Result&, A, A) const { return 0; }

  A* loss;
};

// One thread for each row. Given a dLoss it writes into a zeroed dX, else the loss.
template <class T, class A = Accumulator<T>>
__global__ void hard_label_kernel(const T* x, Indices labels, const A* d_loss, void* out,
                                  int64_t rows, int64_t ignore_index, RangeCheck range) {
  const int64_t row = thread_index();
  if (row >= rows) return;
  const int64_t label = labels[row];
  A loss = 0;
  if (label != ignore_index && !range.holds(label)) {
    range.report(row, label);
    loss = NAN;
  } else if (label != ignore_index) {
    const int64_t at = row * range.limit + label;
    if (d_loss) static_cast<T*>(out)[at] = T(-d_loss[row] / A(x[at]));
    loss = 0 - limited(log(A(x[at])));
  }
  if (!d_loss) static_cast<A*>(out)[row] = loss;
}

constexpr int kGradThreadPacks = 2;

// Treats the tensors as flat; a pack may span several rows.
template <class T, class A = Accumulator<T>>
__global__ void __launch_bounds__(kBlock)
    soft_label_grad_kernel(const T* x, const T* label, const A* d_loss, T* d_x, Matrix matrix) {
  constexpr int kSize = kPackSize<T>;
  const int64_t size = matrix.rows * matrix.width;
  const int64_t first = (int64_t{blockIdx.x} * kBlock * kGradThreadPacks + threadIdx.x) * kSize;
  const auto count = [&](int64_t at) { return static_cast<int>(min(size - at, int64_t{kSize})); };
  const auto load = [&](const T* from, int64_t at) {
    return matrix.aligned && count(at) == kSize ? *reinterpret_cast<const Pack*>(from + at)
                                                : load_elements(from + at, 0, count(at));
  };
  Pack xs[kGradThreadPacks], labels[kGradThreadPacks];
#pragma unroll
  for (int p = 0; p < kGradThreadPacks; ++p) {
    const int64_t at = min(first + p * kBlock * kSize, size);
    xs[p] = load(x, at);
    labels[p] = load(label, at);
  }
#pragma unroll
  for (int p = 0; p < kGradThreadPacks; ++p) {
    const int64_t at = first + p * kBlock * kSize;
    if (at >= size) return;
    int64_t row = static_cast<uint64_t>(at) / static_cast<uint64_t>(matrix.width);
    const int short_width = static_cast<int>(min(matrix.width, int64_t{kSize}));
    int row_end = static_cast<int>(min((row + 1) * matrix.width - at, int64_t{kSize}));
    A factor = -d_loss[row];
    const Unpacked<T> probabilities = unpack<T>(xs[p]);
    Unpacked<T> values = unpack<T>(labels[p]);
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (i == row_end) {
        factor = -d_loss[min(++row, matrix.rows - 1)];
        row_end += short_width;
      }
      values.at[i] = values.at[i] == 0 ? A(0) : factor * values.at[i] / probabilities.at[i];
    }
    if (matrix.aligned && count(at) == kSize) {
      store_pack(d_x + at, to_pack<T>(values));
    } else {
      store_elements(d_x + at, to_pack<T>(values), 0, count(at));
    }
  }
}

template <class T>
void launch_hard_labels(const CrossEntropyArgs& args, Context& context) {
  context.launch(hard_label_kernel<T>, {ceil_div(args.rows, kBlock)}, args.x.as<T>(),
                 args.label.indices(), args.d_loss.as<Accumulator<T>>(), args.out.data, args.rows,
                 args.ignore_index, context.range_check(CrossEntropyArgs::kLabelInput, args.width));
}

}  // namespace

void cross_entropy(const Call& call, Context& context) {
  const CrossEntropyArgs args(call);
  with_float_type(args.x.type, [&](auto t) {
    using T = decltype(t);
    if (!args.soft_label) return launch_hard_labels<T>(args, context);
    const SoftCrossEntropy<T> op{{{args.x.as<T>(), args.label.as<T>()}, nullptr, 0},
                                 args.out.as<Accumulator<T>>()};
    launch_rows(op, args.rows, args.width, context);
  });
}

void cross_entropy_grad(const Call& call, Context& context) {
  const CrossEntropyArgs args(call);
  with_float_type(args.x.type, [&](auto t) {
    using T = decltype(t);
    if (!args.soft_label) {
      context.fill(args.out.data, 0, args.out.bytes());
      return launch_hard_labels<T>(args, context);
    }
    context.launch(
        soft_label_grad_kernel<T>,
        {ceil_div(args.x.size(), kBlock * kGradThreadPacks * kPackSize<T>)}, args.x.as<T>(),
        args.label.as<T>(), args.d_loss.as<Accumulator<T>>(), args.out.as<T>(),
        {args.rows, args.width, pack_aligned(args.x.data, args.label.data, args.out.data)});
  });
}

size_t cross_entropy_workspace(const Call& call) {
  const CrossEntropyArgs args(call);
  return args.soft_label ? rows_workspace(args.rows, args.width, args.x.type, 2) : 0;
}

size_t cross_entropy_grad_workspace(const Call&) { return 0; }

}  // namespace arctune::cuda
