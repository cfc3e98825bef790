#include "core/checks.h"

#include <algorithm>
#include <cmath>

#include "core/shape_parts.h"

namespace arctune {
namespace {

template <class Items, class Item>
bool contains(const Items& items, const Item& item) {
  return std::find(items.begin(), items.end(), item) != items.end();
}

DType followed_type(const Types& types, DType like) {
  return types.widened ? accumulator_of(like) : like;
}

void check_input_type(const Call& call, const Input& input, DType type) {
  const bool follows = input.types.like != kNone;
  const DType followed = followed_type(input.types, call.in[input.types.like].type);
  if ((follows && type == followed) || contains(input.types.listed, type)) return;
  std::vector<DType> accepted = input.types.listed;
  if (follows) accepted.insert(accepted.begin(), followed);
  std::string expected = type_name(accepted[0]);
  for (size_t i = 1; i < accepted.size(); ++i) {
    expected += (i + 1 < accepted.size() ? ", " : " or ") + type_name(accepted[i]);
  }
  reject(call, input.name, expected, type_name(type));
}

void check_attribute(const Call& call, int index) {
  const auto& [info, expected, least, most, choices] = call.op->attributes[index];
  if (info.is_real) {
    const double value = call.real(index);
    if (!std::isfinite(static_cast<float>(value))) {
      reject(call, info.name, "a finite number", text(value));
    }
    if ((least != INT64_MIN && value < least) || (most != INT64_MAX && value > most)) {
      reject(call, info.name, expected, text(value));
    }
    return;
  }
  const int64_t value = call.integer(index);
  if (value < least || value > most || !(choices.empty() || contains(choices, value))) {
    reject(call, info.name, expected, text(value));
  }
}

struct Numbers {
  const Call& call;

  std::vector<int64_t> dims(int input) const {
    const Shape shape = call.in[input].shape;
    return {shape.dims, shape.dims + shape.rank};
  }
  const char* name(int input) const { return call.op->inputs[input].name; }
  int64_t constant(int64_t number) const { return number; }
  int64_t times(int64_t a, int64_t b) const { return a * b; }
};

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

// The bytes of an input or an output.
struct Span {
  uintptr_t begin, end;
  bool is_output;
  int position;
};

// `a` is an output, and `b` an input or an earlier output.
void check_overlap(const Call& call, const Span& a, const Span& b) {
  const Op& op = *call.op;
  const Output& output = op.outputs[a.position];
  if (!b.is_output && b.position == output.may_share && a.begin == b.begin) return;
  std::string expected = "a buffer of its own";
  if (output.may_share != kNone) expected += text(" or that of ", op.inputs[output.may_share].name);
  const char* other = b.is_output ? op.outputs[b.position].name : op.inputs[b.position].name;
  reject(call, output.name, expected, text("one that overlaps ", other));
}

// In order of address, since a variadic op may have too many tensors to try every pair.
void check_overlaps(const Call& call) {
  std::vector<Span> spans;
  spans.reserve(call.op->inputs.size() + call.op->outputs.size());
  for (const bool is_output : {false, true}) {
    int position = 0;
    for (const Tensor& tensor : is_output ? call.out : call.in) {
      const auto begin = reinterpret_cast<uintptr_t>(tensor.data);
      if (tensor.size()) spans.push_back({begin, begin + tensor.bytes(), is_output, position});
      ++position;
    }
  }
  const auto listed = [](const Span& span) { return std::pair(span.is_output, span.position); };
  std::sort(spans.begin(), spans.end(), [&](const Span& a, const Span& b) {
    return std::pair(a.begin, listed(a)) < std::pair(b.begin, listed(b));
  });
  for (auto a = spans.begin(); a != spans.end(); ++a) {
    for (auto b = a + 1; b != spans.end() && b->begin < a->end; ++b) {
      const auto [earlier, later] = listed(*a) < listed(*b) ? std::pair(a, b) : std::pair(b, a);
      if (later->is_output) check_overlap(call, *later, *earlier);
    }
  }
}

}  // namespace

void reject(const Call& call, const char* argument, const std::string& expected,
            const std::string& got) {
  fail(call.op->name, ": ", argument, ": expected ", expected, ", got ", got);
}

Call call_of(const Op& op, const Attributes& attributes) {
  Call call{&op, {}, {}, attributes};
  for (int i = 0; i < static_cast<int>(op.attributes.size()); ++i) check_attribute(call, i);
  if (op.check_attributes) op.check_attributes(call);
  call.op = &expanded(op, attributes);
  return call;
}

void check_input_types(const Call& call, size_t count) {
  for (size_t i = 0; i < std::min(count, call.op->inputs.size()); ++i) {
    const Input& input = call.op->inputs[i];
    if (call.in[i].present() || !input.optional) check_input_type(call, input, call.in[i].type);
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
  for (int i = 0; i < static_cast<int>(op.outputs.size()); ++i) {
    const Output& output = op.outputs[i];
    const Tensor& tensor = call.out[i];
    if (!tensor.present() && output.optional) continue;
    if (output.optional && output.may_share != kNone && !call.in[output.may_share].present()) {
      reject(call, op.inputs[output.may_share].name,
             text("a tensor, since ", output.name, " is asked for"), "nothing");
    }
    const DType type = output_type(call, output);
    if (tensor.type != type) reject(call, output.name, type_name(type), type_name(tensor.type));
    const std::vector<int64_t> dims = output_shape(call, output);
    const Shape shape{dims.data(), static_cast<int>(dims.size())};
    if (!(tensor.shape == shape)) {
      reject(call, output.name, "shape " + shape.str(), tensor.shape.str());
    }
    check_address(call, output.name, tensor);
  }
  check_overlaps(call);
}

DType output_type(const Output& output, DType like) {
  return output.types.like == kNone ? output.types.listed[0] : followed_type(output.types, like);
}

DType output_type(const Call& call, const Output& output) {
  return output_type(output, call.in[output.types.like].type);
}

std::vector<int64_t> output_shape(const Call& call, const Output& output) {
  return evaluate_shape(call.op->name, output.shape_info(), call.attributes.data(), Numbers{call});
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

void expect_rows_of(const Call& call, int table, int rows, int values) {
  expect_min_rank(call, table, 1);
  expect_rank(call, rows, 1);
  const Shape whole = call.in[table].shape;
  std::vector<int64_t> dims(whole.dims, whole.dims + whole.rank);
  dims[0] = call.in[rows].shape[0];
  expect_shape(call, values, {dims.data(), whole.rank});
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
