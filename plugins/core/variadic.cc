// Spells out a variadic op's tensors, after which adapters treat it as any other op.
#include <deque>
#include <map>
#include <mutex>
#include <numeric>

#include "core/op.h"
#include "core/shape_parts.h"

namespace arctune {
namespace {

class Expansion {
 public:
  Expansion(const Op& declared, const Attributes& attributes) : op(declared) {
    op.inputs.clear();
    op.outputs.clear();
    for (const Input& input : declared.inputs) {
      if (!input.grouped) op.inputs.push_back(input);
    }
    std::vector<int> shared(op.inputs.size());
    std::iota(shared.begin(), shared.end(), 0);

    for (int64_t number = 0; number < attributes[op.group_attribute].integer; ++number) {
      TensorGroup group{shared, {}};
      const auto add = [&](auto& list, auto tensor) {
        if (tensor.only_if != kNone && !attributes[tensor.only_if].integer) return kNone;
        tensor.name = names_.emplace_back(text(tensor.name, '_', number)).c_str();
        if (tensor.types.like != kNone) tensor.types.like = group.inputs[tensor.types.like];
        list.push_back(tensor);
        return static_cast<int>(list.size()) - 1;
      };
      for (const Input& input : declared.inputs) {
        if (input.grouped) group.inputs.push_back(add(op.inputs, input));
      }
      for (Output output : declared.outputs) {
        if (output.may_share != kNone) output.may_share = group.inputs[output.may_share];
        for (ArctuneShapePart& part : output.shape) {
          if (reads_input(part)) part.source = group.inputs[part.source];
        }
        group.outputs.push_back(add(op.outputs, output));
      }
      op.groups.push_back(group);
    }
  }

  Op op;

 private:
  std::deque<std::string> names_;
};

}  // namespace

const Op& expanded(const Op& op, const Attributes& attributes) {
  if (!op.variadic()) return op;
  std::vector<int64_t> layout{attributes[op.group_attribute].integer};
  for (const Input& input : op.inputs) {
    if (input.only_if != kNone) layout.push_back(attributes[input.only_if].integer);
  }
  for (const Output& output : op.outputs) {
    if (output.only_if != kNone) layout.push_back(attributes[output.only_if].integer);
  }
  static std::mutex mutex;
  // Never freed: sessions and fault records point at their op.
  static auto& known = *new std::map<std::pair<const Op*, std::vector<int64_t>>, Expansion>;
  const std::lock_guard lock(mutex);
  return known.try_emplace({&op, layout}, op, attributes).first->second.op;
}

}  // namespace arctune
