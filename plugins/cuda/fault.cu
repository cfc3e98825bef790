#include "core/checks.h"
#include "cuda/context.cuh"

namespace arctune::cuda {

Fault* new_fault_record() {
  Fault* fault = nullptr;
  check(cudaHostAlloc(&fault, sizeof(Fault), cudaHostAllocMapped | cudaHostAllocPortable),
        "allocating the fault record");
  *fault = {};
  return fault;
}

std::string take_message(Fault* fault) {
  if (!fault || __atomic_load_n(&fault->state, __ATOMIC_ACQUIRE) != Fault::kReady) return {};
  const Fault seen = *fault;
  __atomic_store_n(&fault->state, int{Fault::kEmpty}, __ATOMIC_RELEASE);
  return out_of_range_message(*seen.op, seen.input, seen.position, seen.value, seen.limit);
}

}  // namespace arctune::cuda
