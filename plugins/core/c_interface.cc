#include <algorithm>

#include "core/checks.h"
#include "core/describe.h"
#include "core/group.h"
#include "cpu/backend.h"
#include "cuda/backend.h"

namespace arctune {
namespace {

thread_local std::string reply;

template <class Body>
const char* guarded(Body body) noexcept {
  try {
    try {
      body();
      return nullptr;
    } catch (const std::exception& error) {
      reply = error.what();
      return reply.c_str();
    }
  } catch (...) {
    return "arctune: out of memory";
  }
}

Call call_with_attributes(int32_t number, const ArctuneAttribute* given) {
  if (number < 0 || number >= arctune_op_count()) fail("arctune: there is no op number ", number);
  const Op& op = op_table()[number];
  Attributes attributes{};
  std::copy_n(given, op.attributes.size(), attributes.begin());
  return call_of(op, attributes);
}

Tensor view(const ArctuneTensor& tensor) {
  if (tensor.type == 0) return {};
  if (tensor.rank < 0) fail("arctune: a tensor has rank ", tensor.rank);
  return {tensor.data, static_cast<DType>(tensor.type), {tensor.shape, tensor.rank}};
}

Tensors views(const ArctuneTensor* given, size_t count) {
  Tensors tensors;
  tensors.reserve(count);
  for (size_t i = 0; i < count; ++i) tensors.push_back(view(given[i]));
  return tensors;
}

Call call_with_inputs(const ArctuneCall& given) {
  Call call = call_with_attributes(given.op, given.attributes);
  call.in = views(given.inputs, call.op->inputs.size());
  return call;
}

Call checked_call(const ArctuneCall& given) {
  Call call = call_with_inputs(given);
  check_inputs(call);
  call.out = views(given.outputs, call.op->outputs.size());
  check_outputs(call);
  return call;
}

void set_output_types(const Call& call, ArctuneTensor* outputs) {
  for (const Output& output : call.op->outputs) {
    (outputs++)->type = static_cast<int32_t>(output_type(call, output));
  }
}

// A build without CUDA has its own message.
const Call& on_cuda(const Call& call) {
  if (!call.op->cuda.run && !cuda::architectures().empty()) {
    fail(call.op->name, " has no CUDA kernel. Run it in a session, which uses its portable body.");
  }
  return call;
}

}  // namespace
}  // namespace arctune

using namespace arctune;

int32_t arctune_op_count() { return static_cast<int32_t>(op_table().size()); }

const ArctuneOpInfo* arctune_op_info(int32_t op) {
  return op >= 0 && op < arctune_op_count() ? &info_of(op_table()[op]) : nullptr;
}

const char* arctune_op_info_for(int32_t op, const ArctuneAttribute* attributes,
                                const ArctuneOpInfo** info) {
  return guarded([&] { *info = &info_of(*call_with_attributes(op, attributes).op); });
}

const char* arctune_describe() {
  return guarded([] { reply = describe(); }) ? nullptr : reply.c_str();
}

const char* arctune_check_attributes(int32_t op, const ArctuneAttribute* attributes) {
  return guarded([&] { call_with_attributes(op, attributes); });
}

const char* arctune_check_types(const ArctuneCall* given, int32_t count) {
  return guarded([&] { check_input_types(call_with_inputs(*given), std::max(count, 0)); });
}

const char* arctune_infer_types(const ArctuneCall* given) {
  return guarded([&] {
    const Call call = call_with_inputs(*given);
    check_input_types(call);
    set_output_types(call, given->outputs);
  });
}

const char* arctune_infer(const ArctuneCall* given) {
  return guarded([&] {
    const Call call = call_with_inputs(*given);
    check_inputs(call);
    set_output_types(call, given->outputs);
    for (size_t i = 0; i < call.op->outputs.size(); ++i) {
      const std::vector<int64_t> dims = output_shape(call, call.op->outputs[i]);
      given->outputs[i].rank = static_cast<int32_t>(dims.size());
      std::copy(dims.begin(), dims.end(), given->outputs[i].shape);
    }
  });
}

const char* arctune_run_cpu(const ArctuneCall* given, int32_t threads) {
  return guarded([&] {
    const Call call = checked_call(*given);
    call.op->cpu(call, cpu::own_threads(threads));
  });
}

const char* arctune_run_cuda(const ArctuneCall* given, int32_t device, void* stream) {
  return guarded([&] { cuda::run_and_wait(on_cuda(checked_call(*given)), device, stream); });
}

const char* arctune_cuda_workspace_size(const ArctuneCall* given, size_t* bytes) {
  return guarded([&] {
    const Call call = call_with_inputs(*given);
    check_input_types(call);
    expect_min_rank(call, 0, call.op->updates_state ? 0 : 1);
    *bytes = call.op->cuda.workspace ? call.op->cuda.workspace(call) : 0;
  });
}

const char* arctune_prepare_cuda() { return guarded(cuda::prepare); }

const char* arctune_enqueue_cuda(const ArctuneCall* given, void* stream, void* workspace,
                                 size_t workspace_bytes) {
  return guarded(
      [&] { cuda::enqueue(on_cuda(checked_call(*given)), stream, workspace, workspace_bytes); });
}

const char* arctune_take_fault() {
  return guarded([] {
    const std::string fault = cuda::take_fault();
    if (!fault.empty()) fail(fault);
  });
}

const char* arctune_check_cuda(int32_t device) {
  return guarded([&] { cuda::check_device(device); });
}

const char* arctune_cuda_allocate(int32_t device, size_t bytes, void** pointer) {
  return guarded([&] { *pointer = cuda::allocate(device, bytes); });
}

const char* arctune_cuda_free(int32_t device, void* pointer) {
  return guarded([&] { cuda::release(device, pointer); });
}

const char* arctune_cuda_copy(int32_t device, void* to, const void* from, size_t bytes) {
  return guarded([&] { cuda::copy(device, to, from, bytes); });
}

const char* arctune_cuda_device_of(const void* pointer, int32_t* device) {
  return guarded([&] { *device = cuda::device_of(pointer); });
}

const char* arctune_set_group(int64_t ring_id, const ArctuneGroup* group) {
  return guarded([&] { set_group(ring_id, group); });
}

const char* arctune_select_isa(const char* name) {
  return guarded([&] { cpu::select_isa(name); });
}

const char* arctune_set_threshold(const char* name, int64_t value) {
  return guarded([&] {
    for (const Threshold& threshold : all_thresholds()) {
      if (std::string(name) != threshold.name) continue;
      if (value < threshold.least || value > threshold.most) {
        fail(name, ": expected ", threshold.least, " to ", threshold.most, ", got ", value);
      }
      *threshold.value = value;
      return;
    }
    fail("there is no threshold named ", name);
  });
}
