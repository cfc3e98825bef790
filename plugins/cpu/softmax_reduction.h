// A softmax as a reduction. Each block is exponentiated against its own maximum; joining a line
// gives every block the weight that turns those powers into the result.
#pragma once

#include <algorithm>
#include <cmath>
#include <utility>

#include "cpu/kernels.h"
#include "cpu/reduction.h"

namespace arctune::cpu {

template <class T, class A = Accumulator<T>>
class SoftmaxReduction : public Reduction<A> {
 public:
  // `out` may be null, or `x`.
  SoftmaxReduction(const Kernels<T>& kernels, const T* x, T* out)
      : kernels_(kernels), x_(x), out_(out) {
    this->flushes_subnormals = true;
  }

  void reduce(const Tile& tile, Partials<A> partials, A* staged) const override {
    A* max = partials.slot(kMax);
    A* sum = partials.slot(kSum);
    if (partials.blocks == 1 || !out_) return exponentiate(tile, out_, staged, max, sum);
    if constexpr (kOutputHoldsPowers) {
      if (!tile.columns && tile.width == tile.staged_stride) {
        // Needs no padding, so it is staged in the output, and prefetches the next tile's.
        return exponentiate(tile, out_ + tile.width, out_ + tile.offset, max, sum);
      }
      exponentiate(tile, out_, staged, max, sum);
      A ones[kMaxTileLines];
      std::fill_n(ones, pad_to_vectors(tile.line_count), A(1));
      kernels_.scale_lines(tile, staged, tile.staged_stride, ones, out_);
    } else {
      exponentiate(tile, nullptr, staged, max, sum);
    }
  }

  void join(const Tile& tile, Partials<A> partials) const override {
    if (partials.blocks == 1) {
      A* sum = partials.slot(kSum);
      for (int line = 0; line < tile.line_count; ++line) sum[line] = 1 / sum[line];
      return;
    }
    for (int line = 0; line < tile.line_count; ++line) {
      set_weight(partials, line, 1 / join_line(partials, line).sum);
    }
  }

  void write(const Tile& tile, Partials<A> partials, A* staged) const override {
    const A* weight = partials.slot(kWeight);
    if (partials.blocks > 1) {
      if constexpr (kOutputHoldsPowers) {
        return kernels_.scale_lines(tile, out_ + tile.offset, tile.stride, weight, out_);
      }
      A max[kMaxTileLines], sum[kMaxTileLines];
      exponentiate(tile, out_, staged, max, sum);
    }
    kernels_.scale_lines(tile, staged, tile.staged_stride, weight, out_);
  }

 protected:
  // A block's weight replaces its sum. The last slot is free for a subclass.
  enum { kMax, kSum, kWeight = kSum, kFreeSlot };

  struct Line {
    A max, sum;  // sum(exp(logit - max))
  };

  virtual void exponentiate(const Tile& tile, const T* out, A* staged, A* max, A* sum) const {
    kernels_.exponentiate(tile, x_, out, staged, max, sum);
  }

  // Leaves exp(block's max - line's max) in each block's weight.
  static Line join_line(Partials<A> partials, int line) {
    A max = partials.slot(kMax)[line];
    if (partials.blocks == 1) return {max, std::exchange(partials.slot(kWeight)[line], A(1))};
    for (int64_t block = 1; block < partials.blocks; ++block) {
      max = std::max(max, partials.slot(kMax, block)[line]);
    }
    double sum = 0;
    for (int64_t block = 0; block < partials.blocks; ++block) {
      const A rescale = std::exp(partials.slot(kMax, block)[line] - max);
      sum += double{rescale} * partials.slot(kSum, block)[line];
      partials.slot(kWeight, block)[line] = rescale;
    }
    return {max, A(sum)};
  }

  // After join_line: makes the line's output exp(logit - max) * weight.
  static void set_weight(Partials<A> partials, int line, A weight) {
    for (int64_t block = 0; block < partials.blocks; ++block) {
      partials.slot(kWeight, block)[line] *= weight;
    }
  }

  const Kernels<T>& kernels_;
  const T* x_;
  T* out_;

 private:
  // A 16-bit output would round them twice, so there they are computed again.
  static constexpr bool kOutputHoldsPowers = std::is_same_v<T, A>;
};

}  // namespace arctune::cpu
