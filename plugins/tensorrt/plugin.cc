#include "tensorrt/plugin.h"

#include <algorithm>
#include <utility>

#include "tensorrt/call.h"
#include "tensorrt/error.h"

namespace arctune::tensorrt {
namespace {

using nvinfer1::DimsExprs;

DimsExprs output_shape(const ArctuneOpInfo& op, int32_t rule, DimsExprs shape,
                       nvinfer1::IExprBuilder& builder) {
  if (rule == ARCTUNE_SHAPE_SAME) return shape;
  if (rule == ARCTUNE_SHAPE_ONE) return {1, {builder.constant(1)}};
  if (shape.nbDims < 1) {
    throw std::runtime_error(std::string(op.name) + ": " + op.inputs[0].name +
                             ": expected rank 1 or more, got rank 0");
  }
  if (rule == ARCTUNE_SHAPE_LEADING) {
    --shape.nbDims;
    return shape;
  }
  const nvinfer1::IDimensionExpr* rows = shape.d[0];
  for (int axis = 1; axis < shape.nbDims - 1; ++axis) {
    rows = builder.operation(nvinfer1::DimensionOperation::kPROD, *rows, *shape.d[axis]);
  }
  return {1, {rows}};
}

// The tensor's dimensions, with the dynamic ones taken from a bound of the profile.
nvinfer1::Dims resolved(nvinfer1::Dims dims, const nvinfer1::Dims& bound) {
  for (int axis = 0; axis < dims.nbDims; ++axis) {
    if (dims.d[axis] < 0) dims.d[axis] = bound.d[axis];
  }
  return dims;
}

}  // namespace

Plugin::Plugin(Settings settings)
    : settings_(std::move(settings)),
      outputs_(settings_.output_slots()),
      workspace_(std::make_shared<std::atomic<int64_t>>(settings_.workspace)) {}

nvinfer1::IPluginCapability* Plugin::getCapabilityInterface(
    nvinfer1::PluginCapabilityType type) noexcept {
  switch (type) {
    case nvinfer1::PluginCapabilityType::kCORE:
      return static_cast<IPluginV3OneCore*>(this);
    case nvinfer1::PluginCapabilityType::kBUILD:
      return static_cast<nvinfer1::IPluginV3OneBuildV2*>(this);
    case nvinfer1::PluginCapabilityType::kRUNTIME:
      return static_cast<IPluginV3OneRuntime*>(this);
  }
  return nullptr;
}

nvinfer1::IPluginV3* Plugin::clone() noexcept {
  Plugin* copy = nullptr;
  guarded([&] {
    copy = new Plugin(settings_);
    copy->input_count_ = input_count_;
    copy->workspace_ = workspace_;
  });
  return copy;
}

int32_t Plugin::getOutputDataTypes(DataType* outputs, int32_t output_count, const DataType* inputs,
                                   int32_t input_count) const noexcept {
  return guarded([&] {
    Call call(settings_, input_count, output_count);
    for (int i = 0; i < input_count; ++i) call.set_input(i, inputs[i]);
    const std::vector<DataType> types = call.output_types();
    std::copy(types.begin(), types.end(), outputs);
  });
}

int32_t Plugin::getOutputShapes(const DimsExprs* inputs, int32_t input_count, const DimsExprs*,
                                int32_t, DimsExprs* outputs, int32_t output_count,
                                nvinfer1::IExprBuilder& builder) noexcept {
  return guarded([&] {
    const Call counts_are_checked(settings_, input_count, output_count);
    const ArctuneOpInfo& op = *settings_.info;
    for (int i = 0; i < output_count; ++i) {
      outputs[i] = output_shape(op, op.outputs[outputs_[i]].shape_rule, inputs[0], builder);
    }
  });
}

bool Plugin::supportsFormatCombination(int32_t position, const DynamicDesc* tensors,
                                       int32_t input_count, int32_t output_count) noexcept {
  const Desc& asked = tensors[position].desc;
  if (asked.format != nvinfer1::TensorFormat::kLINEAR || !is_supported(asked.type)) return false;
  bool supported = false;
  guarded([&] {
    Call call(settings_, input_count, output_count);
    const int known = std::min(position + 1, input_count);  // later entries are not valid yet
    for (int i = 0; i < known; ++i) call.set_input(i, tensors[i].desc.type);
    supported = call.can_complete(known) &&
                (position < input_count || call.output_types()[position - known] == asked.type);
  });
  return supported;
}

int32_t Plugin::configurePlugin(const DynamicDesc* inputs, int32_t input_count, const DynamicDesc*,
                                int32_t output_count) noexcept {
  return guarded([&] {
    Call call(settings_, input_count, output_count);
    for (int i = 0; i < input_count; ++i) {
      call.set_input(i, inputs[i].desc.type, resolved(inputs[i].desc.dims, inputs[i].opt));
    }
    call.check_inputs();
    input_count_ = input_count;
  });
}

size_t Plugin::getWorkspaceSize(const DynamicDesc* inputs, int32_t input_count, const DynamicDesc*,
                                int32_t output_count) const noexcept {
  size_t bytes = 0;
  guarded([&] {
    Call call(settings_, input_count, output_count);
    for (int i = 0; i < input_count; ++i) {
      call.set_input(i, inputs[i].desc.type, resolved(inputs[i].desc.dims, inputs[i].max));
    }
    check(arctune_cuda_workspace_size(call.get(), &bytes));
  });
  const auto asked = static_cast<int64_t>(bytes);
  int64_t most = *workspace_;
  while (most < asked && !workspace_->compare_exchange_weak(most, asked)) {
  }
  return bytes;
}

int32_t Plugin::getAliasedInput(int32_t output) noexcept {
  const ArctuneOpInfo& op = *settings_.info;
  if (!settings_.in_place || !op.updates_state || output < 0 || output >= getNbOutputs()) return -1;
  const int32_t slot = op.outputs[outputs_[output]].may_share;
  if (slot < 0 || settings_.inputs == 0) return slot;
  if (!(settings_.inputs >> slot & 1)) return -1;
  return __builtin_popcountll(settings_.inputs & ((int64_t{1} << slot) - 1));
}

const nvinfer1::PluginFieldCollection* Plugin::getFieldsToSerialize() noexcept {
  const int32_t status = guarded([&] {
    settings_.workspace = *workspace_;
    fields_ = settings_.stored_fields();
    collection_ = {static_cast<int32_t>(fields_.size()), fields_.data()};
  });
  return status == 0 ? &collection_ : nullptr;
}

// The device is set up here, since the first onShapeChange may come during a graph capture. A
// failure is left for enqueue to report: builders attach too, and may have no GPU.
nvinfer1::IPluginV3* Plugin::attachToContext(nvinfer1::IPluginResourceContext*) noexcept {
  arctune_prepare_cuda();
  return clone();
}

int32_t Plugin::onShapeChange(const Desc* inputs, int32_t input_count, const Desc*,
                              int32_t output_count) noexcept {
  return guarded([&] {
    Call call(settings_, input_count, output_count);
    for (int i = 0; i < input_count; ++i) call.set_input(i, inputs[i].type, inputs[i].dims);
    call.check_inputs();
    input_count_ = input_count;
    size_t needed = 0;
    check(arctune_cuda_workspace_size(call.get(), &needed));
    const int64_t reserved = *workspace_;
    if (reserved >= 0 && needed > static_cast<size_t>(reserved)) {
      throw std::runtime_error(std::string(getPluginName()) + ": the engine reserves " +
                               std::to_string(reserved) + " bytes of workspace and needs " +
                               std::to_string(needed) +
                               "; rebuild it with the arctune that runs it");
    }
  });
}

int32_t Plugin::enqueue(const Desc* input_descs, const Desc* output_descs,
                        const void* const* inputs, void* const* outputs, void* workspace,
                        cudaStream_t stream) noexcept {
  return guarded([&] {
    Call call(settings_, input_count_, getNbOutputs());
    for (int i = 0; i < input_count_; ++i) {
      call.set_input(i, input_descs[i].type, input_descs[i].dims, inputs[i]);
    }
    for (int i = 0; i < getNbOutputs(); ++i) {
      call.set_output(i, output_descs[i].type, output_descs[i].dims, outputs[i]);
    }
    size_t bytes = 0;  // onShapeChange has seen that the workspace holds as many
    check(arctune_cuda_workspace_size(call.get(), &bytes));
    check(arctune_enqueue_cuda(call.get(), stream, workspace, bytes));
  });
}

}  // namespace arctune::tensorrt
