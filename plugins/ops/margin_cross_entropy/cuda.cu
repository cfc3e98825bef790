#include "cuda/rows.cuh"
#include "ops/margin_cross_entropy/margin_cross_entropy.h"

namespace arctune::cuda {
namespace {

// The loss with its softmax or, given a dLoss, with its gradient.
template <class T, class A = Accumulator<T>>
struct MarginCrossEntropy : RowOp<T, 1, MaxAndSum<A>> {
  static constexpr bool kHasTarget = true;

  struct Row {
    int64_t label;
    int64_t target;  // -1 for an ignored or bad label
    A cosine, d_loss;
  };

  struct Result {
    int64_t target;
    A target_output;
    A max, factor;
    bool is_zero;  // whatever the logits hold
  };

  __device__ Row begin(int64_t row) const {
    const int64_t label = labels[row];
    const bool valid = label != ignore_index && range.holds(label);
    return {label, valid ? label : -1, valid ? A(this->in[0][row * range.limit + label]) : A(0),
            d_loss ? d_loss[row] : A(0)};
  }

  template <int kSize>
  __device__ void add(MaxAndSum<A>& others, const Array<A, kSize> (&x)[1], unsigned skipped) const {
    Array<A, kSize> logits;
#pragma unroll
    for (int i = 0; i < kSize; ++i) logits.at[i] = rounded_product(x[0].at[i], margin.scale);
    others.add(logits, skipped);
  }

  __device__ Result finish(MaxAndSum<A> others, const Row& state, int64_t row,
                           bool is_leader) const {
    if (state.target < 0) {
      const bool ignored = state.label == ignore_index;
      if (is_leader && loss) loss[row] = ignored ? A(0) : A(NAN);
      if (is_leader && !ignored) range.report(row, state.label);
      return {-1, 0, others.max, 1 / others.sum, d_loss != nullptr};
    }
    const Target<A> target = margin.target(state.cosine);
    const RowSoftmax<A> softmax = join_target(target.logit, others.max, others.sum);
    if (is_leader && loss) loss[row] = softmax.loss;
    if (!d_loss) {
      return {state.target, softmax.target_probability, others.max, softmax.others_weight, false};
    }
    const A d_logit = state.d_loss * margin.scale;
    return {state.target, -d_logit * softmax.others_probability * target.slope, others.max,
            d_logit * softmax.others_weight, false};
  }

  __device__ A apply(const Result& row, A x) const {
    return row.is_zero ? A(0) : fast_exp(rounded_product(x, margin.scale) - row.max) * row.factor;
  }

  Indices labels;
  const A* d_loss;
  A* loss;
  Margin<A> margin;
  int64_t ignore_index;
  RangeCheck range;
};

}  // namespace

void margin_cross_entropy(const Call& call, Context& context) {
  const MarginArgs args(call);
  with_float_type(args.logits.type, [&](auto t) {
    using T = decltype(t);
    using A = Accumulator<T>;
    const MarginCrossEntropy<T> op{{{args.logits.as<T>()}, args.out.as<T>()},
                                   args.label.indices(),
                                   args.d_loss.as<A>(),
                                   args.loss.as<A>(),
                                   args.margin<A>(),
                                   args.ignore_index,
                                   context.range_check(MarginArgs::kLabelInput, args.width)};
    launch_rows(op, args.rows, args.width, context);
  });
}

size_t margin_cross_entropy_workspace(const Call& call) {
  const MarginArgs args(call);
  return rows_workspace(args.rows, args.width, args.logits.type, 1);
}

}  // namespace arctune::cuda
