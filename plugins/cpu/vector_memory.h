// Loads and stores between any element type and vectors of its accumulator type, and loops over
// them. None needs alignment, or touches a byte outside the elements that it is given.
#pragma once

#include "cpu/vector_half.h"

namespace arctune::cpu {
namespace {

// How much of a vector an access covers. A load gives 0 in the other lanes.
struct Whole {};
struct Part {
  int lanes;
};

template <class T>
using Stored = std::conditional_t<sizeof(T) == 2, Halves, Vector<Accumulator<T>>>;

template <class T>
ARCTUNE_INLINE Stored<T> read(const T* from, Whole) {
  Stored<T> x;
  __builtin_memcpy(&x, from, sizeof x);
  return x;
}

template <class T>
ARCTUNE_INLINE void write(T* to, Stored<T> x, Whole) {
  __builtin_memcpy(to, &x, sizeof x);
}

// Copies fewer than 2 * kCount elements, in pieces whose sizes are constants.
template <int kCount, class T>
ARCTUNE_INLINE void copy_few(T* to, const T* from, int count) {
  if (count >= kCount) {
    __builtin_memcpy(to, from, kCount * sizeof(T));
    __builtin_memcpy(to + count - kCount, from + count - kCount, kCount * sizeof(T));
  } else if constexpr (kCount > 1) {
    copy_few<kCount / 2>(to, from, count);
  }
}

template <class T>
ARCTUNE_INLINE Stored<T> read(const T* from, Part part) {
#if defined(__AVX512F__)
  const unsigned mask = (1u << part.lanes) - 1;
  if constexpr (sizeof(T) == 2) return Halves(_mm256_maskz_loadu_epi16(mask, from));
  if constexpr (sizeof(T) == 4) return _mm512_maskz_loadu_ps(mask, from);
  if constexpr (sizeof(T) == 8) return _mm512_maskz_loadu_pd(mask, from);
#else
#if defined(__AVX2__)
  if constexpr (sizeof(T) > 2) {
    const auto mask = __m256i(lane_numbers<T>() < T(part.lanes));
    if constexpr (sizeof(T) == 4) return _mm256_maskload_ps(from, mask);
    if constexpr (sizeof(T) == 8) return _mm256_maskload_pd(from, mask);
  }
#endif
  T elements[kLanes<Accumulator<T>>] = {};
  copy_few<kLanes<Accumulator<T>> / 2>(elements, from, part.lanes);
  return read(elements, Whole{});
#endif
}

template <class T>
ARCTUNE_INLINE void write(T* to, Stored<T> x, Part part) {
#if defined(__AVX512F__)
  const unsigned mask = (1u << part.lanes) - 1;
  if constexpr (sizeof(T) == 2) _mm256_mask_storeu_epi16(to, mask, __m256i(x));
  if constexpr (sizeof(T) == 4) _mm512_mask_storeu_ps(to, mask, x);
  if constexpr (sizeof(T) == 8) _mm512_mask_storeu_pd(to, mask, x);
#else
  // AVX2 has a masked store too, but it is microcoded on AMD processors.
  T elements[kLanes<Accumulator<T>>];
  write(elements, x, Whole{});
  copy_few<kLanes<Accumulator<T>> / 2>(to, elements, part.lanes);
#endif
}

template <class T, class Extent = Whole>
ARCTUNE_INLINE Vector<Accumulator<T>> load(const T* from, Extent extent = {}) {
  if constexpr (sizeof(T) == 2) {
    return to_float(read(from, extent), T{});
  } else {
    return read(from, extent);
  }
}

template <class T, class Extent = Whole>
ARCTUNE_INLINE void store(T* to, Vector<Accumulator<T>> x, Extent extent = {}) {
  if constexpr (sizeof(T) == 2) {
    write(to, from_float(x, T{}), extent);
  } else {
    write(to, x, extent);
  }
}

// x, with `filler` in the lanes outside the extent.
template <class V>
ARCTUNE_INLINE V pad(V x, LaneOf<V>, Whole) {
  return x;
}

template <class V, class A = LaneOf<V>>
ARCTUNE_INLINE V pad(V x, LaneOf<V> filler, Part part) {
  return lane_numbers<A>() < A(part.lanes) ? x : broadcast(filler);
}

// The element need not exist.
template <class T>
ARCTUNE_INLINE void prefetch(const T* base, int64_t index) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(base) + index * sizeof(T);
  __builtin_prefetch(reinterpret_cast<const void*>(address));
}

// Calls visit(index, extent) for each vector of A in [begin, end).
template <class A, class Visit>
ARCTUNE_INLINE void each_vector(int64_t begin, int64_t end, Visit visit) {
  int64_t i = begin;
  for (; i + kLanes<A> <= end; i += kLanes<A>) visit(i, Whole{});
  if (i < end) visit(i, Part{int(end - i)});
}

// The sum of term(index, extent) over [0, count). It has two levels, so that no lane adds up a
// long chain of roundings.
template <class A, class Term>
ARCTUNE_INLINE A sum_vectors(int64_t count, Term term) {
  constexpr int64_t kChain = 32 * kLanes<A>;
  Vector<A> total = {};
  for (int64_t begin = 0; begin < count; begin += kChain) {
    Vector<A> chain = {};
    each_vector<A>(begin, begin + kChain < count ? begin + kChain : count,
                   [&](int64_t i, auto extent) ARCTUNE_INLINE_LAMBDA { chain += term(i, extent); });
    total += chain;
  }
  return sum_of_lanes(total);
}

}  // namespace
}  // namespace arctune::cpu
