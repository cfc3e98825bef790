// What a row is reduced to, and the reductions over lanes, blocks and clusters, each in a fixed
// order. `rate` is MaxAndSum's; Sum takes it only to share an interface.
#pragma once

#include "cuda/barrier.cuh"
#include "cuda/context.cuh"
#include "cuda/math.cuh"
#include "cuda/pack.cuh"

namespace arctune::cuda {

// Combines the values of each aligned group of `lanes` lanes, a power of two.
template <class A, class Combine>
__device__ A across_lanes(A value, int lanes, Combine combine) {
#pragma unroll
  for (int step = 1; step < kWarp; step *= 2) {
    if (step >= lanes) break;
    value = combine(value, __shfl_xor_sync(kAllLanes, value, step));
  }
  return value;
}

template <class A>
__device__ A lane_sum(A value, int lanes = kWarp) {
  return across_lanes(value, lanes, [](A a, A b) { return a + b; });
}

template <class A>
__device__ A lane_max(A value, int lanes = kWarp) {
  return across_lanes(value, lanes, [](A a, A b) { return fmax(a, b); });
}

template <class A>
struct Sum {
  A sum;

  static __device__ Sum empty() { return {0}; }
  static __device__ A neutral() { return 0; }  // an input value that adds nothing

  template <int kSize>
  __device__ void add(const Array<A, kSize>& values) {
    A total = values.at[0];
#pragma unroll
    for (int i = 1; i < kSize; ++i) total += values.at[i];
    sum += total;
  }

  __device__ void merge(Sum other, A) { sum += other.sum; }
  __device__ void merge_lanes(int lanes, A) { sum = lane_sum(sum, lanes); }
};

// sum = sum(2^(rate * (x - max))), for rate > 0. The maximum starts finite, so that a run of -inf
// adds 0 and not NaN.
template <class A>
struct MaxAndSum {
  A max, sum;

  static __device__ MaxAndSum empty() { return {kLowest<A>, 0}; }
  static __device__ A neutral() { return -INFINITY; }

  template <int kSize>
  __device__ void add(const Array<A, kSize>& values, A rate) {
    A top = max;
#pragma unroll
    for (int i = 0; i < kSize; ++i) top = fmax(top, values.at[i]);
    raise_to(top, rate);
#pragma unroll
    for (int i = 0; i < kSize; ++i) sum += fast_exp2((values.at[i] - top) * rate);
  }

  __device__ void merge(MaxAndSum other, A rate) {
    raise_to(fmax(max, other.max), rate);
    sum += other.sum * fast_exp2((other.max - max) * rate);
  }

  __device__ void merge_lanes(int lanes, A rate) {
    raise_to(lane_max(max, lanes), rate);
    sum = lane_sum(sum, lanes);
  }

  __device__ void raise_to(A top, A rate) {
    sum *= fast_exp2((max - top) * rate);
    max = top;
  }
};

template <class Statistic, class A>
__device__ Statistic merge_slots(const Statistic* slots, int count, A rate) {
  Statistic statistic = threadIdx.x < count ? slots[threadIdx.x] : Statistic::empty();
  statistic.merge_lanes(kWarp, rate);
  return statistic;
}

// Leaves the block's statistic in its first warp. Once for each kernel: the slots are not cleared.
template <class Statistic, class A>
__device__ Statistic merge_block(Statistic statistic, A rate) {
  __shared__ Statistic slots[kWarp];
  statistic.merge_lanes(kWarp, rate);
  if (threadIdx.x % kWarp == 0) slots[threadIdx.x / kWarp] = statistic;
  __syncthreads();
  return threadIdx.x < kWarp ? merge_slots(slots, blockDim.x / kWarp, rate) : statistic;
}

// Each block of a cluster sends its statistic to all the others and waits for theirs. A cluster
// barrier would do, but its fence waits for every store in flight on the multiprocessor.
template <class Statistic>
struct ClusterExchange {
  uint64_t barrier;
  Statistic slots[16];

#if __CUDA_ARCH__ >= 900
  // All threads call `open`, and `await_peers` some time later.
  __device__ void open(int blocks) {
    if (threadIdx.x == 0) {
      barrier_init(&barrier);
      barrier_expect(&barrier, blocks * sizeof(Statistic));
    }
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  }

  __device__ void await_peers() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

  // The first warp calls this.
  template <class A>
  __device__ Statistic merge(Statistic statistic, int rank, int blocks, A rate) {
    constexpr int kWords = sizeof(Statistic) / 4;
    const auto words = bit_cast<Array<uint32_t, kWords>>(statistic);
    if (threadIdx.x < blocks) {
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        send_to_block(threadIdx.x, reinterpret_cast<uint32_t*>(&slots[rank]) + i, words.at[i],
                      &barrier);
      }
    }
    barrier_wait(&barrier, 0);
    return merge_slots(slots, blocks, rate);
  }
#else
  __device__ void open(int) {}
  __device__ void await_peers() {}
  template <class A>
  __device__ Statistic merge(Statistic statistic, int, int, A) {
    return statistic;
  }
#endif
};

}  // namespace arctune::cuda
