#include "cuda/context.cuh"
#include "ops/all_reduce/all_reduce.h"

namespace arctune::cuda {

void all_reduce(const Call& call, Context& context) {
  const AllReduceArgs args(call);
  if (args.ranks == 1) return context.copy(args.y, args.x);
  args.sum(Peers::kDevice, context.stream);
}

size_t all_reduce_workspace(const Call&) { return 0; }

}  // namespace arctune::cuda
