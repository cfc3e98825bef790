// Hopper's barriers in shared memory, which complete when an expected count of bytes has arrived.
#pragma once

#include <cstdint>

namespace arctune::cuda {

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

#if __CUDA_ARCH__ >= 900

// Each phase takes this many arrivals. barrier_expect is one, and names bytes that must come too.
__device__ inline void barrier_init(uint64_t* barrier, uint32_t arrivals = 1) {
  asm volatile(
      "mbarrier.init.shared::cta.b64 [%0], %1;"
      "fence.mbarrier_init.release.cluster;" ::"r"(shared_address(barrier)),
      "r"(arrivals)
      : "memory");
}

__device__ inline void barrier_arrive(uint64_t* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier))
               : "memory");
}

__device__ inline void barrier_expect(uint64_t* barrier, uint32_t bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
      "r"(bytes)
      : "memory");
}

__device__ inline void barrier_wait(uint64_t* barrier, uint32_t parity) {
  uint32_t done;
  do {
    asm volatile(
        "{ .reg .pred p;"
        "  mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
        "  selp.u32 %0, 1, 0, p; }"
        : "=r"(done)
        : "r"(shared_address(barrier)), "r"(parity)
        : "memory");
  } while (!done);
}

// Writes `value` at `slot` of another block of the cluster, and counts it on that block's barrier.
__device__ inline void send_to_block(uint32_t block, uint32_t* slot, uint32_t value,
                                     uint64_t* barrier) {
  asm volatile(
      "{ .reg .u32 slot, counter;"
      "  mapa.shared::cluster.u32 slot, %0, %2;"
      "  mapa.shared::cluster.u32 counter, %1, %2;"
      "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [slot], %3, [counter]; }" ::
          "r"(shared_address(slot)),
      "r"(shared_address(barrier)), "r"(block), "r"(value)
      : "memory");
}

// One thread calls this, and the bytes are counted on `barrier` as they arrive.
__device__ inline void bulk_load(void* to, const void* from, uint32_t bytes, uint64_t* barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(barrier))
      : "memory");
}

#endif

}  // namespace arctune::cuda
