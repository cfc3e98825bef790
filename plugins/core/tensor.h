#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "core/host_device.h"

namespace arctune {

// Values are ONNX's. Any other ONNX type may arrive, and is refused by name.
enum class DType : int32_t {
  kAbsent = 0,
  kFloat32 = 1,
  kInt8 = 3,
  kInt32 = 6,
  kInt64 = 7,
  kFloat16 = 10,
  kFloat64 = 11,
  kBFloat16 = 16,
};

constexpr bool is_float(DType type) {
  return type == DType::kFloat32 || type == DType::kFloat64 || type == DType::kFloat16 ||
         type == DType::kBFloat16;
}

constexpr bool is_index(DType type) { return type == DType::kInt32 || type == DType::kInt64; }

constexpr DType accumulator_of(DType type) {
  return type == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

constexpr int64_t size_of(DType type) {
  if (type == DType::kInt8) return 1;
  if (type == DType::kFloat16 || type == DType::kBFloat16) return 2;
  return type == DType::kFloat64 || type == DType::kInt64 ? 8 : 4;
}

std::string type_name(DType type);

// A view of int32 or int64 values, so that kernels are not compiled once for each.
struct Indices {
  const void* data;
  bool wide;

  ARCTUNE_HOST_DEVICE int64_t operator[](int64_t i) const {
    return wide ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }
};

struct Shape {
  const int64_t* dims = nullptr;
  int rank = 0;

  int64_t operator[](int axis) const { return dims[axis]; }
  int64_t last() const { return dims[rank - 1]; }
  Shape slice(int begin, int end) const { return {dims + begin, end - begin}; }
  Shape leading() const { return slice(0, rank - 1); }
  int64_t size() const;
  bool operator==(const Shape& other) const;
  std::string str() const;
};

// A dense row-major view. `data` is null for an absent tensor, and may be for an empty one.
struct Tensor {
  void* data = nullptr;
  DType type = DType::kAbsent;
  Shape shape;

  bool present() const { return type != DType::kAbsent; }
  int64_t size() const { return present() ? shape.size() : 0; }
  int64_t bytes() const { return size() * size_of(type); }
  Indices indices() const { return {data, type == DType::kInt64}; }
  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
};

ARCTUNE_HOST_DEVICE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace arctune
