// The four element types. The 16-bit ones are storage only.
#pragma once

#include <cstdint>
#include <type_traits>

namespace arctune::cpu {

struct Float16 {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

template <class T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

}  // namespace arctune::cpu
