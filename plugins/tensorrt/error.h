#pragma once

#include <stdexcept>
#include <string>

#include "tensorrt/host.h"

namespace arctune::tensorrt {

// Throws the message that a function of the C interface returned, if any.
inline void check(const char* message) {
  if (message) throw std::runtime_error(message);
}

// Runs `body` and returns TensorRT's status code. An exception is logged and goes no further.
template <class Body>
int32_t guarded(Body body) noexcept {
  try {
    body();
    return 0;
  } catch (const std::exception& error) {
    log_error(error.what());
  } catch (...) {
    log_error("arctune: unknown error");
  }
  return -1;
}

}  // namespace arctune::tensorrt
