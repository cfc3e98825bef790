#include "cuda/rows.cuh"
#include "ops/margin_cross_entropy/cuda_sharded.cuh"

namespace arctune::cuda {
namespace {

// The loss with its softmax or, given a dLoss, with its gradient.
template <class T, class A = Accumulator<T>>
struct MarginCrossEntropy : RowOp<T, 1, MaxAndSum<A>> {
  static constexpr bool kHasTarget = true, kMayOnlyReduce = true;

  struct Row {
    int64_t label;
    A cosine, d_loss;
  };

  struct Result {
    A target_output;
    A max, factor;
    bool is_zero;  // whatever the logits hold
  };

  __device__ bool counts(int64_t label) const {
    return label != ignore_index && range.holds(label);
  }

  __device__ int64_t target_of(int64_t row) const {
    const int64_t label = labels[row];
    return counts(label) ? label : -1;
  }

  __device__ Row begin(int64_t row) const {
    const int64_t label = labels[row];
    return {label, counts(label) ? A(this->in[0][row * range.limit + label]) : A(0),
            d_loss ? d_loss[row] : A(0)};
  }

  template <int kSize>
  __device__ void add(MaxAndSum<A>& others, const Array<A, kSize> (&x)[1]) const {
    others.add(x[0], this->rate);
  }

  __device__ Result finish(MaxAndSum<A> others, const Row& state, int64_t row,
                           bool is_leader) const {
    if (statistics) {
      if (is_leader) statistics[row] = others;
      return {};
    }
    const A max = negated ? -others.max : others.max;
    if (!counts(state.label)) {
      const bool ignored = state.label == ignore_index;
      if (is_leader && loss) loss[row] = ignored ? A(0) : A(NAN);
      if (is_leader && !ignored) range.report(row, state.label);
      return {0, max, FastMath::divide(A(1), others.sum), d_loss != nullptr};
    }
    const Target<A> target = margin.template target<FastMath>(state.cosine);
    // With no finite other class, `max` is only the starting value.
    const A others_max = others.sum == 0 ? A(-INFINITY) : max * margin.scale;
    const RowSoftmax<A> softmax = join_target<FastMath>(target.logit, others_max, others.sum);
    if (is_leader && loss) loss[row] = softmax.loss;
    if (!d_loss) return {softmax.target_probability, max, softmax.others_weight, false};
    const A d_logit = state.d_loss * margin.scale;
    return {-d_logit * softmax.others_probability * target.slope, max,
            d_logit * softmax.others_weight, false};
  }

  __device__ A apply(const Result& row, A x) const {
    return fast_exp2((x - row.max) * signed_rate) * row.factor;
  }

  A signed_rate;
  bool negated;
  Indices labels;
  const A* d_loss;
  A* loss;
  Margin<A> margin;
  int64_t ignore_index;
  RangeCheck range;
  MaxAndSum<A>* statistics = nullptr;  // if given, all that is written
};

template <class T, class A = Accumulator<T>>
MarginCrossEntropy<T> row_op(const MarginArgs& args, const Context& context) {
  const Margin<A> margin = args.margin<A>();
  const A rate = rate_of(margin.scale);
  const bool negated = margin.scale < 0;
  return {{{args.logits.as<T>()}, args.out.as<T>(), rate},
          negated ? -rate : rate,
          negated,
          args.label.indices(),
          args.d_loss.as<A>(),
          args.loss.as<A>(),
          margin,
          args.ignore_index,
          context.range_check(MarginArgs::kLabelInput, args.width)};
}

}  // namespace

void reduce_other_classes(const MarginArgs& args, const int64_t* columns, void* statistics,
                          Context& context) {
  with_float_type(args.logits.type, [&](auto t) {
    auto op = row_op<decltype(t)>(args, context);
    op.out = nullptr;
    op.labels = {columns, /*wide=*/true};
    op.ignore_index = -1;
    op.statistics = static_cast<decltype(op.statistics)>(statistics);
    launch_rows(op, args.rows, args.width, context);
  });
}

void margin_cross_entropy(const Call& call, Context& context) {
  const MarginArgs args(call);
  if (args.shard.active()) return sharded_margin_cross_entropy(call, context);
  with_float_type(args.logits.type, [&](auto t) {
    launch_rows(row_op<decltype(t)>(args, context), args.rows, args.width, context);
  });
}

size_t margin_cross_entropy_workspace(const Call& call) {
  const MarginArgs args(call);
  if (args.shard.active()) return sharded_margin_cross_entropy_workspace(call);
  return rows_workspace(args.rows, args.width, args.logits.type, 1);
}

}  // namespace arctune::cuda
