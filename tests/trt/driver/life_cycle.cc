// Takes plugins through TensorRT's documented life cycle, with no TensorRT library.
//
//   life_cycle LIBRARY LAYERS RESULTS gpu|host
//
// "host" stops before the first call that needs a GPU. Linked as a library, `drive` also takes
// the creators of the Python adapter.
#include <dlfcn.h>

#include <cstdio>

#include "run_phase.h"

namespace {

using Creators = nvinfer1::IPluginCreatorInterface* const*;

nvinfer1::IPluginCreatorV3One& find(Creators creators, int32_t count, const std::string& op) {
  for (int i = 0; i < count; ++i) {
    if (std::string(creators[i]->getInterfaceInfo().kind) != "PLUGIN CREATOR_V3ONE") continue;
    auto& creator = *static_cast<nvinfer1::IPluginCreatorV3One*>(creators[i]);
    const std::string space = creator.getPluginNamespace(), version = creator.getPluginVersion();
    if (creator.getPluginName() == op && space == "ai.arctune" && version == "1") return creator;
  }
  throw std::runtime_error("there is no creator");
}

Plugin load(nvinfer1::IPluginCreatorV3One& creator, const Plan& plan) {
  const Plugin loaded = create(creator, plan.fields, nvinfer1::TensorRTPhase::kRUNTIME);
  Plugin plugin = owned(loaded->clone(), "clone");
  const auto& core = *static_cast<nvinfer1::IPluginV3OneCore*>(
      plugin->getCapabilityInterface(nvinfer1::PluginCapabilityType::kCORE));
  require(std::string(core.getPluginName()) == creator.getPluginName() &&
              std::string(core.getPluginVersion()) == creator.getPluginVersion() &&
              std::string(core.getPluginNamespace()) == creator.getPluginNamespace(),
          "the plugin is not named as its creator is");
  return plugin;
}

void change_shapes(const Plugin& plugin, const Layer& layer, const Plan& plan) {
  for (size_t call = 0; call < layer.calls.size(); ++call) {
    std::vector<nvinfer1::PluginTensorDesc> in, out;
    for (const Tensor& tensor : layer.calls[call]) in.push_back(desc_of(tensor));
    for (const Tensor& tensor : plan.outputs[call]) out.push_back(desc_of(tensor));
    require(!runtime_of(plugin).onShapeChange(in.data(), in.size(), out.data(), out.size()),
            "onShapeChange failed");
  }
}

}  // namespace

// Builds with one set of creators and runs with another. Returns 0 if the results were written.
extern "C" int drive(Creators builders, int32_t builder_count, Creators loaders,
                     int32_t loader_count, const char* layers, const char* results, bool on_gpu) {
  try {
    Writer writer(results);
    for (const Layer& layer : Reader(layers).layers()) {
      try {
        Plan plan = build_plan(find(builders, builder_count, layer.op), layer);
        if (!layer.stored.empty()) plan.fields = layer.stored;
        const Plugin plugin = load(find(loaders, loader_count, layer.op), plan);
        on_gpu ? run_plan(plugin, layer, plan) : change_shapes(plugin, layer, plan);
        const std::vector<Field> stored_again = serialised(plugin);
        writer.put(std::string());
        writer.put(plan.fields);
        writer.put(stored_again);
        writer.put(plan.aliases);
        writer.put(plan.outputs);
      } catch (const std::exception& error) {
        writer.put(layer.title + ": " + error.what());
      }
    }
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}

int main(int count, char** arguments) {
  if (count != 5)
    return std::fputs("usage: life_cycle LIBRARY LAYERS RESULTS gpu|host\n", stderr), 2;
  void* library = dlopen(arguments[1], RTLD_NOW);
  void* get_creators = library ? dlsym(library, "getCreators") : nullptr;
  if (!get_creators) return std::fprintf(stderr, "%s\n", dlerror()), 1;
  int32_t size = 0;
  const Creators creators = reinterpret_cast<Creators (*)(int32_t&)>(get_creators)(size);
  const bool on_gpu = std::string(arguments[4]) == "gpu";
  return drive(creators, size, creators, size, arguments[2], arguments[3], on_gpu);
}
