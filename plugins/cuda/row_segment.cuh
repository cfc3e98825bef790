// A run of a row's packs, and what a row op does with them.
#pragma once

#include <algorithm>

#include "cuda/row_op.cuh"

namespace arctune::cuda {

// Wide rows start from a 128-byte line, so that no warp's access straddles two.
constexpr int kLinePacks = 8;

template <class Op>
struct Packs {
  Pack of[Op::kInputs];
};

struct Matrix {
  int64_t rows, width;
  bool aligned;  // every tensor starts on a pack boundary; else packs are moved by element
};

// Packs lie on the tensor's grid, not the row's, so they are 16-byte accesses at any width; those
// at a row's ends are partly outside it. Sums therefore depend on the shape, never on addresses.
// Most packs are plain: whole, and without the target. Only the others pay for masks.
template <class Op>
class Segment {
 public:
  using T = typename Op::T;
  using A = typename Op::A;
  static constexpr int kSize = kPackSize<T>;

  // The most packs that any row needs when it starts from a multiple of `grid` packs.
  static int64_t packs_per_row(int64_t width, int grid) {
    const int64_t period = grid * kSize;
    const int64_t step = width & -width;  // rows start at multiples of this
    return ceil_div(width + (width && step < period ? period - step : 0), kSize);
  }

  // Up to `count` packs from the row's pack number `first`. `Index` holds any column.
  template <class Index>
  __device__ Segment(const Op& op, const Matrix& matrix, int64_t row, int grid, Index first,
                     int count)
      : op_(op) {
    const int64_t start = row * matrix.width;
    const Index column = first * kSize - (static_cast<int>(start) & (grid * kSize - 1));
    column_ = column;
    offset_ = start + column;
    begin_ = static_cast<int>(max(-column, Index{0}));
    end_ = static_cast<int>(min(max(Index(matrix.width) - column, Index{0}), Index(count * kSize)));
    // A pack that crosses a row's end is loaded whole, unless it may cross the tensor's.
    const bool near_end = offset_ + size() * kSize > matrix.rows * matrix.width;
    whole_packs_ = matrix.aligned ? size() - near_end : 0;
    first_plain_ = (begin_ + kSize - 1u) / kSize;
    plain_count_ =
        matrix.aligned && !op.negated ? max(int(unsigned(end_) / kSize - first_plain_), 0) : 0;
    aligned_ = matrix.aligned;
  }

  __device__ int size() const { return (end_ + kSize - 1u) / kSize; }
  __device__ int whole_packs() const { return whole_packs_; }
  __device__ void clear() { end_ = whole_packs_ = plain_count_ = 0; }

  __device__ const Pack* address(int input, int pack) const {
    return reinterpret_cast<const Pack*>(op_.in[input] + offset_) + pack;
  }

  __device__ Packs<Op> load_by_element(int pack) const {
    Packs<Op> packs;
    const int at = pack * kSize;
#pragma unroll
    for (int i = 0; i < Op::kInputs; ++i) {
      packs.of[i] = load_elements(op_.in[i] + offset_ + at, begin_ - at, end_ - at);
    }
    return packs;
  }

  __device__ void aim(int64_t target) {
    const uint64_t at = target - column_;
    if (Op::kHasTarget && target >= 0 && at < static_cast<uint64_t>(end_))
      target_ = static_cast<int>(at);
  }

  // Adds packs `first`, `first + stride`, ... Those past the end may hold anything.
  template <int kCount>
  __device__ void add(typename Op::Statistic& statistic, const Packs<Op>* packs, int first,
                      int stride) const {
    Array<A, kCount * kSize> values[Op::kInputs];
#pragma unroll
    for (int p = 0; p < kCount; ++p) {
      Packs<Op> clean = packs[p];
      if (!plain(first + p * stride)) neutralise(clean, first + p * stride);
#pragma unroll
      for (int i = 0; i < Op::kInputs; ++i) {
        const Unpacked<T> wide = unpack<T>(clean.of[i]);
#pragma unroll
        for (int e = 0; e < kSize; ++e) values[i].at[p * kSize + e] = wide.at[e];
      }
    }
    op_.add(statistic, values);
  }

