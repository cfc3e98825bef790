#include "core/describe.h"

#include <cstring>
#include <iomanip>
#include <map>
#include <mutex>

#include "cpu/backend.h"
#include "cuda/backend.h"

namespace arctune {
namespace {

int32_t type_rule(const Types& types) {
  if (types.like == 0) return types.widened ? ARCTUNE_TYPE_ACCUMULATOR : ARCTUNE_TYPE_DATA;
  return types.listed == std::vector{DType::kInt64} ? ARCTUNE_TYPE_INT64 : ARCTUNE_TYPE_OTHER;
}

int32_t shape_rule(const std::vector<ArctuneShapePart>& shape) {
  constexpr ArctuneShapePart kRules[] = {{ARCTUNE_PART_AXES, 0, 0, ARCTUNE_ALL_AXES},
                                         {ARCTUNE_PART_AXES, 0, 0, -1},
                                         {ARCTUNE_PART_ROWS, 0, 0, 0},
                                         {ARCTUNE_PART_CONSTANT, 1, 0, 0}};
  for (int32_t rule = 0; shape.size() == 1 && rule < ARCTUNE_SHAPE_OTHER; ++rule) {
    if (std::memcmp(&shape[0], &kRules[rule], sizeof shape[0]) == 0) return rule;
  }
  return ARCTUNE_SHAPE_OTHER;
}

struct PublicOp {
  explicit PublicOp(const Op& op) {
    for (const Input& input : op.inputs) inputs.push_back({input.name, input.optional});
    for (const Output& output : op.outputs) {
      outputs.push_back({output.name, output.optional, type_rule(output.types),
                         shape_rule(output.shape), output.may_share});
      shapes.push_back(output.shape_info());
    }
    for (const Attribute& attribute : op.attributes) attributes.push_back(attribute.info);
    info = {op.name,
            static_cast<int32_t>(inputs.size()),
            static_cast<int32_t>(outputs.size()),
            static_cast<int32_t>(attributes.size()),
            op.updates_state,
            inputs.data(),
            outputs.data(),
            attributes.data(),
            shapes.data(),
            op.group_attribute};
  }

  std::vector<ArctuneInputInfo> inputs;
  std::vector<ArctuneOutputInfo> outputs;
  std::vector<ArctuneAttributeInfo> attributes;
  std::vector<ArctuneShapeInfo> shapes;
  ArctuneOpInfo info;
};

// Every string here is an identifier of ours, so none needs escaping.
std::string quote(const std::string& name) { return '"' + name + '"'; }

const char* boolean(bool value) { return value ? "true" : "false"; }

template <class Items, class Format>
std::string joined(const Items& items, Format format) {
  std::string result;
  for (const auto& item : items) result += (result.empty() ? "" : ", ") + format(item);
  return result;
}

std::string input_json(const Input& input) {
  return text(R"({"name": )", quote(input.name), R"(, "optional": )", boolean(input.optional), "}");
}

std::string output_json(const Output& output) {
  return text(R"({"name": )", quote(output.name), R"(, "optional": )", boolean(output.optional),
              R"(, "shape_rule": )", shape_rule(output.shape), R"(, "may_share": )",
              output.may_share, "}");
}

std::string attribute_json(const Attribute& attribute) {
  const auto& [name, is_real, value] = attribute.info;
  return text(R"({"name": )", quote(name), R"(, "is_real": )", boolean(is_real), R"(, "default": )",
              is_real ? text(std::setprecision(17), value.real) : text(value.integer), "}");
}

std::string op_json(const Op& op) {
  return text(R"({"name": )", quote(op.name), R"(, "updates_state": )", boolean(op.updates_state),
              R"(, "inputs": [)", joined(op.inputs, input_json), R"(], "outputs": [)",
              joined(op.outputs, output_json), R"(], "attributes": [)",
              joined(op.attributes, attribute_json), "]}");
}

std::string threshold_json(const Threshold& threshold) {
  return text(quote(threshold.name), ": ", *threshold.value);
}

}  // namespace

std::vector<Threshold> all_thresholds() {
  std::vector<Threshold> all = cpu::thresholds();
  for (const Threshold& threshold : cuda::thresholds()) all.push_back(threshold);
  return all;
}

const ArctuneOpInfo& info_of(const Op& op) {
  static std::mutex mutex;
  static auto& known = *new std::map<const Op*, PublicOp>;
  const std::lock_guard lock(mutex);
  return known.try_emplace(&op, op).first->second.info;
}

std::string describe() {
  return text(R"({"ops": [)", joined(op_table(), op_json), R"(], "isas": [)",
              joined(cpu::available_isas(), quote), R"(], "isa": )", quote(cpu::selected_isa()),
              R"(, "cuda_architectures": [)", joined(cuda::architectures(), text<int>),
              R"(], "thresholds": {)", joined(all_thresholds(), threshold_json), "}}");
}

}  // namespace arctune
