#include "core/checks.h"

#include <cmath>

namespace arctune {
namespace {

// What the input should have held, or nothing if `type` will do.
std::string unmet_type(Accepts accepts, DType type, DType data) {
  switch (accepts) {
    case Accepts::kFloat:
      return is_float(type) ? "" : "float32, float64, float16 or bfloat16";
    case Accepts::kFloat32:
      return type == DType::kFloat32 ? "" : "float32";
    case Accepts::kFloatOrIndex:
      if (is_float(type) || is_index(type)) return "";
      return "float32, float64, float16, bfloat16, int32 or int64";
    case Accepts::kData:
      return type == data ? "" : type_name(data);
    case Accepts::kAccumulator:
      return type == accumulator_of(data) ? "" : type_name(accumulator_of(data));
    case Accepts::kIndex:
      return is_index(type) ? "" : "int32 or int64";
    case Accepts::kInt64:
      return type == DType::kInt64 ? "" : "int64";
    case Accepts::kDataOrIndex:
      return type == data || is_index(type) ? "" : type_name(data) + ", int32 or int64";
  }
  return "";
}

// Keeps every product of dimensions, and its size in bytes, within int64.
void check_extent(const Call& call, const char* name, Shape shape) {
  constexpr int64_t kMaxElements = int64_t{1} << 56;
  int64_t product = 1;
  for (int axis = 0; axis < shape.rank; ++axis) {
    const int64_t dim = shape[axis];
    if (dim < 0 || (dim > 0 && product > kMaxElements / dim)) {
      reject(call, name, "dimensions that are not negative, and at most 2^56 elements",
             shape.str());
    }
    if (dim > 0) product *= dim;
  }
}

void check_address(const Call& call, const char* name, const Tensor& tensor) {
  if (tensor.size() == 0) return;
  if (!tensor.data || reinterpret_cast<uintptr_t>(tensor.data) % size_of(tensor.type)) {
    reject(call, name, text("data aligned to ", size_of(tensor.type), " bytes"),
           text("address ", tensor.data));
  }
}

bool overlap(const Tensor& a, const Tensor& b) {
  const auto a_begin = reinterpret_cast<uintptr_t>(a.data);
  const auto b_begin = reinterpret_cast<uintptr_t>(b.data);
  return a.size() && b.size() && a_begin < b_begin + b.bytes() && b_begin < a_begin + a.bytes();
}

void check_overlaps(const Call& call, int index) {
  const Op& op = *call.op;
  const Output& output = op.outputs[index];
  const Tensor& tensor = call.out[index];
  const auto refuse = [&](const char* other) {
    std::string expected = "a buffer of its own";
    if (output.may_share >= 0) expected += text(" or that of ", op.inputs[output.may_share].name);
    reject(call, output.name, expected, text("one that overlaps ", other));
  };
  for (int i = 0; i < static_cast<int>(op.inputs.size()); ++i) {
    const bool shared = i == output.may_share && tensor.data == call.in[i].data;
    if (!shared && overlap(tensor, call.in[i])) refuse(op.inputs[i].name);
  }
  for (int i = 0; i < index; ++i) {
    if (overlap(tensor, call.out[i])) refuse(op.outputs[i].name);
  }
}

}  // namespace

void reject(const Call& call, const char* argument, const std::string& expected,
            const std::string& got) {
  fail(call.op->name, ": ", argument, ": expected ", expected, ", got ", got);
}

void check_attributes(const Call& call) {
  for (int i = 0; i < static_cast<int>(call.op->attributes.size()); ++i) {
    const auto& [info, range] = call.op->attributes[i];
    const double value = info.is_real ? call.real(i) : static_cast<double>(call.integer(i));
    const char* expected = nullptr;
    if (!std::isfinite(static_cast<float>(value))) expected = "a finite number";
    if (range == Range::kFlag && value != 0 && value != 1) expected = "0 or 1";
    if (range == Range::kNonNegative && value < 0) expected = "a value of at least 0";
    if (expected) {
      reject(call, info.name, expected, info.is_real ? text(value) : text(call.integer(i)));
    }
  }
  if (call.op->check_attributes) call.op->check_attributes(call);
}

void check_input_types(const Call& call) {
  for (size_t i = 0; i < call.op->inputs.size(); ++i) {
    const Input& input = call.op->inputs[i];
    const DType type = call.in[i].type;
    if (type == DType::kAbsent && input.presence == kOptional) continue;
    const std::string expected = unmet_type(input.accepts, type, call.in[0].type);
    if (!expected.empty()) reject(call, input.name, expected, type_name(type));
  }
}

void check_inputs(const Call& call) {
  check_input_types(call);
  for (size_t i = 0; i < call.op->inputs.size(); ++i) {
    check_extent(call, call.op->inputs[i].name, call.in[i].shape);
  }
  call.op->check_shapes(call);
}

void check_outputs(const Call& call) {
  const Op& op = *call.op;
  for (size_t i = 0; i < op.inputs.size(); ++i) check_address(call, op.inputs[i].name, call.in[i]);
  if (op.check_outputs) op.check_outputs(call);
  for (int i = 0; i < static_cast<int>(op.outputs.size()); ++i) {
    const Output& output = op.outputs[i];
    const Tensor& tensor = call.out[i];
    if (!tensor.present() && output.optional) continue;
    const DType type = output_type(output, call.in[0].type);
    if (tensor.type != type) reject(call, output.name, type_name(type), type_name(tensor.type));
    const std::vector<int64_t> dims = output_shape(output, call.in[0].shape);
    const Shape shape{dims.data(), static_cast<int>(dims.size())};
    if (!(tensor.shape == shape)) {
      reject(call, output.name, "shape " + shape.str(), tensor.shape.str());
    }
    check_address(call, output.name, tensor);
    check_overlaps(call, i);
  }
}

DType output_type(const Output& output, DType data) {
  if (output.type_rule == ARCTUNE_TYPE_DATA) return data;
  return output.type_rule == ARCTUNE_TYPE_INT64 ? DType::kInt64 : accumulator_of(data);
}

std::vector<int64_t> output_shape(const Output& output, Shape data) {
  switch (output.shape_rule) {
    case ARCTUNE_SHAPE_SAME:
      return {data.dims, data.dims + data.rank};
    case ARCTUNE_SHAPE_LEADING:
      return {data.dims, data.dims + data.rank - 1};
    case ARCTUNE_SHAPE_ROW_COUNT:
      return {data.rank == 1 ? data[0] : data.leading().size()};
    default:
      return {1};
  }
}

void expect_rank(const Call& call, int input, int rank) {
  const Tensor& tensor = call.in[input];
  if (!tensor.present() || tensor.shape.rank == rank) return;
  reject(call, call.op->inputs[input].name, text("rank ", rank), "shape " + tensor.shape.str());
}

void expect_min_rank(const Call& call, int input, int rank) {
  const Shape shape = call.in[input].shape;
  if (shape.rank >= rank) return;
  reject(call, call.op->inputs[input].name, text("rank ", rank, " or more"),
         text("rank ", shape.rank));
}

void expect_shape(const Call& call, int input, Shape shape) {
  if (call.in[input].shape == shape) return;
  reject(call, call.op->inputs[input].name, "shape " + shape.str(), call.in[input].shape.str());
}

void expect_same_shape(const Call& call, int input, int other) {
  if (!call.in[input].present() || call.in[input].shape == call.in[other].shape) return;
  reject(call, call.op->inputs[input].name,
         text("the shape of ", call.op->inputs[other].name, ", ", call.in[other].shape.str()),
         call.in[input].shape.str());
}

void expect_one_per_row(const Call& call, int input) {
  const Shape rows = call.in[0].shape.leading();
  const Shape shape = call.in[input].shape;
  if (shape == rows || (shape.rank > 0 && shape.last() == 1 && shape.leading() == rows)) return;
  reject(call, call.op->inputs[input].name,
         text("shape ", rows.str(), ", one value for each row of ", call.op->inputs[0].name),
         shape.str());
}

void expect_one_element(const Call& call, int input) {
  const Tensor& tensor = call.in[input];
  if (!tensor.present() || (tensor.shape.rank <= 1 && tensor.size() == 1)) return;
  reject(call, call.op->inputs[input].name, "one element, of shape [] or [1]", tensor.shape.str());
}

std::string out_of_range_message(const Op& op, int input, int64_t position, int64_t value,
                                 int64_t limit) {
  const std::string expected = limit == kHeldByOneRank ? "a class that exactly one rank holds"
                                                       : text("a value in [0, ", limit, ")");
  return text(op.name, ": ", op.inputs[input].name, "[", position, "] is out of range: expected ",
              expected, ", got ", value);
}

void expect_in_range(const Call& call, int input, int64_t limit, const int64_t* ignored) {
  const Indices values = call.in[input].indices();
  const int64_t count = call.in[input].size();
  for (int64_t i = 0; i < count; ++i) {
    const int64_t value = values[i];
    if ((value >= 0 && value < limit) || (ignored && value == *ignored)) continue;
    fail(out_of_range_message(*call.op, input, i, value, limit));
  }
}

}  // namespace arctune
