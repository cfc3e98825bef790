// What a plugin knows about its node, and how that is read from and written to plugin fields.
// pyplugins/arctune/tensorrt/fields.py implements the same format.
#pragma once

#include <NvInferRuntime.h>

#include <vector>

#include "core/arctune.h"

namespace arctune::tensorrt {

inline constexpr char kNamespace[] = "ai.arctune";
inline constexpr char kVersion[] = "1";
inline constexpr int64_t kFormat = 1;

struct Settings {
  // The defaults, overridden by `fields`. Throws if a field or an attribute is not valid.
  Settings(const char* name, int32_t op, const nvinfer1::PluginFieldCollection* fields);

  // The fields that a node may set. They hold no data.
  static std::vector<nvinfer1::PluginField> node_fields(int32_t op);

  // The fields that an engine stores. They point into this object.
  std::vector<nvinfer1::PluginField> stored_fields() const;

  // The op's index for each of the layer's `count` inputs, and for each of its outputs.
  std::vector<int> input_slots(int count) const;
  std::vector<int> output_slots() const;

  const char* name;  // the plugin's, which is the op's or its alias
  int32_t op;
  const ArctuneOpInfo* info;  // for these attributes
  int64_t format = kFormat;
  int64_t inputs = 0;      // bit i: the op's input i is given; 0: the first inputs, with no gap
  int64_t outputs = 0;     // bit i: the op's output i is wanted; by default the required ones
  int64_t in_place = 0;    // 1: an op that updates state writes to its inputs
  int64_t workspace = -1;  // bytes that the engine reserved; -1 if not known
  std::vector<ArctuneAttribute> attributes;
};

}  // namespace arctune::tensorrt
