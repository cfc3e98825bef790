#include "core/checks.h"
#include "ops/all_reduce/all_reduce.h"

namespace arctune {

Implementation all_reduce_op() {
  return {[](const Call& call) { expect_min_rank(call, 0, 1); }, cpu::all_reduce,
          ARCTUNE_CUDA_KERNEL(all_reduce),
          [](const Call& call) { check_rank_count(call, AllReduceArgs(call).ranks); }};
}

}  // namespace arctune
