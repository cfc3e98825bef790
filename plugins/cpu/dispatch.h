// From a tensor's type to C++ types and their kernels.
#pragma once

#include "core/tensor.h"
#include "cpu/kernels.h"

namespace arctune::cpu {

// Calls body(kernels) with the selected instruction set's Kernels<T>.
template <class Body>
void with_kernels(DType type, Body body) {
  const KernelTable& table = kernels();
  switch (type) {
    case DType::kFloat64:
      return body(static_cast<const Kernels<double>&>(table));
    case DType::kFloat16:
      return body(static_cast<const Kernels<Float16>&>(table));
    case DType::kBFloat16:
      return body(static_cast<const Kernels<BFloat16>&>(table));
    default:
      return body(static_cast<const Kernels<float>&>(table));
  }
}

template <class T>
Accumulator<T> load_one(const Kernels<T>& kernels, const T* from) {
  if constexpr (std::is_floating_point_v<T>) {
    return *from;
  } else {
    float value;
    kernels.widen(from, 1, &value);
    return value;
  }
}

template <class T>
void store_one(const Kernels<T>& kernels, T* to, Accumulator<T> value) {
  if constexpr (std::is_floating_point_v<T>) {
    *to = value;
  } else {
    kernels.narrow(&value, 1, to);
  }
}

}  // namespace arctune::cpu
