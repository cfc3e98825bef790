// Between ONNX Runtime's statuses and our exceptions.
#pragma once

#include <memory>

#include "core/error.h"
#include "onnxruntime/api.h"

namespace arctune::ort {

inline void check(const Api& api, Status* status) {
  if (!status) return;
  const std::unique_ptr<Status, void (*)(Status*)> owner(status, api.ReleaseStatus);
  fail(api.GetErrorMessage(status));
}

inline bool succeeded(const Api& api, Status* status) {
  if (status) api.ReleaseStatus(status);
  return !status;
}

template <class Body>
Status* guarded(const Api& api, Body body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    return api.CreateStatus(kInvalidArgument, error.what());
  }
}

}  // namespace arctune::ort
