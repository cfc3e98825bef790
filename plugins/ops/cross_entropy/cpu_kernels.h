// The vector kernels of cross-entropy with soft labels. Their tiles are rows.
#pragma once

#include "cpu/tile.h"
#include "cpu/vector_math.h"
#include "cpu/vector_memory.h"

namespace arctune::cpu {
namespace {

template <class T, class A = Accumulator<T>>
void soft_cross_entropy(const Tile& given, const T* x, const T* label, A log_limit, A* loss) {
  const Tile tile = given;
  const Vector<A> highest = broadcast(log_limit), lowest = -highest;
  for (int row = 0; row < tile.height; ++row) {
    const int64_t start = tile.offset + row * tile.stride;
    loss[row] = 0 - sum_vectors<A>(tile.width, [&](int64_t i, auto extent) ARCTUNE_INLINE_LAMBDA {
                  const Vector<A> weight = load(label + start + i, extent);
                  const Vector<A> log = logarithm(load(x + start + i, extent));
                  const Vector<A> limited = log > highest ? highest : log < lowest ? lowest : log;
                  return weight == 0 ? Vector<A>{} : weight * limited;
                });
  }
}

template <class T, class A = Accumulator<T>>
void soft_cross_entropy_grad(const Tile& given, const T* x, const T* label, const A* d_loss,
                             T* d_x) {
  const Tile tile = given;
  for (int row = 0; row < tile.height; ++row) {
    const int64_t start = tile.offset + row * tile.stride;
    const A factor = -d_loss[row];
    each_vector<A>(start, start + tile.width, [&](int64_t i, auto extent) ARCTUNE_INLINE_LAMBDA {
      const Vector<A> weight = load(label + i, extent);
      store(d_x + i, weight == 0 ? Vector<A>{} : factor * weight / load(x + i, extent), extent);
    });
  }
}

}  // namespace
}  // namespace arctune::cpu
