// Element types, and the 16-byte packs in which kernels move them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "core/tensor.h"

namespace arctune::cuda {

template <class T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Calls body(T{}) with the element type of a float tensor.
template <class Body>
void with_float_type(DType type, Body body) {
  if (type == DType::kFloat32) return body(float{});
  if (type == DType::kFloat64) return body(double{});
  if (type == DType::kFloat16) return body(__half{});
  body(__nv_bfloat16{});
}

using Pack = uint4;
constexpr int kPackBytes = sizeof(Pack);

template <class T>
constexpr int kPackSize = kPackBytes / sizeof(T);

template <class... Pointers>
bool pack_aligned(Pointers... pointers) {
  return (reinterpret_cast<uintptr_t>(pointers) | ...) % kPackBytes == 0;
}

// By value: from a reference into memory, the copy would be made byte by byte.
template <class To, class From>
__device__ To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <class T, int kSize>
struct alignas(sizeof(T) * kSize) Array {
  T at[kSize];
};

template <class T>
using Unpacked = Array<Accumulator<T>, kPackSize<T>>;

template <class T>
__device__ Unpacked<T> unpack(Pack pack) {
  const auto narrow = bit_cast<Array<T, kPackSize<T>>>(pack);
  Unpacked<T> wide;
#pragma unroll
  for (int i = 0; i < kPackSize<T>; ++i) wide.at[i] = Accumulator<T>(narrow.at[i]);
  return wide;
}

template <class T>
__device__ Pack to_pack(const Unpacked<T>& wide) {
  if constexpr (sizeof(T) == 2) {
    Array<uint32_t, 4> pairs;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 pair{wide.at[2 * i], wide.at[2 * i + 1]};
      pairs.at[i] = std::is_same_v<T, __half> ? bit_cast<uint32_t>(__float22half2_rn(pair))
                                              : bit_cast<uint32_t>(__float22bfloat162_rn(pair));
    }
    return bit_cast<Pack>(pairs);
  } else {
    return bit_cast<Pack>(wide);
  }
}

template <class T>
using BitsOf = std::conditional_t<sizeof(T) == 2, uint16_t,
                                  std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>;

// Builds a pack from element(i) for i in [begin, end), and zeros. A rolled loop keeps this rare
// path small, and shifts keep the pack in registers.
template <class T, class Element>
__device__ Pack gather_pack(int begin, int end, Element element) {
  uint64_t low = 0, high = 0;
#pragma unroll 1
  for (int i = max(begin, 0); i < min(end, kPackSize<T>); ++i) {
    const int shift = i * 8 * sizeof(T);
    const uint64_t bits = uint64_t{bit_cast<BitsOf<T>>(element(i))} << (shift % 64);
    low |= shift < 64 ? bits : 0;
    high |= shift < 64 ? 0 : bits;
  }
  return bit_cast<Pack>(ulonglong2{low, high});
}

template <class T>
__device__ Pack load_elements(const T* from, int begin, int end) {
  return gather_pack<T>(begin, end, [from](int i) { return from[i]; });
}

// The elements whose bit is in `kept`, and `other` in place of the rest.
template <class T>
__device__ Pack select_elements(unsigned kept, Pack pack, T other) {
  if constexpr (sizeof(T) == 2) {
    auto words = bit_cast<Array<uint32_t, 4>>(pack);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const unsigned from_other = (~kept >> 2 * i & 1) * 0x0044 + (~kept >> 2 * i & 2) * 0x2200;
      words.at[i] =
          __byte_perm(words.at[i], bit_cast<uint16_t>(other) * 0x10001u, 0x3210 + from_other);
    }
    return bit_cast<Pack>(words);
  } else {
    auto values = bit_cast<Array<T, kPackSize<T>>>(pack);
#pragma unroll
    for (int i = 0; i < kPackSize<T>; ++i) values.at[i] = kept >> i & 1 ? values.at[i] : other;
    return bit_cast<Pack>(values);
  }
}

template <class T>
__device__ Pack negate(Pack pack) {
  constexpr uint32_t kOdd = sizeof(T) == 2 ? 0x80008000u : 0x80000000u;
  constexpr uint32_t kEven = sizeof(T) == 8 ? 0 : kOdd;
  return {pack.x ^ kEven, pack.y ^ kOdd, pack.z ^ kEven, pack.w ^ kOdd};
}

// As assembly, since the compiler may split a plain store that has an element-wise twin.
template <bool kLastUse = false>
__device__ void store_pack(void* to, Pack pack) {
  if constexpr (kLastUse) {
    __stcs(static_cast<Pack*>(to), pack);
  } else {
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(pack.x), "r"(pack.y),
                 "r"(pack.z), "r"(pack.w)
                 : "memory");
  }
}

template <class T>
__device__ void store_elements(T* to, Pack pack, int begin, int end) {
  const auto values = bit_cast<Array<T, kPackSize<T>>>(pack);
#pragma unroll
  for (int i = 0; i < kPackSize<T>; ++i) {
    if (i >= begin && i < end) to[i] = values.at[i];
  }
}

}  // namespace arctune::cuda
