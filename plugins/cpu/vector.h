// Vectors as wide as the instruction set that the including file is compiled for. They are the
// compiler's own vector types, so operators and ?: work lane by lane.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define ARCTUNE_INLINE inline __attribute__((always_inline))
#define ARCTUNE_INLINE_LAMBDA __attribute__((always_inline))

namespace arctune::cpu {
namespace {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#define ARCTUNE_X86(name) _mm512_##name
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#define ARCTUNE_X86(name) _mm256_##name
#elif defined(__SSE2__)
constexpr int kVectorBytes = 16;
#define ARCTUNE_X86(name) _mm_##name
#else
constexpr int kVectorBytes = 16;
#endif

template <class Lane, int kBytes>
struct VectorType {
  typedef Lane type __attribute__((vector_size(kBytes)));
};

template <class Lane, int kBytes = kVectorBytes>
using Vector = typename VectorType<Lane, kBytes>::type;

template <class V>
using LaneOf = std::decay_t<decltype(std::declval<V>()[0])>;

template <class A>
using BitsOf = Vector<std::conditional_t<sizeof(A) == 4, uint32_t, uint64_t>>;

template <class A>
constexpr int kLanes = kVectorBytes / sizeof(A);

template <class A>
constexpr A kInfinity = A(__builtin_inf());

template <class A>
constexpr A kLowest = sizeof(A) == 4 ? A(-__FLT_MAX__) : A(-__DBL_MAX__);

template <class A>
ARCTUNE_INLINE Vector<A> broadcast(A value) {
  return value - Vector<A>{};  // adding would turn -0 into 0, and cost an instruction
}

template <class A, int... kLane>
ARCTUNE_INLINE Vector<A> lane_numbers(std::integer_sequence<int, kLane...>) {
  return Vector<A>{A(kLane)...};
}

// 0, 1, 2, ...
template <class A>
ARCTUNE_INLINE Vector<A> lane_numbers() {
  return lane_numbers<A>(std::make_integer_sequence<int, kLanes<A>>{});
}

// a * b + c, rounded once where the instruction set can. The compiler fuses nothing by itself.
template <class V>
ARCTUNE_INLINE V multiply_add(V a, V b, V c) {
#if defined(__AVX2__)
  if constexpr (sizeof(a[0]) == 4) {
    return ARCTUNE_X86(fmadd_ps)(a, b, c);
  } else {
    return ARCTUNE_X86(fmadd_pd)(a, b, c);
  }
#elif defined(__aarch64__)
  if constexpr (sizeof(a[0]) == 4) {
    return vfmaq_f32(c, a, b);
  } else {
    return vfmaq_f64(c, a, b);
  }
#else
  return a * b + c;
#endif
}

template <class V>
ARCTUNE_INLINE V square_root(V x) {
#if defined(ARCTUNE_X86)
  if constexpr (sizeof(x[0]) == 4) {
    return ARCTUNE_X86(sqrt_ps)(x);
  } else {
    return ARCTUNE_X86(sqrt_pd)(x);
  }
#elif defined(__aarch64__)
  if constexpr (sizeof(x[0]) == 4) {
    return vsqrtq_f32(x);
  } else {
    return vsqrtq_f64(x);
  }
#else
  for (int lane = 0; lane < kLanes<LaneOf<V>>; ++lane) x[lane] = __builtin_sqrt(x[lane]);
  return x;
#endif
}

// The larger of the two; `so_far` where either is NaN.
template <class V>
ARCTUNE_INLINE V larger(V so_far, V next) {
#if defined(ARCTUNE_X86)
  if constexpr (sizeof(next[0]) == 4) {
    return ARCTUNE_X86(max_ps)(next, so_far);
  } else {
    return ARCTUNE_X86(max_pd)(next, so_far);
  }
#else
  return next > so_far ? next : so_far;
#endif
}

template <int kDistance, class V, int... kLane>
ARCTUNE_INLINE V swap_lanes(V x, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(x, x, (kLane ^ kDistance)...);
#else
  return __builtin_shuffle(x, BitsOf<LaneOf<V>>{(kLane ^ kDistance)...});
#endif
}

template <int kDistance, class V, class Join>
ARCTUNE_INLINE LaneOf<V> join_lanes(V x, Join join) {
  if constexpr (kDistance == 0) {
    return x[0];
  } else {
    const V other = swap_lanes<kDistance>(x, std::make_integer_sequence<int, kLanes<LaneOf<V>>>{});
    return join_lanes<kDistance / 2>(join(x, other), join);
  }
}

template <class V>
ARCTUNE_INLINE LaneOf<V> sum_of_lanes(V x) {
  return join_lanes<kLanes<LaneOf<V>> / 2>(x, [](V a, V b) { return a + b; });
}

template <class V>
ARCTUNE_INLINE LaneOf<V> max_of_lanes(V x) {
  return join_lanes<kLanes<LaneOf<V>> / 2>(x, [](V a, V b) { return larger(a, b); });
}

}  // namespace
}  // namespace arctune::cpu
