// What a row is reduced to, and the reductions over lanes, blocks and clusters. All run in a fixed
// order and leave the result in every thread.
#pragma once

#include <cooperative_groups.h>

#include "cuda/context.cuh"
#include "cuda/math.cuh"
#include "cuda/pack.cuh"

namespace arctune::cuda {

// Sets the values whose bit is in `mask`.
template <class A, int kSize>
__device__ void overwrite(Array<A, kSize>& values, unsigned mask, A value) {
  if (!mask) return;
#pragma unroll
  for (int i = 0; i < kSize; ++i) values.at[i] = mask >> i & 1 ? value : values.at[i];
}

template <class A>
struct Sum {
  A sum;

  static __device__ Sum empty() { return {0}; }

  template <int kSize>
  __device__ void add(Array<A, kSize> values, unsigned skipped) {
    overwrite(values, skipped, A(0));
    A total = values.at[0];
#pragma unroll
    for (int i = 1; i < kSize; ++i) total += values.at[i];
    sum += total;
  }

  __device__ void merge(Sum other) { sum += other.sum; }

  __device__ void across_lanes(int lanes) {
    for (int step = lanes / 2; step; step /= 2) sum += __shfl_xor_sync(kAllLanes, sum, step);
  }
};

// sum = sum(exp(x - max)). The maximum starts finite, so that a run of -inf adds 0 and not NaN.
template <class A>
struct MaxAndSum {
  A max, sum;

  static __device__ MaxAndSum empty() { return {kLowest<A>, 0}; }

  template <int kSize>
  __device__ void add(Array<A, kSize> values, unsigned skipped) {
    overwrite(values, skipped, A(-INFINITY));
    A top = max;
#pragma unroll
    for (int i = 0; i < kSize; ++i) top = fmax(top, values.at[i]);
    raise_to(top);
#pragma unroll
    for (int i = 0; i < kSize; ++i) sum += fast_exp(values.at[i] - top);
  }

  __device__ void merge(MaxAndSum other) {
    raise_to(fmax(max, other.max));
    sum += other.sum * fast_exp(other.max - max);
  }

  __device__ void across_lanes(int lanes) {
    A top = max;
    for (int step = lanes / 2; step; step /= 2) {
      top = fmax(top, __shfl_xor_sync(kAllLanes, top, step));
    }
    raise_to(top);
    for (int step = lanes / 2; step; step /= 2) sum += __shfl_xor_sync(kAllLanes, sum, step);
  }

  __device__ void raise_to(A top) {
    sum = rounded_product(sum, fast_exp(max - top));
    max = top;
  }
};

template <class Statistic>
__device__ Statistic across_slots(const Statistic* slots, int count) {
  const int lane = threadIdx.x % kWarp;
  Statistic statistic = lane < count ? slots[lane] : Statistic::empty();
  statistic.across_lanes(kWarp);
  return statistic;
}

// Once for each kernel: the slots are not cleared for another use.
template <class Statistic>
__device__ Statistic across_block(Statistic statistic) {
  __shared__ Statistic slots[kWarp];
  statistic.across_lanes(kWarp);
  if (threadIdx.x % kWarp == 0) slots[threadIdx.x / kWarp] = statistic;
  __syncthreads();
  return across_slots(slots, blockDim.x / kWarp);
}

// Tells the cluster that this block's shared memory exists. Comes before across_cluster.
__device__ inline void announce_block() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.relaxed;");
#endif
}

// Each block writes to all the others, so that none is read after it may have exited.
template <class Statistic>
__device__ Statistic across_cluster(Statistic statistic, int blocks) {
#if __CUDA_ARCH__ >= 900
  __shared__ Statistic slots[kWarp];
  const auto cluster = cooperative_groups::this_cluster();
  asm volatile("barrier.cluster.wait;" ::: "memory");
  if (threadIdx.x < blocks) {
    cluster.map_shared_rank(slots, threadIdx.x)[cluster.block_rank()] = statistic;
  }
  cluster.sync();
  statistic = across_slots(slots, blocks);
#endif
  return statistic;
}

}  // namespace arctune::cuda
