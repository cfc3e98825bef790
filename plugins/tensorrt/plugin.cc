#include "tensorrt/plugin.h"

#include <algorithm>
#include <utility>

#include "core/shape_parts.h"
#include "tensorrt/call.h"
#include "tensorrt/error.h"

namespace arctune::tensorrt {
namespace {

using nvinfer1::DimsExprs;
using Expression = const nvinfer1::IDimensionExpr*;

// A layer's inputs, as evaluate_shape reads them.
struct Expressions {
  const ArctuneOpInfo& op;
  std::vector<int> slots;
  const DimsExprs* inputs;
  nvinfer1::IExprBuilder& builder;

  std::vector<Expression> dims(int input) const {
    const auto slot = std::find(slots.begin(), slots.end(), input);
    if (slot == slots.end()) fail(op.name, ": ", name(input), ": expected a tensor, got none");
    const DimsExprs& shape = inputs[slot - slots.begin()];
    return {shape.d, shape.d + std::max(shape.nbDims, 0)};
  }
  const char* name(int input) const { return op.inputs[input].name; }
  Expression constant(int64_t number) const { return builder.constant(number); }
  Expression times(Expression a, Expression b) const {
    return builder.operation(nvinfer1::DimensionOperation::kPROD, *a, *b);
  }
};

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
    const Expressions given{op, settings_.input_slots(input_count), inputs, builder};
    for (int i = 0; i < output_count; ++i) {
      const int slot = outputs_[i];
      const std::vector<Expression> dims =
          evaluate_shape(op.name, op.shapes[slot], settings_.attributes.data(), given);
      if (dims.size() > nvinfer1::Dims::MAX_DIMS) {
        fail(op.name, ": ", op.outputs[slot].name, ": expected a rank that TensorRT has, got ",
             dims.size());
      }
      outputs[i].nbDims = static_cast<int32_t>(dims.size());
      std::copy(dims.begin(), dims.end(), outputs[i].d);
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
    supported = call.takes_first(known) &&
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
      throw std::runtime_error(std::string(settings_.info->name) + ": the engine reserves " +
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
