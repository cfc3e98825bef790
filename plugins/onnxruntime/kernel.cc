#include "onnxruntime/kernel.h"

#include "core/checks.h"
#include "cpu/backend.h"
#include "onnxruntime/type_and_shape.h"

namespace arctune::ort {
namespace {

// A missing attribute and one of another kind fail alike, so each kind is tried.
ArctuneAttribute read_attribute(const Api& api, const KernelInfo* info, const Call& call,
                                const ArctuneAttributeInfo& attribute) {
  const char* name = attribute.name;
  ArctuneAttribute value = attribute.default_value;
  float real = 0;
  int64_t integer = 0;
  size_t size = 0;
  std::string got;
  if (succeeded(api, api.KernelInfoGetAttribute_float(info, name, &real))) {
    if (attribute.is_real) value.real = real;
    if (!attribute.is_real) got = text("the float ", real);
  } else if (succeeded(api, api.KernelInfoGetAttribute_int64(info, name, &integer))) {
    if (!attribute.is_real) value.integer = integer;
    if (attribute.is_real) got = text("the int ", integer);
  } else if (succeeded(api, api.KernelInfoGetAttribute_string(info, name, nullptr, &size))) {
    got = "a string";
  } else if (succeeded(api, api.KernelInfoGetAttributeArray_float(info, name, nullptr, &size)) ||
             succeeded(api, api.KernelInfoGetAttributeArray_int64(info, name, nullptr, &size))) {
    got = "a list or tensor";
  }
  if (!got.empty()) reject(call, name, attribute.is_real ? "a float" : "an int", got);
  return value;
}

void* data_of(const Api& api, const Value* value) {
  void* data = nullptr;
  check(api, api.GetTensorMutableData(const_cast<Value*>(value), &data));
  return data;
}

Shape view(const std::vector<int64_t>& dims) {
  return {dims.data(), static_cast<int>(dims.size())};
}

struct Pool {
  const Api& api;
  const KernelContext* context;
};

void parallel_for(const void* pool, size_t count, void (*task)(void*, size_t), void* data) {
  const auto& [api, context] = *static_cast<const Pool*>(pool);
  check(api, api.KernelContext_ParallelFor(context, task, count, 0, data));
}

}  // namespace

Kernel::Kernel(const Api& api, const Op& op, bool on_cuda, const KernelInfo* info) : api(api) {
  node_.op = &op;
  for (size_t i = 0; i < op.attributes.size(); ++i) {
    node_.attributes[i] = read_attribute(api, info, node_, op.attributes[i].info);
  }
  check_attributes(node_);

  size_t output_count = 0;
  check(api, api.KernelInfo_GetInputCount(info, &input_count_));
  check(api, api.KernelInfo_GetOutputCount(info, &output_count));
  input_count_ = std::min(input_count_, op.inputs.size());
  for (size_t i = 0; i < std::min(output_count, op.outputs.size()); ++i) {
    size_t name_bytes = 0;  // with its terminator
    check(api, api.KernelInfo_GetOutputName(info, i, nullptr, &name_bytes));
    wanted_[i] = name_bytes > 1;
  }
  if (on_cuda) launcher_ = cuda::make_launcher();
}

void Kernel::compute(KernelContext* context) const {
  Call call = node_;
  const Op& op = *call.op;
  std::array<std::vector<int64_t>, kMaxInputs> input_dims;
  for (size_t i = 0; i < input_count_; ++i) {
    const Value* value = nullptr;
    check(api, api.KernelContext_GetInput(context, i, &value));
    if (!value) continue;
    TypeAndShape* info = nullptr;
    check(api, api.GetTensorTypeAndShape(value, &info));
    const OwnedTypeAndShape owner(info, api.ReleaseTensorTypeAndShapeInfo);
    input_dims[i] = dimensions(api, info);
    call.in[i] = {data_of(api, value), element_type(api, info), view(input_dims[i])};
  }
  check_inputs(call);

  std::array<std::vector<int64_t>, kMaxOutputs> output_dims;
  for (size_t i = 0; i < op.outputs.size(); ++i) {
    if (!wanted_[i]) continue;
    const auto& dims = output_dims[i] = output_shape(op.outputs[i], call.in[0].shape);
    Value* value = nullptr;
    check(api, api.KernelContext_GetOutput(context, i, dims.data(), dims.size(), &value));
    call.out[i] = {data_of(api, value), output_type(op.outputs[i], call.in[0].type), view(dims)};
  }
  check_outputs(call);

  if (launcher_) {
    void* stream = nullptr;
    check(api, api.KernelContext_GetGPUComputeStream(context, &stream));
    launcher_->enqueue(call, stream);
  } else {
    const Pool pool{api, context};
    op.cpu(call, {parallel_for, &pool});
  }
}

}  // namespace arctune::ort
