// A row op reduces each row to a statistic and then, if it has an output, maps the row:
//   Row begin(row)                                what `finish` needs, such as the target's logit
//   void add(Statistic&, values of each input)    Statistic::neutral() must add nothing
//   Result finish(Statistic, Row, row, is_leader) the leader writes what there is one of per row
//   A apply(Result, x...)                         one output value from one value of each input
// With kHasTarget, column target_of(row) is left out of the statistic and gets
// Result::target_output, and with `negated` the statistic is that of -x.
#pragma once

#include "cuda/statistics.cuh"

namespace arctune::cuda {

template <class Element, int kInputCount, class RowStatistic>
struct RowOp {
  using T = Element;
  using A = Accumulator<T>;
  using Statistic = RowStatistic;
  static constexpr int kInputs = kInputCount;
  static constexpr bool kHasTarget = false;
  static constexpr bool kMayOnlyReduce = false;
  static constexpr bool negated = false;
  struct Row {};

  __device__ Row begin(int64_t) const { return {}; }
  __device__ int64_t target_of(int64_t) const { return -1; }

  bool aligned() const { return pack_aligned(in[0], in[kInputs - 1], out); }

  const T* in[kInputs];
  T* out;  // null only with kMayOnlyReduce; may be one of the inputs
  A rate;  // of the statistic
};

template <class Op, int kSize>
__device__ typename Op::A apply_at(const Op& op, const typename Op::Result& result,
                                   const Array<typename Op::A, kSize> (&values)[Op::kInputs],
                                   int i) {
  if constexpr (Op::kInputs == 1) {
    return op.apply(result, values[0].at[i]);
  } else {
    return op.apply(result, values[0].at[i], values[1].at[i]);
  }
}

}  // namespace arctune::cuda
