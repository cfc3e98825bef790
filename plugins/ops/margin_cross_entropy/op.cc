#include "core/checks.h"
#include "ops/margin_cross_entropy/margin_cross_entropy.h"

namespace arctune {
namespace {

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

Implementation margin_cross_entropy_op() {
  return {check_shapes, run_on_cpu, ARCTUNE_CUDA_KERNEL(margin_cross_entropy), check_shard};
}

Implementation margin_cross_entropy_grad_op() { return margin_cross_entropy_op(); }

}  // namespace arctune
