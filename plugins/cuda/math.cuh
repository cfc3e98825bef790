// Float32 forms that keep pace with memory; float64 uses the library's.
#pragma once

#include <cfloat>

namespace arctune::cuda {

template <class A>
constexpr A kLowest = sizeof(A) == 4 ? A(-FLT_MAX) : A(-DBL_MAX);

// Relative error below 2e-7 * (1 + |x|); results below 2^-126 become 0.
__device__ inline float fast_exp(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x * 1.44269504f));
  return result;
}

__device__ inline double fast_exp(double x) { return exp(x); }

// The hardware's logarithm has an absolute error of 4e-7, so near 1 a series takes over.
__device__ inline float fast_log(float x) {
  const float t = x - 1;
  const float series =
      t + t * t * (-0.5f + t * (1.f / 3 + t * (-0.25f + t * (0.2f - t * (1.f / 6)))));
  return fabsf(t) < 0.125f ? series : __logf(x);
}

__device__ inline double fast_log(double x) { return log(x); }

// A product that is never fused into a later sum, so that both passes over a row round it alike.
__device__ inline float rounded_product(float a, float b) { return __fmul_rn(a, b); }
__device__ inline double rounded_product(double a, double b) { return __dmul_rn(a, b); }

}  // namespace arctune::cuda
