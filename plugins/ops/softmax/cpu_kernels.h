// The vector kernels of SoftmaxGrad. Softmax's own are shared, in cpu/exponential_kernels.h.
#pragma once

#include "cpu/tile.h"
#include "cpu/vector_memory.h"

namespace arctune::cpu {
namespace {

template <class T, class A = Accumulator<T>>
void dot_lines(const Tile& given, const T* y, const T* d_y, A* dot) {
  const Tile tile = given;
  if (tile.columns) {
    for (int i = 0; i < tile.width; i += kLanes<A>) store(dot + i, Vector<A>{});
  }
  for (int run = 0; run < tile.height; ++run) {
    const int64_t start = tile.offset + run * tile.stride;
    const auto product = [&](int64_t i, auto extent) ARCTUNE_INLINE_LAMBDA {
      return load(y + start + i, extent) * load(d_y + start + i, extent);
    };
    if (tile.columns) {
      each_vector<A>(0, tile.width, [&](int64_t i, auto extent) ARCTUNE_INLINE_LAMBDA {
        prefetch(y, tile.next_offset + run * tile.stride + i);
        prefetch(d_y, tile.next_offset + run * tile.stride + i);
        store(dot + i, load(dot + i) + product(i, extent));
      });
    } else {
      dot[run] = sum_vectors<A>(tile.width, product);
    }
  }
}

template <class T, class A = Accumulator<T>>
void softmax_grad_tile(const Tile& given, const T* y, const T* d_y, const A* dot, T* d_x) {
  const Tile tile = given;
  for (int run = 0; run < tile.height; ++run) {
    const int64_t start = tile.offset + run * tile.stride;
    const Vector<A> row_dot = broadcast(tile.columns ? A(0) : dot[run]);
    each_vector<A>(0, tile.width, [&](int64_t i, auto extent) ARCTUNE_INLINE_LAMBDA {
      const Vector<A> line_dot = tile.columns ? load(dot + i) : row_dot;
      const int64_t at = start + i;
      store(d_x + at, load(y + at, extent) * (load(d_y + at, extent) - line_dot), extent);
    });
  }
}

}  // namespace
}  // namespace arctune::cpu
