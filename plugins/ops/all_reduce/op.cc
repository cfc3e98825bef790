#include "core/checks.h"
#include "ops/all_reduce/all_reduce.h"

namespace arctune {

Op all_reduce_op() {
  return {"AllReduce",
          {{"X", Accepts::kFloat32}},
          {{"Y", kRequired, ARCTUNE_TYPE_DATA, ARCTUNE_SHAPE_SAME, 0}},
          {integer_attribute("nranks", 1), integer_attribute("ring_id", 0, Range::kNonNegative)},
          [](const Call& call) { expect_min_rank(call, 0, 1); },
          cpu::all_reduce,
          ARCTUNE_CUDA_KERNEL(all_reduce),
          [](const Call& call) { check_rank_count(call, AllReduceArgs(call).ranks); }};
}

}  // namespace arctune