  template <bool kLastUse = false>
  __device__ void store(const typename Op::Result& result, const Packs<Op>& packs, int pack) const {
    Unpacked<T> values[Op::kInputs], mapped;
#pragma unroll
    for (int i = 0; i < Op::kInputs; ++i) values[i] = unpack<T>(packs.of[i]);
#pragma unroll
    for (int e = 0; e < kSize; ++e) mapped.at[e] = apply_at(op_, result, values, e);
    Pack out = to_pack<T>(mapped);
    if constexpr (Op::kHasTarget) {
      if (result.is_zero) out = {};
    }
    const int at = pack * kSize;
    T* to = op_.out + offset_ + at;
    if (aligned_ && at >= begin_ && at + kSize <= end_) {
      store_pack<kLastUse>(to, out);
    } else {
      store_elements(to, out, begin_ - at, end_ - at);
    }
  }

  // After `store`, by the thread that stored the target's pack, which is among `first`,
  // `first + stride`, ...
  __device__ void store_target(const typename Op::Result& result, int first, int stride) const {
    if constexpr (Op::kHasTarget) {
      if (target_ >= 0 && unsigned(target_) / kSize % stride == first) {
        op_.out[offset_ + target_] = T(result.target_output);
      }
    }
  }

 private:
  __device__ bool plain(int pack) const {
    return pack - first_plain_ < plain_count_ &&
           !(Op::kHasTarget && unsigned(target_) / kSize == pack);
  }

  __device__ void neutralise(Packs<Op>& packs, int pack) const {
    const int at = pack * kSize;
    unsigned kept = bits_below(end_ - at) & ~bits_below(begin_ - at);
    if (Op::kHasTarget && unsigned(target_ - at) < kSize) kept &= ~(1u << (target_ - at));
#pragma unroll
    for (int i = 0; i < Op::kInputs; ++i) {
      packs.of[i] = select_elements(kept, op_.negated ? negate<T>(packs.of[i]) : packs.of[i],
                                    T(Op::Statistic::neutral()));
    }
  }

  static __device__ unsigned bits_below(int count) { return (1u << min(max(count, 0), kSize)) - 1; }

  const Op& op_;
  bool aligned_;
  int64_t column_, offset_;  // of pack 0, in the row and in the tensor
  int begin_, end_;          // the row's elements, counted from pack 0
  int whole_packs_;
  unsigned first_plain_, plain_count_;
  int target_ = -1;
};

// Packs that share one step of the running maximum.
template <class Op>
constexpr int kGroupPacks = Op::kInputs == 1 && sizeof(typename Op::T) == 4 ? 4 : 2;

// A thread's packs `first`, `first + stride`, ... of a segment, held in registers.
template <class Op, int kCount>
struct HeldPacks {
  template <bool kLastUse = false>
  __device__ void load(const Segment<Op>& segment) {
#pragma unroll
    for (int p = 0; p < kCount; ++p) {
#pragma unroll
      for (int i = 0; i < Op::kInputs; ++i) {
        const Pack* from = segment.address(i, pack(p));
        if (pack(p) >= segment.whole_packs()) continue;
        held[p].of[i] = kLastUse ? __ldcs(from) : *from;
      }
    }
    if (segment.whole_packs() >= segment.size()) return;
#pragma unroll
    for (int p = 0; p < kCount; ++p) {
      if (pack(p) >= segment.whole_packs()) held[p] = segment.load_by_element(pack(p));
    }
  }

  __device__ typename Op::Statistic reduce(const Segment<Op>& segment) const {
    constexpr int kGroup = Op::kInputs > 1 ? 1 : std::min(kCount, kGroupPacks<Op>);
    auto statistic = Op::Statistic::empty();
#pragma unroll
    for (int p = 0; p < kCount; p += kGroup) {
      if (p == 0 || pack(p) < segment.size())
        segment.template add<kGroup>(statistic, held + p, pack(p), stride);
    }
    return statistic;
  }

  template <bool kLastUse = false>
  __device__ void store(const Segment<Op>& segment, const typename Op::Result& result) const {
#pragma unroll
    for (int p = 0; p < kCount; ++p) {
      if (pack(p) < segment.size()) segment.template store<kLastUse>(result, held[p], pack(p));
    }
    __builtin_assume((stride & (stride - 1)) == 0);
    segment.store_target(result, first, stride);
  }

  __device__ int pack(int p) const { return first + p * stride; }

  int first;
  int stride;  // a power of two
  Packs<Op> held[kCount];
};

}  // namespace arctune::cuda
