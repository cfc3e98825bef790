#pragma once

#include <memory>
#include <vector>

#include "core/tensor.h"
#include "onnxruntime/status.h"

namespace arctune::ort {

using OwnedTypeAndShape = std::unique_ptr<TypeAndShape, void (*)(TypeAndShape*)>;

inline DType element_type(const Api& api, const TypeAndShape* info) {
  int type = 0;
  check(api, api.GetTensorElementType(info, &type));
  return static_cast<DType>(type);
}

inline std::vector<int64_t> dimensions(const Api& api, const TypeAndShape* info) {
  size_t rank = 0;
  check(api, api.GetDimensionsCount(info, &rank));
  std::vector<int64_t> dims(rank);
  if (rank) check(api, api.GetDimensions(info, dims.data(), rank));
  return dims;
}

}  // namespace arctune::ort
