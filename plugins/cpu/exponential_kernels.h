// The vector side of every softmax. A tile is staged in the L1 cache, padded with -inf, and
// exponentiated there. That is most of the arithmetic, so meanwhile the tile's output and the next
// tile's input are prefetched.
#pragma once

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

template <class T, class A>
void exponentiate_staged_rows(const Tile tile, const T* x, const T* out, A* staged, const A* max,
                              A* sum) {
  for (int row = 0; row < tile.height; ++row, staged += tile.staged_stride) {
    const Vector<A> shift = broadcast(max[row]);
    const int64_t start = row * tile.stride;
    sum[row] = sum_vectors<A>(tile.width, [&](int64_t i, auto) ARCTUNE_INLINE_LAMBDA {
      prefetch(x, tile.next_offset + start + i);
      prefetch(out, tile.offset + start + i);
      const Vector<A> power = exp_nonpositive(load(staged + i) - shift);
      store(staged + i, power);
      return power;
    });
  }
}

template <class T, class A>
void exponentiate_columns(const Tile tile, const T* x, const T* out, A* staged, A* max, A* sum) {
  each_vector<A>(0, tile.width, [&](int64_t i, auto extent) ARCTUNE_INLINE_LAMBDA {
    Vector<A> largest = broadcast(kLowest<A>);
    for (int run = 0; run < tile.height; ++run) {
      const Vector<A> logits = load(x + tile.offset + run * tile.stride + i, extent);
      store(staged + run * tile.staged_stride + i, logits);
      largest = larger(largest, logits);
    }
    store(max + i, largest);
    store(sum + i, Vector<A>{});
  });
  for (int run = 0; run < tile.height; ++run, staged += tile.staged_stride) {
    for (int i = 0; i < tile.width; i += kLanes<A>) {
      prefetch(x, tile.next_offset + run * tile.stride + i);
      prefetch(out, tile.offset + run * tile.stride + i);
      const Vector<A> power = exp_nonpositive(load(staged + i) - load(max + i));
      store(staged + i, power);
      store(sum + i, load(sum + i) + power);
    }
  }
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
  for (int run = 0; run < tile.height; ++run) {
    const A* source = from + run * from_stride;
    T* to = out + tile.offset + run * tile.stride;
    if (tile.columns) {
      each_vector<A>(0, tile.width, [&](int64_t i, auto extent) ARCTUNE_INLINE_LAMBDA {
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
