#include "cpu/parallel.h"
#include "ops/all_reduce/all_reduce.h"

namespace arctune::cpu {

void all_reduce(const Call& call, const Context& context) {
  const AllReduceArgs args(call);
  if (args.ranks == 1) return parallel_copy(context, args.y.data, args.x.data, args.x.bytes());
  args.sum(Peers::kHost, nullptr);
}

}  // namespace arctune::cpu
