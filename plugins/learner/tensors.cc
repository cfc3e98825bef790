#include "learner/tensors.h"

#include <cstdlib>
#include <cstring>
#include <iterator>

namespace arctune::learner {
namespace {

const ort::Slot* slots_of(const ort::ApiBase* base) {
  const ort::Slot* slots = base ? base->GetApi(ort::kApiVersion) : nullptr;
  if (!slots) fail("The learner needs the OrtGetApiBase() of ONNX Runtime 1.23 or newer.");
  return slots;
}

}  // namespace

size_t byte_size(int64_t type, const Shape& shape) {
  constexpr int64_t kSizes[] = {0, 4, 1, 1, 2, 2, 4, 8, 0, 1, 2, 8, 4, 8, 0, 0, 2};
  int64_t size = type > 0 && type < std::end(kSizes) - kSizes ? kSizes[type] : 0;
  if (!size) fail("A tensor cannot have the type ", type, ".");
  for (const int64_t extent : shape) {
    if (extent < 0 || __builtin_mul_overflow(size, extent, &size)) {
      fail("A tensor cannot have an axis of ", extent, ".");
    }
  }
  return size;
}

// A process has one environment, which this shares if the application has made it.
Runtime::Runtime(const ort::ApiBase* base)
    : base(base),
      api(slots_of(base)),
      env(make(api.ReleaseEnv, api.CreateEnv, ort::kLogWarnings, "arctune")) {
  check(api.GetAllocatorWithDefaultOptions(&allocator));
  const char* asked = std::getenv("ORT_DISABLE_TELEMETRY");
  if (!asked || std::strcmp(asked, "0") != 0) check(api.DisableTelemetryEvents(env.get()));
}

Value Runtime::copy(int type, const Shape& shape, const void* data) const {
  const size_t size = byte_size(type, shape);
  Value value = make(api.ReleaseValue, api.CreateTensorAsOrtValue, allocator, shape.data(),
                     shape.size(), type);
  void* target = nullptr;
  check(api.GetTensorMutableData(value.get(), &target));
  if (size) std::memcpy(target, data, size);
  return value;
}

Value Runtime::copy(const std::vector<int64_t>& numbers) const {
  return copy(kInt64, {static_cast<int64_t>(numbers.size())}, numbers.data());
}

View Runtime::view(const Pool& pool, const std::string& name) const {
  ort::Value* value = find(pool, name).get();
  const auto info = make(api.ReleaseTensorTypeAndShapeInfo, api.GetTensorTypeAndShape, value);
  View view;
  size_t rank = 0;
  void* data = nullptr;
  check(api.GetTensorElementType(info.get(), &view.type));
  check(api.GetDimensionsCount(info.get(), &rank));
  view.shape.resize(rank);
  check(api.GetDimensions(info.get(), view.shape.data(), rank));
  check(api.GetTensorMutableData(value, &data));
  view.bytes = {static_cast<const char*>(data), byte_size(view.type, view.shape)};
  return view;
}

const Value& find(const Pool& pool, const std::string& name) {
  const auto found = pool.find(name);
  if (found == pool.end()) fail("The tensor ", name, " is missing.");
  return found->second;
}

}  // namespace arctune::learner
