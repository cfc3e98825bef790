// The bounds and special values that plugins/cpu/vector_math.h states, against wider arithmetic.
#include "cpu/vector_math.h"

#include <cmath>
#include <cstdio>
#include <cstring>
#include <limits>

#include "checks.h"

namespace {

using namespace arctune::cpu;

// Compile with -DSAMPLES=2200000000 to try every float32.
#ifndef SAMPLES
#define SAMPLES 400000
#endif

template <class A>
using Exact = std::conditional_t<sizeof(A) == 4, double, long double>;

// Over floats that are evenly spaced in their bits, from `first` to `last` of the same sign.
template <class A, class Function, class Reference>
int check_bound(const char* name, A first, A last, Function function, Reference reference,
                double bound = 1.5) {
  const uint64_t begin = BitsOf<A>(broadcast(first))[0], end = BitsOf<A>(broadcast(last))[0];
  const uint64_t step = (end - begin) / (sizeof(A) == 4 ? SAMPLES : 100000) | 1;
  double worst = 0, worst_at = 0;
  for (uint64_t bits = begin; bits < end;) {
    BitsOf<A> lanes = {};
    for (int lane = 0; lane < kLanes<A>; ++lane, bits += step)
      lanes[lane] = bits < end ? bits : end;
    const Vector<A> x = Vector<A>(lanes), y = function(x);
    for (int lane = 0; lane < kLanes<A>; ++lane) {
      const Exact<A> exact = reference(Exact<A>(x[lane]));
      if (exact == y[lane]) continue;
      const double error =
          std::fabs(std::scalbn(y[lane] - exact, Format<A>::kFractionBits - std::ilogb(exact)));
      if (error <= worst || std::isnan(worst)) continue;
      worst = error;
      worst_at = x[lane];
    }
  }
  std::printf("float%zu %s from %g to %g: at most %.3f ULP, at %a\n", 8 * sizeof(A), name, first,
              last, worst, worst_at);
  return !(worst <= bound);
}

template <class A, class Function>
int check_value(const char* name, Function function, A x, A expected) {
  const A got = function(broadcast(x))[0];
  if (got == expected || (std::isnan(got) && std::isnan(expected))) return 0;
  std::printf("float%zu %s(%g): expected %g, got %g\n", 8 * sizeof(A), name, x, expected, got);
  return 1;
}

template <class A>
int check_type() {
  using Limits = std::numeric_limits<A>;
  constexpr A kNan = Limits::quiet_NaN(), kInf = Limits::infinity(), kCut = Format<A>::kExpCutoff;
  constexpr A kTiniest = Limits::denorm_min(), kSmall = Limits::min(), kLargest = Limits::max();
  const auto exp = [](Vector<A> x) { return exp_nonpositive(x); };
  const auto log = [](Vector<A> x) { return logarithm(x); };
  const auto exact_exp = [](Exact<A> x) { return std::exp(x); };
  const auto exact_log = [](Exact<A> x) { return std::log(x); };

  int failures = check_bound<A>("exp", -0.0, -0.01, exp, exact_exp, 3);
  failures += check_bound<A>("exp", -0.01, std::log(kSmall) + A(0.001), exp, exact_exp, 3);
  failures += check_bound<A>("log", kTiniest, kSmall, log, exact_log);
  failures += check_bound<A>("log", kSmall, kLargest, log, exact_log);
  failures += check_bound<A>("log", 0.25, 4, log, exact_log);

  const auto log1p = [](Vector<A> x) { return log_one_plus(x); };
  const auto exact_log1p = [](Exact<A> x) { return std::log1p(x); };
  failures += check_bound<A>("log1p", kSmall, 1e-9, log1p, exact_log1p, 2);
  failures += check_bound<A>("log1p", 1e-9, 1e15, log1p, exact_log1p, 2);
  failures += check_bound<A>("log1p", -1e-9, -0.999, log1p, exact_log1p, 2);
  failures += check_value<A>("log1p", log1p, -1, kNan) + check_value<A>("log1p", log1p, 0, 0);

  const A exp_values[][2] = {{0, 1},     {kCut, 0},    {-1e9, 0},    {-kLargest, 0},
                             {-kInf, 0}, {kNan, kNan}, {-kNan, kNan}};
  for (const auto& [x, expected] : exp_values) failures += check_value("exp", exp, x, expected);
  const A log_values[][2] = {{1, 0},     {0, -kInf},        {-0.0, -kInf}, {kInf, kInf},
                             {-1, kNan}, {-kTiniest, kNan}, {-kInf, kNan}, {kNan, kNan}};
  for (const auto& [x, expected] : log_values) failures += check_value("log", log, x, expected);

  const auto root = [](Vector<A> x) { return square_root(x); };
  const auto max = [](Vector<A> x) { return larger(broadcast(A(2)), x); };
  failures += check_value<A>("sqrt", root, 2, A(1.4142135623730951));
  failures += check_value<A>("larger", max, 3, 3) + check_value<A>("larger", max, kNan, 2);
  return failures;
}

}  // namespace

int check_vector_math() { return check_type<float>() + check_type<double>(); }
