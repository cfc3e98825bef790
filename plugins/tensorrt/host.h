// Calls into the TensorRT that loaded this library. The plugin interfaces are the same in
// TensorRT 10 and 11, but the registry and the loggers are not, so these go by the version that is
// running and not by the headers of the build.
#pragma once

#include <NvInferRuntime.h>

#include <vector>

namespace arctune::tensorrt {

// The global plugin registry of one TensorRT library.
class Registry {
 public:
  // One for each TensorRT of a known version in this process.
  static std::vector<Registry> all();

  bool add(nvinfer1::IPluginCreatorV3One& creator) const;
  void remove(const nvinfer1::IPluginCreatorV3One& creator) const;

 private:
  Registry(void* object, int add_slot, int remove_slot)
      : object_(object), add_slot_(add_slot), remove_slot_(remove_slot) {}

  void* object_;
  int add_slot_, remove_slot_;
};

void set_logger_finder(nvinfer1::ILoggerFinder* finder) noexcept;

// Writes to the logger of the calling builder or engine, or else to standard error.
void log_error(const char* message) noexcept;

}  // namespace arctune::tensorrt
