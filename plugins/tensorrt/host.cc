#include "tensorrt/host.h"

#include <dlfcn.h>
#include <link.h>

#include <atomic>
#include <cstdio>
#include <string>
#include <string_view>

namespace arctune::tensorrt {
namespace {

// Positions in the virtual tables.
struct Slots {
  int register_creator, deregister_creator;  // IPluginRegistry, for an IPluginCreatorInterface
  int find_logger;                           // ILoggerFinder
  int log;                                   // ILogger
};

constexpr Slots kTensorRt10{12, 15, 0, 0};
constexpr Slots kTensorRt11{8, 11, 4, 4};

template <class Result, class... Arguments>
Result call_slot(void* object, int slot, Arguments... arguments) {
  using Method = Result (*)(void*, Arguments...);
  return (*static_cast<Method**>(object))[slot](object, arguments...);
}

// Calls a function of a library that is already loaded; gives 0 if it has none of that name.
template <class Result>
Result call_exported(const char* library, const char* name) {
  void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  if (!handle) return {};
  const auto function = reinterpret_cast<Result (*)()>(dlsym(handle, name));
  const Result result = function ? function() : Result{};
  dlclose(handle);
  return result;
}

const Slots* slots_of(const char* library) {
  const int32_t version = call_exported<int32_t>(library, "getInferLibVersion");
  if (version / 10000 == 10) return &kTensorRt10;
  if (version / 10000 == 11) return &kTensorRt11;
  if (version / 100 == 107) return &kTensorRt11;  // TensorRT-RTX 1.7
  return nullptr;
}

std::vector<std::string> loaded_tensorrt_libraries() {
  std::vector<std::string> paths;
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t, void* found) {
        const std::string_view path = info->dlpi_name;
        const std::string_view file = path.substr(path.rfind('/') + 1);
        for (const char* prefix : {"libnvinfer.so", "libnvinfer_lean.so", "libtensorrt_rtx.so"}) {
          if (file.rfind(prefix, 0) != 0) continue;
          static_cast<std::vector<std::string>*>(found)->emplace_back(path);
        }
        return 0;
      },
      &paths);
  return paths;
}

std::atomic<nvinfer1::ILoggerFinder*> logger_finder{nullptr};

bool log_through_finder(const char* message) {
  void* finder = logger_finder;
  Dl_info owner;  // the library that holds the finder's virtual table
  if (!finder || !dladdr(*static_cast<void**>(finder), &owner)) return false;
  const Slots* slots = slots_of(owner.dli_fname);
  void* logger = slots ? call_slot<void*>(finder, slots->find_logger) : nullptr;
  if (logger) call_slot<void>(logger, slots->log, nvinfer1::ILogger::Severity::kERROR, message);
  return logger;
}

}  // namespace

std::vector<Registry> Registry::all() {
  std::vector<Registry> registries;
  for (const std::string& library : loaded_tensorrt_libraries()) {
    const Slots* slots = slots_of(library.c_str());
    void* object = slots ? call_exported<void*>(library.c_str(), "getPluginRegistry") : nullptr;
    if (object) registries.push_back({object, slots->register_creator, slots->deregister_creator});
  }
  return registries;
}

bool Registry::add(nvinfer1::IPluginCreatorV3One& creator) const {
  nvinfer1::IPluginCreatorInterface* base = &creator;
  return call_slot<bool>(object_, add_slot_, base, creator.getPluginNamespace());
}

void Registry::remove(const nvinfer1::IPluginCreatorV3One& creator) const {
  const nvinfer1::IPluginCreatorInterface* base = &creator;
  call_slot<bool>(object_, remove_slot_, base);
}

void set_logger_finder(nvinfer1::ILoggerFinder* finder) noexcept { logger_finder = finder; }

void log_error(const char* message) noexcept {
  try {
    if (log_through_finder(message)) return;
  } catch (...) {  // findLogger is not noexcept
  }
  std::fprintf(stderr, "%s\n", message);
}

}  // namespace arctune::tensorrt
