// exp and log of vectors. tests/native/vector_math.cc holds them to the bounds stated here, on
// every instruction set.
#pragma once

#include "cpu/vector.h"

namespace arctune::cpu {
namespace {

template <class A>
struct Format;

// ln 2 is split so that the high part times any exponent is exact.
template <>
struct Format<float> {
  static constexpr int kFractionBits = 23, kBias = 127;
  static constexpr float kLn2High = 0x1.62e4p-1f, kLn2Low = 0x1.7f7d1cp-20f;
  static constexpr float kSmallestNormal = __FLT_MIN__, kExpCutoff = -87.33f;
  static constexpr int kExpDegree = 7, kLogTerms = 4;
};

template <>
struct Format<double> {
  static constexpr int kFractionBits = 52, kBias = 1023;
  static constexpr double kLn2High = 0x1.62e42feep-1, kLn2Low = 0x1.a39ef35793c76p-33;
  static constexpr double kSmallestNormal = __DBL_MIN__, kExpCutoff = -708.39;
  static constexpr int kExpDegree = 13, kLogTerms = 10;
};

// In [2^fraction bits, twice that) floats are the integers, and the fraction field counts them.
template <class A>
constexpr A kIntegerBase = A(uint64_t{1} << Format<A>::kFractionBits);

constexpr double factorial(int n) { return n == 0 ? 1 : n * factorial(n - 1); }

// 1 / k! + r / (k + 1)! + ..., up to the format's degree.
template <int k, class V, class A = LaneOf<V>>
ARCTUNE_INLINE V exp_series(V r) {
  constexpr A kCoefficient = A(1 / factorial(k));
  if constexpr (k == Format<A>::kExpDegree) {
    return broadcast(kCoefficient);
  } else {
    return multiply_add(exp_series<k + 1>(r), r, broadcast(kCoefficient));
  }
}

// 2 / (2k + 1) + 2z / (2k + 3) + ..., up to the format's number of terms.
template <int k, class V, class A = LaneOf<V>>
ARCTUNE_INLINE V log_series(V z) {
  constexpr A kCoefficient = A(2.0 / (2 * k + 1));
  if constexpr (k == Format<A>::kLogTerms) {
    return broadcast(kCoefficient);
  } else {
    return multiply_add(log_series<k + 1>(z), z, broadcast(kCoefficient));
  }
}

// exp(x) for x <= 0, within 1.5 ULP. Exactly 1 at 0, and exactly 0 below kExpCutoff, where the
// result is about to become subnormal. NaN gives NaN.
template <class V, class A = LaneOf<V>>
ARCTUNE_INLINE V exp_nonpositive(V x) {
  using F = Format<A>;
  // x = n ln 2 + r. The sum rounds to an integer, and has n + bias in its lowest bits.
  constexpr A kShift = A(1.5) * kIntegerBase<A> + F::kBias;
  const V shifted = multiply_add(x, broadcast(A(1.4426950408889634)), broadcast(kShift));
  const V n = shifted - kShift;
  const V r = multiply_add(n, broadcast(-F::kLn2Low), multiply_add(n, broadcast(-F::kLn2High), x));
  const V power = V(BitsOf<A>(shifted) << F::kFractionBits);
  return x < F::kExpCutoff ? V{} : exp_series<0>(r) * power;
}

// log(x) within 1.5 ULP, subnormals included. 0 gives -inf, inf gives inf, and x < 0 gives NaN.
template <class V, class A = LaneOf<V>>
ARCTUNE_INLINE V logarithm(V x) {
  using F = Format<A>;
  using Bits = BitsOf<A>;
  const auto subnormal = x < F::kSmallestNormal;
  const Bits bits = Bits(subnormal ? x * kIntegerBase<A> : x);

  // x = 2^n (1 + f), with 1 + f in [sqrt(1/2), sqrt(2)).
  const Bits one = Bits(broadcast(A(1)));
  const Bits biased = (bits + (one - Bits(broadcast(A(0.7071067811865476))))) >> F::kFractionBits;
  const V f = V(bits + one - (biased << F::kFractionBits)) - 1;
  constexpr A kShift = kIntegerBase<A> + F::kBias;
  const V n = V(biased | Bits(broadcast(kIntegerBase<A>))) -
              (subnormal ? broadcast(kShift + F::kFractionBits) : broadcast(kShift));

  // log(1 + f) = 2 atanh(s) = f - s (f - 2s^2/3 - 2s^4/5 - ...), with s = f / (2 + f).
  const V s = f / (2 + f);
  const V z = s * s;
  const V correction = multiply_add(s, multiply_add(z, log_series<1>(z), -f), n * F::kLn2Low);
  const V result = multiply_add(n, broadcast(F::kLn2High), f + correction);

  const V not_positive = x == 0 ? broadcast(-kInfinity<A>) : broadcast(A(__builtin_nan("")));
  return x > 0 ? (x == kInfinity<A> ? x : result) : not_positive;
}

}  // namespace
}  // namespace arctune::cpu
