#include "core/checks.h"
#include "ops/margin_cross_entropy/margin_cross_entropy.h"

namespace arctune {
namespace {

// In the order of MarginArgs' enumeration.
std::vector<Attribute> attributes() {
  std::vector<Attribute> list = margin_attributes();
  Shard::add_attributes(list);
  return list;
}

void check_shard(const Call& call) { Shard::check(call, MarginArgs::kRank); }

void run_on_cpu(const Call& call, const cpu::Context& context) {
  if (MarginArgs(call).shard.active()) return cpu::sharded_margin_cross_entropy(call, context);
  cpu::margin_cross_entropy(call, context);
}

void check_shapes(const Call& call) {
  expect_min_rank(call, 0, 1);
  expect_one_per_row(call, 1);
  if (call.in[2].present()) expect_one_per_row(call, 2);
}

}  // namespace

std::vector<Attribute> margin_attributes() {
  return {real_attribute("margin1", 1), real_attribute("margin2", 0.5),
          real_attribute("margin3", 0), real_attribute("scale", 64),
          integer_attribute("ignore_index", -100)};
}

Op margin_cross_entropy_op() {
  return {"MarginCrossEntropy",
          {{"Logits", Accepts::kFloat}, {"Label", Accepts::kIndex}},
          {{"Loss", kRequired, ARCTUNE_TYPE_ACCUMULATOR, ARCTUNE_SHAPE_LEADING, -1},
           {"Softmax", kOptional, ARCTUNE_TYPE_DATA, ARCTUNE_SHAPE_SAME, 0}},
          attributes(),
          check_shapes,
          run_on_cpu,
          ARCTUNE_CUDA_KERNEL(margin_cross_entropy),
          check_shard};
}

Op margin_cross_entropy_grad_op() {
  Op op = margin_cross_entropy_op();
  op.name = "MarginCrossEntropyGrad";
  op.inputs.push_back({"dLoss", Accepts::kAccumulator});
  op.outputs = {{"dLogits", kRequired, ARCTUNE_TYPE_DATA, ARCTUNE_SHAPE_SAME, 0},
                {"Loss", kOptional, ARCTUNE_TYPE_ACCUMULATOR, ARCTUNE_SHAPE_LEADING, -1}};
  op.attributes.push_back(integer_attribute("detach_margin", 0, Range::kFlag));
  return op;
}

}  // namespace arctune
