// The vector kernels of SoftmaxGrad. Softmax's own are shared, in cpu/exponential_kernels.h.
#pragma once

#include "cpu/column_kernels.h"
#include "cpu/tile.h"
#include "cpu/vector_memory.h"

namespace arctune::cpu {
namespace {

template <class T, class A>
void dot_columns(const Tile tile, const T* y, const T* d_y, A* dot) {
  alignas(64) A of_columns[kMaxTileLines];
  __builtin_memset(of_columns, 0, tile.staged_stride * sizeof(A));
  for (int run = 0; run < tile.height; ++run) {
    const int64_t start = tile.offset + run * tile.stride;
    each_vector<A>(0, run_width(tile, run), [&](int64_t i, auto extent) ARCTUNE_INLINE_LAMBDA {
      prefetch(y, tile.next_offset + run * tile.stride + i);
      prefetch(d_y, tile.next_offset + run * tile.stride + i);
      const Vector<A> product = load(y + start + i, extent) * load(d_y + start + i, extent);
      store(of_columns + i, load(of_columns + i) + product);
    });
  }
  fold_columns(tile, of_columns, dot, [](A a, A b) { return a + b; });
}

template <class T, class A = Accumulator<T>>
void dot_lines(const Tile& given, const T* y, const T* d_y, A* dot) {
  const Tile tile = given;
  if (tile.columns) return dot_columns(tile, y, d_y, dot);
  for (int row = 0; row < tile.height; ++row) {
    const int64_t start = tile.offset + row * tile.stride;
    dot[row] = sum_vectors<A>(tile.width, [&](int64_t i, auto extent) ARCTUNE_INLINE_LAMBDA {
      return load(y + start + i, extent) * load(d_y + start + i, extent);
    });
  }
}

template <class T, class A = Accumulator<T>>
void softmax_grad_tile(const Tile& given, const T* y, const T* d_y, const A* dot, T* d_x) {
  const Tile tile = given;
  alignas(64) A room[kMaxTileLines];
  dot = spread_lines(tile, dot, room);
  for (int run = 0; run < tile.height; ++run) {
    const int64_t start = tile.offset + run * tile.stride;
    const Vector<A> row_dot = broadcast(tile.columns ? A(0) : dot[run]);
    each_vector<A>(0, run_width(tile, run), [&](int64_t i, auto extent) ARCTUNE_INLINE_LAMBDA {
      const Vector<A> line_dot = tile.columns ? load(dot + i) : row_dot;
      const int64_t at = start + i;
      store(d_x + at, load(y + at, extent) * (load(d_y + at, extent) - line_dot), extent);
    });
  }
}

// Whole rows, each written as soon as it is summed. Each pass fetches what the next one needs, so
// that reads and writes overlap as in a copy.
template <class T, class A = Accumulator<T>>
void softmax_grad_rows(int64_t rows, int64_t width, const T* y, const T* d_y, T* d_x) {
  constexpr int64_t kLeastAhead = 256;
  const int64_t ahead = width < kLeastAhead ? kLeastAhead : width;
  for (int64_t start = 0; start < rows * width; start += width) {
    const Vector<A> dot =
        broadcast(sum_vectors<A>(width, [&](int64_t i, auto extent) ARCTUNE_INLINE_LAMBDA {
          prefetch(d_x, start + i);
          return load(y + start + i, extent) * load(d_y + start + i, extent);
        }));
    each_vector<A>(start, start + width, [&](int64_t at, auto extent) ARCTUNE_INLINE_LAMBDA {
      prefetch(y, at + ahead);
      prefetch(d_y, at + ahead);
      store(d_x + at, load(y + at, extent) * (load(d_y + at, extent) - dot), extent);
    });
  }
}

}  // namespace
}  // namespace arctune::cpu
