// Float32 forms that keep pace with memory; float64 uses the library's.
#pragma once

#include <cfloat>

namespace arctune::cuda {

constexpr double kLog2E = 1.4426950408889634;

template <class A>
constexpr A kLowest = sizeof(A) == 4 ? A(-FLT_MAX) : A(-DBL_MAX);

// Within 2 ulp; results below 2^-126 become 0.
__device__ inline float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__device__ inline double fast_exp2(double x) { return exp2(x); }

// The hardware's logarithm has an absolute error of 4e-7, so near 1 a series takes over.
constexpr float kLogSeriesRadius = 0.125f;

__device__ inline float log1p_series(float t) {
  return t + t * t * (-0.5f + t * (1.f / 3 + t * (-0.25f + t * (0.2f - t * (1.f / 6)))));
}

// With kFlushes, a subnormal counts as 0.
template <bool kFlushes = false>
__device__ float fast_log(float x) {
  float bits;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(bits) : "f"(x));
  const float far = kFlushes ? bits * float(1 / kLog2E) : __logf(x);
  return fabsf(x - 1) < kLogSeriesRadius ? log1p_series(x - 1) : far;
}

template <bool kFlushes = false>
__device__ double fast_log(double x) {
  return log(x);
}

// For the formulas that run once a row, which on narrow rows would cost as much as the row.
struct FastMath {
  static __device__ float exp(float x) { return fast_exp2(x * float(kLog2E)); }
  static __device__ float divide(float a, float b) { return __fdividef(a, b); }
  static __device__ float log1p(float t) {
    return fabsf(t) < kLogSeriesRadius ? log1p_series(t) : __logf(1 + t);
  }
  static __device__ float sqrt(float x) {
    float result;
    asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
  }

  static __device__ double exp(double x) { return ::exp(x); }
  static __device__ double divide(double a, double b) { return a / b; }
  static __device__ double log1p(double t) { return ::log1p(t); }
  static __device__ double sqrt(double x) { return ::sqrt(x); }
};

}  // namespace arctune::cuda
