#include "core/describe.h"

#include <iomanip>

#include "core/op.h"
#include "cpu/backend.h"
#include "cuda/backend.h"

namespace arctune {
namespace {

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
  return text(R"({"name": )", quote(input.name), R"(, "optional": )", boolean(input.presence), "}");
}

std::string output_json(const Output& output) {
  return text(R"({"name": )", quote(output.name), R"(, "optional": )", boolean(output.optional),
              R"(, "shape_rule": )", output.shape_rule, R"(, "may_share": )", output.may_share,
              "}");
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

std::string describe() {
  return text(R"({"ops": [)", joined(op_table(), op_json), R"(], "isas": [)",
              joined(cpu::available_isas(), quote), R"(], "isa": )", quote(cpu::selected_isa()),
              R"(, "cuda_architectures": [)", joined(cuda::architectures(), text<int>),
              R"(], "thresholds": {)", joined(all_thresholds(), threshold_json), "}}");
}

}  // namespace arctune
