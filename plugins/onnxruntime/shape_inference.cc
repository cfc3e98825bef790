#include "onnxruntime/shape_inference.h"

#include <algorithm>
#include <atomic>

#include "core/checks.h"
#include "core/shape_parts.h"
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

// A node's inputs, as evaluate_shape reads them.
struct Symbols {
  const Api& api;
  const InferContext* context;
  const Op& op;

  const TypeAndShape* info(int input) const {
    TypeAndShape* info = nullptr;  // owned by the context
    check(api, api.ShapeInferContext_GetInputTypeShape(context, input, &info));
    return info;
  }
  std::vector<Dim> dims(int input) const { return read_dims(api, info(input)); }
  const char* name(int input) const { return op.inputs[input].name; }
  Dim constant(int64_t number) const { return {number, ""}; }
  Dim times(const Dim& a, const Dim& b) const {
    int64_t product = 0;
    const bool known =
        a.value >= 0 && b.value >= 0 && !__builtin_mul_overflow(a.value, b.value, &product);
    return known ? constant(product) : unknown_dim();
  }
};

// Shapes depend on no reals, so those keep their defaults.
Attributes read_integers(const Api& api, const Op& op, const InferContext* context) {
  Attributes attributes{};
  for (size_t i = 0; i < op.attributes.size(); ++i) {
    const ArctuneAttributeInfo& info = op.attributes[i].info;
    attributes[i] = info.default_value;
    const OpAttribute* given = nullptr;
    size_t bytes = 0;
    if (!info.is_real &&
        succeeded(api, api.ShapeInferContext_GetAttribute(context, info.name, &given))) {
      check(api, api.ReadOpAttr(given, kIntegerAttribute, &attributes[i].integer, sizeof(int64_t),
                                &bytes));
    }
  }
  return attributes;
}

}  // namespace

bool can_infer_shapes(const Op& op, int release) {
  if (op.variadic()) return release >= kMissingOutputRelease;
  const auto is_optional = [](const Input& input) { return input.optional; };
  return release >= kSkippedInputRelease ||
         std::none_of(op.inputs.begin(), op.inputs.end(), is_optional);
}

void infer_shapes(const Api& api, const Op& op, int release, InferContext* context) {
  const Call call = call_of(op, read_integers(api, op, context));
  const Symbols inputs{api, context, *call.op};
  // An unknown rank looks like rank 0.
  const auto lacks_rank = [&](const ArctuneShapePart& part) {
    return reads_input(part) && inputs.dims(part.source).empty();
  };
  for (size_t i = 0; i < call.op->outputs.size(); ++i) {
    const Output& output = call.op->outputs[i];
    if (output.optional && release < kMissingOutputRelease) continue;
    if (std::any_of(output.shape.begin(), output.shape.end(), lacks_rank)) continue;
    const std::vector<Dim> result =
        evaluate_shape(op.name, output.shape_info(), call.attributes.data(), inputs);
    std::vector<int64_t> values;
    std::vector<const char*> symbols;
    for (const Dim& dim : result) {
      values.push_back(dim.value);
      symbols.push_back(dim.symbol.c_str());
    }
    TypeAndShape* info = nullptr;
    check(api, api.CreateTensorTypeAndShapeInfo(&info));
    const OwnedTypeAndShape owner(info, api.ReleaseTensorTypeAndShapeInfo);
    const int like = std::max(output.types.like, 0);
    const DType type = output_type(output, element_type(api, inputs.info(like)));
    check(api, api.SetTensorElementType(info, static_cast<int>(type)));
    check(api, api.SetDimensions(info, values.data(), values.size()));
    check(api, api.SetSymbolicDimensions(info, symbols.data(), symbols.size()));
    // Fails for a trailing optional output that the node does not have.
    succeeded(api, api.ShapeInferContext_SetOutputTypeShape(context, i, info));
  }
}

}  // namespace arctune::ort
