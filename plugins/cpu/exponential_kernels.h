// The vector side of every softmax. A tile is staged in the L1 cache, padded with -inf, and
// exponentiated there. That is most of the arithmetic, so meanwhile the tile's output and the next
// tile's input are prefetched.
#pragma once

#include "cpu/column_kernels.h"
#include "cpu/tile.h"
#include "cpu/vector_math.h"
#include "cpu/vector_memory.h"

namespace arctune::cpu {
namespace {

// Stages logits(index, extent) over one row and returns their maximum, which is never -inf or NaN.
template <class A, class Logits>
ARCTUNE_INLINE A stage_row(int width, A* staged, Logits logits) {
  const auto stage = [&](int64_t i, auto extent) ARCTUNE_INLINE_LAMBDA {
    const Vector<A> x = pad(logits(i, extent), -kInfinity<A>, extent);
    store(staged + i, x);
    return x;
  };
  // Two chains, to hide the latency of max.
  Vector<A> even = broadcast(kLowest<A>), odd = even;
  int64_t i = 0;
  for (; i + 2 * kLanes<A> <= width; i += 2 * kLanes<A>) {
    even = larger(even, stage(i, Whole{}));
    odd = larger(odd, stage(i + kLanes<A>, Whole{}));
  }
  if (i + kLanes<A> <= width) {
    even = larger(even, stage(i, Whole{}));
    i += kLanes<A>;
  }
  if (i < width) odd = larger(odd, stage(i, Part{int(width - i)}));
  return max_of_lanes(larger(even, odd));
}

// Replaces `count` staged vectors, `step` elements apart, by exp(logit - max) and returns their
// sum. fetch(n, i) prefetches for vector n, the i-th of those that are taken together.
template <class A, class Fetch>
ARCTUNE_INLINE Vector<A> exponentiate_staged(A* staged, int64_t step, int count, Vector<A> max,
                                             Fetch fetch) {
  constexpr int kTogether = 4;
  Vector<A> total = {};
  int n = 0;
  for (; n + kTogether <= count; n += kTogether) {
    Vector<A> powers[kTogether];
    for (int i = 0; i < kTogether; ++i) {
      fetch(n + i, i);
      powers[i] = load(staged + (n + i) * step) - max;
    }
    exp_nonpositive_each(powers);
    for (int i = 0; i < kTogether; ++i) store(staged + (n + i) * step, powers[i]);
    total += (powers[0] + powers[1]) + (powers[2] + powers[3]);
  }
  for (; n < count; ++n) {
    fetch(n, 0);
    const Vector<A> power = exp_nonpositive(load(staged + n * step) - max);
    store(staged + n * step, power);
    total += power;
  }
  return total;
}

template <class T, class A>
void exponentiate_staged_rows(const Tile tile, const T* x, const T* out, A* staged, const A* max,
                              A* sum) {
  constexpr int kPerCacheLine = 64 / (kLanes<A> * sizeof(T));
  const int vectors = (tile.width + kLanes<A> - 1) / kLanes<A>;
  for (int row = 0; row < tile.height; ++row, staged += tile.staged_stride) {
    const int64_t start = row * tile.stride;
    const auto fetch = [&](int64_t n, int among) ARCTUNE_INLINE_LAMBDA {
      if (among % kPerCacheLine != 0) return;
      prefetch(x, tile.next_offset + start + n * kLanes<A>);
      prefetch(out, tile.offset + start + n * kLanes<A>);
    };
    sum[row] =
        sum_of_lanes(exponentiate_staged(staged, kLanes<A>, vectors, broadcast(max[row]), fetch));
  }
}

template <class T, class A>
void exponentiate_columns(const Tile tile, const T* x, const T* out, A* staged, A* max, A* sum) {
  alignas(64) A of_columns[kMaxTileLines], room[kMaxTileLines];
  if (tile.width <= 0) __builtin_unreachable();
  const int last = tile.height - 1;
  each_vector<A>(0, tile.width, [&](int64_t i, auto extent) ARCTUNE_INLINE_LAMBDA {
    const T* from = x + tile.offset + i;
    Vector<A> largest = broadcast(kLowest<A>);
    const auto stage = [&](int run, Vector<A> logits) ARCTUNE_INLINE_LAMBDA {
      store(staged + run * tile.staged_stride + i, logits);
      largest = larger(largest, logits);
    };
    for (int run = 0; run < last; ++run) stage(run, load(from + run * tile.stride, extent));
    const Part rest{int(tile.last_width - i)};
    if (rest.lanes >= kLanes<A>) {
      stage(last, load(from + last * tile.stride));
    } else if (rest.lanes > 0) {
      stage(last, pad(load(from + last * tile.stride, rest), -kInfinity<A>, rest));
    } else {
      stage(last, broadcast(-kInfinity<A>));
    }
    store(of_columns + i, largest);
  });
  fold_columns(tile, of_columns, max, [](A a, A b) { return a > b ? a : b; });

  const A* shift = spread_lines(tile, max, room);
  for (int i = 0; i < tile.width; i += kLanes<A>) {
    const auto fetch = [&](int run, int) ARCTUNE_INLINE_LAMBDA {
      prefetch(x, tile.next_offset + run * tile.stride + i);
      prefetch(out, tile.offset + run * tile.stride + i);
    };
    store(of_columns + i,
          exponentiate_staged(staged + i, tile.staged_stride, tile.height, load(shift + i), fetch));
  }
  fold_columns(tile, of_columns, sum, [](A a, A b) { return a + b; });
}

template <class T, class A = Accumulator<T>>
void exponentiate(const Tile& given, const T* x, const T* out, A* staged, A* max, A* sum) {
  const Tile tile = given;  // a copy that stores cannot alias
  if (tile.columns) return exponentiate_columns(tile, x, out ? out : x, staged, max, sum);
  for (int row = 0; row < tile.height; ++row) {
    const T* from = x + tile.offset + row * tile.stride;
    max[row] = stage_row(tile.width, staged + row * tile.staged_stride,
                         [&](int64_t i, auto extent)
                             ARCTUNE_INLINE_LAMBDA { return load(from + i, extent); });
  }
  exponentiate_staged_rows(tile, x, out ? out : x, staged, max, sum);
}

template <class T, class A = Accumulator<T>>
void exponentiate_others(const Tile& given, const T* x, const T* out, A scale, const int* skip,
                         A* staged, A* max, A* sum) {
  const Tile tile = given;
  for (int row = 0; row < tile.height; ++row) {
    const T* from = x + tile.offset + row * tile.stride;
    // Counts down to 0 in the lane and the vector to leave out.
    auto distance = BitsOf<A>{} + skip[row] - __builtin_convertvector(lane_numbers<A>(), BitsOf<A>);
    max[row] = stage_row(tile.width, staged + row * tile.staged_stride,
                         [&](int64_t i, auto extent) ARCTUNE_INLINE_LAMBDA {
                           const auto skipped = distance == 0;
                           distance -= kLanes<A>;
                           const Vector<A> logits = load(from + i, extent) * scale;
                           return skipped ? broadcast(-kInfinity<A>) : logits;
                         });
  }
  exponentiate_staged_rows(tile, x, out ? out : x, staged, max, sum);
}

template <class T, class A = Accumulator<T>>
void scale_lines(const Tile& given, const A* from, int64_t from_stride, const A* weight, T* out) {
  const Tile tile = given;
  alignas(64) A room[kMaxTileLines];
  weight = spread_lines(tile, weight, room);
  for (int run = 0; run < tile.height; ++run) {
    const A* source = from + run * from_stride;
    T* to = out + tile.offset + run * tile.stride;
    if (tile.columns) {
      each_vector<A>(0, run_width(tile, run), [&](int64_t i, auto extent) ARCTUNE_INLINE_LAMBDA {
        store(to + i, load(source + i, extent) * load(weight + i), extent);
      });
    } else {
      const A factor = weight[run];
      each_vector<A>(0, tile.width, [&](int64_t i, auto extent) ARCTUNE_INLINE_LAMBDA {
        store(to + i, load(source + i, extent) * factor, extent);
      });
    }
  }
}

}  // namespace
}  // namespace arctune::cpu
