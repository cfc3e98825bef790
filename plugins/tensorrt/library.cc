// The creators, and the two ways in which they reach TensorRT's registry.
#include <deque>
#include <mutex>
#include <string_view>

#include "tensorrt/error.h"
#include "tensorrt/plugin.h"

namespace arctune::tensorrt {
namespace {

class Creator final : public nvinfer1::IPluginCreatorV3One {
 public:
  Creator(const char* name, int32_t op)
      : name_(name),
        op_(op),
        fields_(Settings::node_fields(op)),
        collection_{static_cast<int32_t>(fields_.size()), fields_.data()} {}

  nvinfer1::IPluginV3* createPlugin(const char*, const nvinfer1::PluginFieldCollection* fields,
                                    nvinfer1::TensorRTPhase) noexcept override {
    Plugin* plugin = nullptr;
    guarded([&] { plugin = new Plugin(Settings(name_, op_, fields)); });
    return plugin;
  }

  const nvinfer1::PluginFieldCollection* getFieldNames() noexcept override { return &collection_; }
  const char* getPluginName() const noexcept override { return name_; }
  const char* getPluginVersion() const noexcept override { return kVersion; }
  const char* getPluginNamespace() const noexcept override { return kNamespace; }

 private:
  const char* name_;
  int32_t op_;
  std::vector<nvinfer1::PluginField> fields_;
  nvinfer1::PluginFieldCollection collection_;
};

class Library {
 public:
  // Never destroyed: a registry may outlive this library's static objects.
  static Library& get() {
    static Library* library = new Library;
    return *library;
  }

  void register_creators() {
    const std::lock_guard lock(mutex_);
    for (const Registry& registry : Registry::all()) {
      for (Creator& creator : creators_) {
        if (registry.add(creator)) registered_.emplace_back(registry, &creator);
      }
    }
  }

  // IPluginRegistry::loadLibrary opens the library, and then refuses creators that are already
  // registered. So those that opening registered are taken back first.
  const std::vector<nvinfer1::IPluginCreatorInterface*>& hand_over() {
    const std::lock_guard lock(mutex_);
    for (const auto& [registry, creator] : registered_) registry.remove(*creator);
    registered_.clear();
    return interfaces_;
  }

 private:
  Library() {
    for (int32_t op = 0; op < arctune_op_count(); ++op) {
      const char* name = arctune_op_info(op)->name;
      interfaces_.push_back(&creators_.emplace_back(name, op));
      // Before 10.15, the parser takes a node that is named like a standard op for that op.
      if (std::string_view(name) == "Softmax") {
        interfaces_.push_back(&creators_.emplace_back("ArctuneSoftmax", op));
      }
    }
  }

  std::deque<Creator> creators_;
  std::vector<nvinfer1::IPluginCreatorInterface*> interfaces_;
  std::vector<std::pair<Registry, Creator*>> registered_;
  std::mutex mutex_;
};

// ONNX Runtime's TensorRT provider and trtexec --staticPlugins only open the library.
__attribute__((constructor)) void register_on_open() {
  guarded([] { Library::get().register_creators(); });
}

}  // namespace
}  // namespace arctune::tensorrt

extern "C" ARCTUNE_EXPORT void setLoggerFinder(nvinfer1::ILoggerFinder* finder) {
  arctune::tensorrt::set_logger_finder(finder);
}

extern "C" ARCTUNE_EXPORT nvinfer1::IPluginCreatorInterface* const* getCreators(int32_t& count) {
  nvinfer1::IPluginCreatorInterface* const* first = nullptr;
  count = 0;
  arctune::tensorrt::guarded([&] {
    const auto& creators = arctune::tensorrt::Library::get().hand_over();
    first = creators.data();
    count = static_cast<int32_t>(creators.size());
  });
  return first;
}
