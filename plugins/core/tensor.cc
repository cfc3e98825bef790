#include "core/tensor.h"

#include <algorithm>
#include <iterator>

#include "core/error.h"

namespace arctune {

std::string type_name(DType type) {
  static const char* const kNames[] = {"nothing",    "float32", "uint8",  "int8",   "uint16",
                                       "int16",      "int32",   "int64",  "string", "bool",
                                       "float16",    "float64", "uint32", "uint64", "complex64",
                                       "complex128", "bfloat16"};
  const auto code = static_cast<uint32_t>(type);
  return code < std::size(kNames) ? kNames[code] : text("ONNX type ", code);
}

int64_t Shape::size() const {
  int64_t product = 1;
  for (int axis = 0; axis < rank; ++axis) product *= dims[axis];
  return product;
}

bool Shape::operator==(const Shape& other) const {
  return std::equal(dims, dims + rank, other.dims, other.dims + other.rank);
}

std::string Shape::str() const {
  std::string result = "[";
  for (int axis = 0; axis < rank; ++axis) result += text(axis ? ", " : "", dims[axis]);
  return result + "]";
}

}  // namespace arctune
