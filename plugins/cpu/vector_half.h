// Conversions between vectors of float32 and of the 16-bit types. They round to nearest, ties to
// even, and keep NaN.
#pragma once

#include "cpu/float_types.h"
#include "cpu/vector.h"

namespace arctune::cpu {
namespace {

using Halves = Vector<uint16_t, kVectorBytes / 2>;
using Words = Vector<uint32_t>;

ARCTUNE_INLINE Words extend(Halves x) {
#if defined(__AVX512F__)
  return Words(_mm512_cvtepu16_epi32(__m256i(x)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu16_epi32(__m128i(x)));
#else
  return __builtin_convertvector(x, Words);
#endif
}

ARCTUNE_INLINE Vector<float> to_float(Halves x, BFloat16) { return Vector<float>(extend(x) << 16); }

ARCTUNE_INLINE Halves from_float(Vector<float> x, BFloat16) {
  const Words bits = Words(x);
  const Words rounded = bits + 0x7FFF + (bits >> 16 & 1);
  return __builtin_convertvector((x == x ? rounded : bits | 0x400000) >> 16, Halves);
}

#if defined(__AVX2__)

using IntrinsicHalves = Vector<long long, kVectorBytes / 2>;

ARCTUNE_INLINE Vector<float> to_float(Halves x, Float16) {
  return ARCTUNE_X86(cvtph_ps)(IntrinsicHalves(x));
}

ARCTUNE_INLINE Halves from_float(Vector<float> x, Float16) {
  return Halves(ARCTUNE_X86(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT));
}

#elif defined(__aarch64__)

ARCTUNE_INLINE Vector<float> to_float(Halves x, Float16) {
  return vcvt_f32_f16(vreinterpret_f16_u16(x));
}

ARCTUNE_INLINE Halves from_float(Vector<float> x, Float16) {
  return vreinterpret_u16_f16(vcvt_f16_f32(x));
}

#else

constexpr uint32_t kExponentGap = (127 - 15) << 23;

ARCTUNE_INLINE Vector<float> to_float(Halves x, Float16) {
  const Words bits = extend(x);
  const Words normal = ((bits & 0x7FFF) << 13) + kExponentGap;
  const Vector<float> magnitude = Vector<float>(normal);
  // A subnormal m * 2^-24 has been read as 2^-15 + m * 2^-25.
  const Words small = magnitude < 0x1p-14f ? Words(magnitude * 2 - 0x1p-14f) : normal;
  const Words any = magnitude >= 0x1p16f ? normal + kExponentGap : small;
  return Vector<float>(any | (bits & 0x8000) << 16);
}

ARCTUNE_INLINE Halves from_float(Vector<float> x, Float16) {
  const Words bits = Words(x) & 0x7FFFFFFF;
  const Vector<float> magnitude = Vector<float>(bits);
  const Words normal = (bits - kExponentGap + 0xFFF + (bits >> 13 & 1)) >> 13;
  // The last place of 0.5 is 2^-24, that of a float16 subnormal, so this addition rounds to it.
  const Words subnormal = Words(magnitude + 0.5f) & 0x7FF;
  const Words beyond = x == x ? Words{} + 0x7C00 : Words{} + 0x7E00;
  const Words any = magnitude < 0x1p-14f ? subnormal : magnitude < 0x1p16f ? normal : beyond;
  return __builtin_convertvector(any | (Words(x) >> 16 & 0x8000), Halves);
}

#endif

}  // namespace
}  // namespace arctune::cpu
