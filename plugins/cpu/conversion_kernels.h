// Moves runs of elements to and from their accumulator type.
#pragma once

#include "cpu/vector_memory.h"

namespace arctune::cpu {
namespace {

template <class From, class To>
void convert(const From* from, int64_t count, To* to) {
  each_vector<Accumulator<From>>(0, count, [&](int64_t i, auto extent) ARCTUNE_INLINE_LAMBDA {
    store(to + i, load(from + i, extent), extent);
  });
}

template <class T, class A = Accumulator<T>>
void accumulate(const T* from, int64_t count, A* total) {
  each_vector<A>(0, count, [&](int64_t i, auto extent) ARCTUNE_INLINE_LAMBDA {
    store(total + i, load(total + i, extent) + load(from + i, extent), extent);
  });
}

}  // namespace
}  // namespace arctune::cpu
