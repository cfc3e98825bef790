// exp and log of vectors. tests/native/vector_math.cc holds them to the bounds stated here, on
// every instruction set.
#pragma once

#include "cpu/vector.h"

namespace arctune::cpu {
namespace {

template <class A>
struct Format;

// ln 2 is split so that the high part times any exponent is exact. kExpSeries gives exp(r) for
// |r| <= ln(2) / 2, and kExpCutoff / ln 2 rounds to -kBias.
template <>
struct Format<float> {
  static constexpr int kFractionBits = 23, kBias = 127;
  static constexpr float kLn2High = 0x1.62e4p-1f, kLn2Low = 0x1.7f7d1cp-20f;
  static constexpr float kSmallestNormal = __FLT_MIN__, kExpCutoff = -87.7f;
  // Minimax for the relative error, with the constant term held at 1.
  static constexpr float kExpSeries[] = {
      1, 0.999999702f, 0.499991506f, 0.166676477f, 0.0418978371f, 0.00828971341f};
  static constexpr int kExpDegree = 5, kLogTerms = 4;
};

template <>
struct Format<double> {
  static constexpr int kFractionBits = 52, kBias = 1023;
  static constexpr double kLn2High = 0x1.62e42feep-1, kLn2Low = 0x1.a39ef35793c76p-33;
  static constexpr double kSmallestNormal = __DBL_MIN__, kExpCutoff = -708.8;
  static constexpr double kExpSeries[] = {1,
                                          1,
                                          1.0 / 2,
                                          1.0 / 6,
                                          1.0 / 24,
                                          1.0 / 120,
                                          1.0 / 720,
                                          1.0 / 5040,
                                          1.0 / 40320,
                                          1.0 / 362880,
                                          1.0 / 3628800,
                                          1.0 / 39916800,
                                          1.0 / 479001600};
  static constexpr int kExpDegree = 12, kLogTerms = 10;
};

// In [2^fraction bits, twice that) floats are the integers, and the fraction field counts them.
template <class A>
constexpr A kIntegerBase = A(uint64_t{1} << Format<A>::kFractionBits);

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

// exp(x) for x <= 0, within 3 ULP where it is a normal number. Exactly 1 at 0, and exactly 0 from
// kExpCutoff down, a little way into the subnormals. NaN gives NaN.
//
// The steps form one long chain, so several vectors take each step together.
template <int kCount, class V, class A = LaneOf<V>>
ARCTUNE_INLINE void exp_nonpositive_each(V (&x)[kCount]) {
  using F = Format<A>;
  // x = n ln 2 + r. The sum rounds to an integer, and has n + bias in its lowest bits.
  constexpr A kShift = A(1.5) * kIntegerBase<A> + F::kBias;
  V power[kCount], r[kCount], series[kCount];
  for (int i = 0; i < kCount; ++i) {
    x[i] = larger(x[i], broadcast(F::kExpCutoff));  // where 2^n comes out as 0
    const V shifted = multiply_add(x[i], broadcast(A(1.4426950408889634)), broadcast(kShift));
    const V n = shifted - kShift;
    r[i] = multiply_add(n, broadcast(-F::kLn2Low), multiply_add(n, broadcast(-F::kLn2High), x[i]));
    power[i] = V(BitsOf<A>(shifted) << F::kFractionBits);
    series[i] = broadcast(F::kExpSeries[F::kExpDegree]);
  }
#pragma GCC unroll 16
  for (int k = F::kExpDegree - 1; k >= 0; --k) {
    for (int i = 0; i < kCount; ++i) {
      series[i] = multiply_add(series[i], r[i], broadcast(F::kExpSeries[k]));
    }
  }
  for (int i = 0; i < kCount; ++i) x[i] = series[i] * power[i];
}

template <class V>
ARCTUNE_INLINE V exp_nonpositive(V x) {
  V one[] = {x};
  exp_nonpositive_each(one);
  return one[0];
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

// log(1 + x) within 2 ULP, for finite x > -1. -1 gives NaN.
template <class V>
ARCTUNE_INLINE V log_one_plus(V x) {
  const V sum = 1 + x;
  return logarithm(sum) + (x - (sum - 1)) / sum;  // the second term is what the sum rounded away
}

}  // namespace
}  // namespace arctune::cpu
