#include "onnxruntime/shape_inference.h"

#include <algorithm>
#include <atomic>

#include "core/checks.h"
#include "onnxruntime/type_and_shape.h"

namespace arctune::ort {
namespace {

// The first releases whose inference survives an input named "", and an output that a node lacks.
// Nothing tells us which tensors a node has, so older ones go without those shapes.
constexpr int kSkippedInputRelease = 24;
constexpr int kMissingOutputRelease = 28;

struct Dim {
  int64_t value;  // negative where only the symbol is known
  std::string symbol;
};

// A dimension with neither value nor symbol would be stored as the value -1. Equal symbols mean
// equal sizes to the memory planner, so each gets its own.
Dim unknown_dim() {
  static std::atomic<uint64_t> count{0};
  return {-1, text("arctune_dim_", count++)};
}

std::vector<Dim> read_dims(const Api& api, const TypeAndShape* info) {
  const std::vector<int64_t> values = dimensions(api, info);
  std::vector<const char*> symbols(values.size(), "");
  check(api, api.GetSymbolicDimensions(info, symbols.data(), symbols.size()));
  std::vector<Dim> dims;
  for (size_t i = 0; i < values.size(); ++i) {
    dims.push_back(values[i] < 0 && !*symbols[i] ? unknown_dim() : Dim{values[i], symbols[i]});
  }
  return dims;
}

Dim row_count(const std::vector<Dim>& dims) {
  if (dims.size() <= 2) return dims[0];
  int64_t product = 1;
  for (size_t i = 0; i + 1 < dims.size(); ++i) {
    if (dims[i].value < 0 || __builtin_mul_overflow(product, dims[i].value, &product)) {
      return unknown_dim();
    }
  }
  return {product, ""};
}

std::vector<Dim> output_dims(const Output& output, const std::vector<Dim>& dims) {
  switch (output.shape_rule) {
    case ARCTUNE_SHAPE_SAME:
      return dims;
    case ARCTUNE_SHAPE_LEADING:
      return {dims.begin(), dims.end() - 1};
    case ARCTUNE_SHAPE_ROW_COUNT:
      return {row_count(dims)};
    default:
      return {{1, ""}};
  }
}

}  // namespace

bool can_infer_shapes(const Op& op, int release) {
  const auto is_optional = [](const Input& input) { return input.presence == kOptional; };
  return release >= kSkippedInputRelease ||
         std::none_of(op.inputs.begin(), op.inputs.end(), is_optional);
}

void infer_shapes(const Api& api, const Op& op, int release, InferContext* context) {
  TypeAndShape* input = nullptr;  // owned by the context
  check(api, api.ShapeInferContext_GetInputTypeShape(context, 0, &input));
  const std::vector<Dim> dims = read_dims(api, input);
  for (size_t i = 0; i < op.outputs.size(); ++i) {
    const Output& output = op.outputs[i];
    if (output.optional && release < kMissingOutputRelease) continue;
    // An unknown rank looks like rank 0.
    if (dims.empty() && output.shape_rule != ARCTUNE_SHAPE_ONE) continue;
    const std::vector<Dim> result = output_dims(output, dims);
    std::vector<int64_t> values;
    std::vector<const char*> symbols;
    for (const Dim& dim : result) {
      values.push_back(dim.value);
      symbols.push_back(dim.symbol.c_str());
    }
    TypeAndShape* info = nullptr;
    check(api, api.CreateTensorTypeAndShapeInfo(&info));
    const OwnedTypeAndShape owner(info, api.ReleaseTensorTypeAndShapeInfo);
    const DType type = output_type(output, element_type(api, input));
    check(api, api.SetTensorElementType(info, static_cast<int>(type)));
    check(api, api.SetDimensions(info, values.data(), values.size()));
    check(api, api.SetSymbolicDimensions(info, symbols.data(), symbols.size()));
    // Fails for a trailing optional output that the node does not have.
    succeeded(api, api.ShapeInferContext_SetOutputTypeShape(context, i, info));
  }
}

}  // namespace arctune::ort
