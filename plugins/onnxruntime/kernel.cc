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

// The tensors' shapes point into `dims`.
Tensor read_input(const Api& api, KernelContext* context, size_t i, std::vector<int64_t>& dims) {
  const Value* value = nullptr;
  check(api, api.KernelContext_GetInput(context, i, &value));
  if (!value) return {};
  TypeAndShape* info = nullptr;
  check(api, api.GetTensorTypeAndShape(value, &info));
  const OwnedTypeAndShape owner(info, api.ReleaseTensorTypeAndShapeInfo);
  dims = dimensions(api, info);
  return {data_of(api, value), element_type(api, info), view(dims)};
}

Tensor make_output(const Api& api, KernelContext* context, const Call& call, size_t i,
                   std::vector<int64_t>& dims) {
  dims = output_shape(call, call.op->outputs[i]);
  Value* value = nullptr;
  check(api, api.KernelContext_GetOutput(context, i, dims.data(), dims.size(), &value));
  DType type = output_type(call, call.op->outputs[i]);
  if (call.op->variadic()) {  // The model may have declared its type, which check_outputs judges.
    TypeAndShape* info = nullptr;
    check(api, api.GetTensorTypeAndShape(value, &info));
    type = element_type(api, OwnedTypeAndShape(info, api.ReleaseTensorTypeAndShapeInfo).get());
  }
  return {data_of(api, value), type, view(dims)};
}

void expect_count(const Call& call, const char* side, size_t expected, size_t got) {
  if (got == expected) return;
  reject(call, side, text(expected, ", as groups is ", call.op->groups.size()), text(got));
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
  node_ = call_of(op, node_.attributes);

  size_t output_count = 0;
  check(api, api.KernelInfo_GetInputCount(info, &input_count_));
  check(api, api.KernelInfo_GetOutputCount(info, &output_count));
  if (op.variadic()) {  // The runtime has counted the tensors of any other op.
    expect_count(node_, "inputs", node_.op->inputs.size(), input_count_);
    expect_count(node_, "outputs", node_.op->outputs.size(), output_count);
  }
  input_count_ = std::min(input_count_, node_.op->inputs.size());
  wanted_.resize(node_.op->outputs.size());
  for (size_t i = 0; i < std::min(output_count, wanted_.size()); ++i) {
    size_t name_bytes = 0;  // with its terminator
    check(api, api.KernelInfo_GetOutputName(info, i, nullptr, &name_bytes));
    wanted_[i] = name_bytes > 1;
  }
  if (on_cuda) launcher_ = cuda::make_launcher();
}

void Kernel::compute(KernelContext* context) const {
  Call call = node_;
  const Op& op = *call.op;
  std::vector<std::vector<int64_t>> input_dims(input_count_), output_dims(wanted_.size());
  call.in.reserve(input_count_);
  for (size_t i = 0; i < input_count_; ++i) {
    call.in.push_back(read_input(api, context, i, input_dims[i]));
  }
  check_inputs(call);

  call.out.reserve(wanted_.size());
  for (size_t i = 0; i < wanted_.size(); ++i) {
    call.out.push_back(wanted_[i] ? make_output(api, context, call, i, output_dims[i]) : Tensor{});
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
