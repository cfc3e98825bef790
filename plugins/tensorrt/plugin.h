// One IPluginV3 for every op in the table.
#pragma once

#include <atomic>
#include <memory>

#include "tensorrt/fields.h"

namespace arctune::tensorrt {

class Plugin final : public nvinfer1::IPluginV3,
                     public nvinfer1::IPluginV3OneCore,
                     public nvinfer1::IPluginV3OneBuildV2,
                     public nvinfer1::IPluginV3OneRuntime {
 public:
  using DataType = nvinfer1::DataType;
  using Desc = nvinfer1::PluginTensorDesc;
  using DynamicDesc = nvinfer1::DynamicPluginTensorDesc;

  explicit Plugin(Settings settings);

  nvinfer1::IPluginCapability* getCapabilityInterface(
      nvinfer1::PluginCapabilityType type) noexcept override;
  IPluginV3* clone() noexcept override;

  const char* getPluginName() const noexcept override { return settings_.name; }
  const char* getPluginVersion() const noexcept override { return kVersion; }
  const char* getPluginNamespace() const noexcept override { return kNamespace; }

  int32_t getNbOutputs() const noexcept override { return static_cast<int32_t>(outputs_.size()); }
  int32_t getOutputDataTypes(DataType* outputs, int32_t output_count, const DataType* inputs,
                             int32_t input_count) const noexcept override;
  int32_t getOutputShapes(const nvinfer1::DimsExprs* inputs, int32_t input_count,
                          const nvinfer1::DimsExprs* shape_inputs, int32_t shape_input_count,
                          nvinfer1::DimsExprs* outputs, int32_t output_count,
                          nvinfer1::IExprBuilder& builder) noexcept override;
  bool supportsFormatCombination(int32_t position, const DynamicDesc* tensors, int32_t input_count,
                                 int32_t output_count) noexcept override;
  int32_t configurePlugin(const DynamicDesc* inputs, int32_t input_count,
                          const DynamicDesc* outputs, int32_t output_count) noexcept override;
  size_t getWorkspaceSize(const DynamicDesc* inputs, int32_t input_count,
                          const DynamicDesc* outputs, int32_t output_count) const noexcept override;
  int32_t getAliasedInput(int32_t output) noexcept override;

  const nvinfer1::PluginFieldCollection* getFieldsToSerialize() noexcept override;
  IPluginV3* attachToContext(nvinfer1::IPluginResourceContext* context) noexcept override;
  int32_t onShapeChange(const Desc* inputs, int32_t input_count, const Desc* outputs,
                        int32_t output_count) noexcept override;
  int32_t enqueue(const Desc* input_descs, const Desc* output_descs, const void* const* inputs,
                  void* const* outputs, void* workspace, cudaStream_t stream) noexcept override;

 private:
  Settings settings_;
  std::vector<int> outputs_;  // the op's index for each output of the layer
  int32_t input_count_ = 0;   // enqueue is not told

  // The most workspace that any clone asked for, as TensorRT may serialise another than it asked.
  std::shared_ptr<std::atomic<int64_t>> workspace_;

  std::vector<nvinfer1::PluginField> fields_;
  nvinfer1::PluginFieldCollection collection_;
};

}  // namespace arctune::tensorrt
