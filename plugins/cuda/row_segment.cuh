// The packs of a row, and what a row op does with one.
//
// A row op reduces each row to a statistic and then, if it has an output, maps the row:
//   T, kInputs, Statistic
//   Row begin(row)                                what it needs to know first, such as the label
//   void add(Statistic&, Values, skipped)         `skipped` has a bit for each value to leave out
//   Result finish(Statistic, Row, row, is_leader) the leader writes what there is one of per row
//   A apply(Result, x...)                         one output value from one value of each input
// With kHasTarget, column Row::target is left out of the statistic, and column Result::target gets
// Result::target_output.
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
  struct Row {};

  __device__ Row begin(int64_t) const { return {}; }

  const T* in[kInputs];
  T* out;  // may be null, and may be one of the inputs
};

template <class Op>
struct Packs {
  Pack of[Op::kInputs];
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

struct Matrix {
  int64_t rows, width;
  bool aligned;  // every tensor starts on a pack boundary; else packs are moved by element
};

// Packs lie on the tensor's grid, not the row's, so they are 16-byte accesses at any width; those
// at a row's ends are partly outside it. Sums therefore depend on the shape, never on addresses.
template <class Op>
class Segment {
 public:
  using T = typename Op::T;
  static constexpr int kSize = kPackSize<T>;

  // The most packs that any row needs when it starts from a multiple of `grid` packs.
  static int64_t packs_per_row(int64_t width, int grid) {
    const int64_t period = grid * kSize;
    const int64_t step = width & -width;  // rows start at multiples of this
    return ceil_div(width + (width && step < period ? period - step : 0), kSize);
  }

  // Up to `count` packs from the row's pack number `first`; none for a row past the last.
  __device__ Segment(const Op& op, const Matrix& matrix, int64_t row, int grid, int64_t first,
                     int count)
      : op_(op), aligned_(matrix.aligned) {
    const int64_t start = row * matrix.width;
    column_ = first * kSize - (start & (grid * kSize - 1));
    offset_ = start + column_;
    begin_ = static_cast<int>(max(-column_, int64_t{0}));
    const int64_t left = row < matrix.rows ? matrix.width - column_ : 0;
    end_ = static_cast<int>(min(max(left, int64_t{0}), int64_t{count} * kSize));
    const int64_t in_tensor = (matrix.rows * matrix.width - offset_) / kSize;
    whole_packs_ = aligned_ ? static_cast<int>(min(in_tensor, int64_t{count})) : 0;
  }

  __device__ int size() const { return (end_ + kSize - 1) / kSize; }
  __device__ bool has(int pack) const { return pack * kSize < end_; }
  __device__ bool loads_whole(int pack) const { return pack < whole_packs_; }

  __device__ const Pack* address(int input, int pack) const {
    return reinterpret_cast<const Pack*>(op_.in[input] + offset_) + pack;
  }

  template <bool kLastUse = false>
  __device__ Packs<Op> load(int pack) const {
    Packs<Op> packs;
#pragma unroll
    for (int i = 0; i < Op::kInputs; ++i) {
      if (loads_whole(pack)) {
        packs.of[i] = kLastUse ? __ldcs(address(i, pack)) : *address(i, pack);
      } else {
        const int at = pack * kSize;
        packs.of[i] = load_elements(op_.in[i] + offset_ + at, begin_ - at, end_ - at);
      }
    }
    return packs;
  }

  // Takes the target from a Row or a Result.
  template <class State>
  __device__ void aim(const State& state) {
    if constexpr (Op::kHasTarget) {
      const int64_t at = state.target - column_;
      target_ = state.target >= 0 && at >= 0 && at < end_ ? static_cast<int>(at) : -kSize;
    }
  }

  __device__ void add(typename Op::Statistic& statistic, const Packs<Op>& packs, int pack) const {
    const int at = pack * kSize;
    unsigned skipped = target_bit(at);
    if (!inside(at)) {
      skipped |= ~(~0u << min(max(begin_ - at, 0), kSize)) | ~0u << min(end_ - at, kSize);
    }
    Unpacked<T> values[Op::kInputs];
    unpack_all(packs, values);
    op_.add(statistic, values, skipped);
  }

  template <bool kStreaming = false>
  __device__ void store(const typename Op::Result& result, const Packs<Op>& packs, int pack) const {
    const int at = pack * kSize;
    Unpacked<T> values[Op::kInputs], mapped;
    unpack_all(packs, values);
#pragma unroll
    for (int i = 0; i < kSize; ++i) mapped.at[i] = apply_at(op_, result, values, i);
    if constexpr (Op::kHasTarget) overwrite(mapped, target_bit(at), result.target_output);
    T* to = op_.out + offset_ + at;
    if (!aligned_ || !inside(at)) {
      store_elements(to, to_pack<T>(mapped), begin_ - at, end_ - at);
    } else if (kStreaming) {
      __stcs(reinterpret_cast<Pack*>(to), to_pack<T>(mapped));
    } else {
      *reinterpret_cast<Pack*>(to) = to_pack<T>(mapped);
    }
  }

 private:
  __device__ bool inside(int at) const { return at >= begin_ && at + kSize <= end_; }

  __device__ unsigned target_bit(int at) const {
    const unsigned distance = target_ - at;
    return Op::kHasTarget && distance < kSize ? 1u << distance : 0;
  }

  static __device__ void unpack_all(const Packs<Op>& packs, Unpacked<T> (&values)[Op::kInputs]) {
#pragma unroll
    for (int i = 0; i < Op::kInputs; ++i) values[i] = unpack<T>(packs.of[i]);
  }

  const Op& op_;
  bool aligned_;
  int64_t column_, offset_;  // of pack 0, in the row and in the tensor
  int begin_, end_;          // the row's elements, counted from pack 0
  int whole_packs_;
  int target_ = -kSize;
};

// A thread's packs `first`, `first + stride`, ... of a segment, held in registers.
template <class Op, int kCount>
struct HeldPacks {
  template <bool kLastUse = false>
  __device__ void load(const Segment<Op>& segment) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (segment.has(pack(i))) held[i] = segment.template load<kLastUse>(pack(i));
    }
  }

  __device__ typename Op::Statistic reduce(const Segment<Op>& segment) const {
    auto statistic = Op::Statistic::empty();
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (segment.has(pack(i))) segment.add(statistic, held[i], pack(i));
    }
    return statistic;
  }

  template <bool kStreaming = false>
  __device__ void store(const Segment<Op>& segment, const typename Op::Result& result) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (segment.has(pack(i))) segment.template store<kStreaming>(result, held[i], pack(i));
    }
  }

  __device__ int pack(int i) const { return first + i * stride; }

  int first, stride;
  Packs<Op> held[kCount];
};

}  // namespace arctune::cuda
