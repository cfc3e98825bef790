// Wide rows: a block, or on Hopper a cluster of blocks, holds one in shared memory.
#pragma once

#include <cuda_pipeline.h>

#include <algorithm>

#include "cuda/row_segment.cuh"
#include "cuda/thresholds.h"

namespace arctune::cuda {

constexpr int kMaxStagedThreads = 512;

// Each thread reads back only the packs that it staged, so they need no barrier.
template <class Op>
__global__ void __launch_bounds__(kMaxStagedThreads)
    staged_rows_kernel(const __grid_constant__ Op op, Matrix matrix, unsigned cluster,
                       int block_packs) {
  extern __shared__ __align__(128) Pack staged[];  // [kInputs][block_packs]
  __shared__ ClusterExchange<typename Op::Statistic> exchange;
  __shared__ typename Op::Row state;
  __shared__ typename Op::Result shared_result;
  const int threads = blockDim.x;
  const int64_t row = blockIdx.x / cluster;
  const int part = blockIdx.x % cluster;
  Segment<Op> segment(op, matrix, row, kLinePacks, part * block_packs, block_packs);
  const int size = segment.size();

  await_earlier_work();
  int next = threadIdx.x;
#pragma unroll 4
  for (; next < segment.whole_packs(); next += threads) {
#pragma unroll
    for (int i = 0; i < Op::kInputs; ++i) {
      __pipeline_memcpy_async(&staged[i * block_packs + next], segment.address(i, next),
                              kPackBytes);
    }
  }
  __pipeline_commit();
#pragma unroll 1
  for (; next < size; next += threads) {
    const Packs<Op> packs = segment.load_by_element(next);
#pragma unroll
    for (int i = 0; i < Op::kInputs; ++i) staged[i * block_packs + next] = packs.of[i];
  }
  if (cluster > 1) exchange.open(cluster);
  segment.aim(op.target_of(row));
  if (threadIdx.x == 0) state = op.begin(row);  // in place, before any block of the row writes
  __pipeline_wait_prior(0);

  const auto read = [&](int pack) {
    Packs<Op> packs;
#pragma unroll
    for (int i = 0; i < Op::kInputs; ++i) packs.of[i] = staged[i * block_packs + pack];
    return packs;
  };
  // A logarithm of two packs at once takes the registers of a third resident block.
  constexpr int kGroup = Op::kInputs > 1 && Op::kMayOnlyReduce ? 1 : kGroupPacks<Op>;
  auto statistic = Op::Statistic::empty();
#pragma unroll 1
  for (int first = threadIdx.x; first < size; first += kGroup * threads) {
    Packs<Op> group[kGroup];
#pragma unroll
    for (int p = 0; p < kGroup; ++p)
      group[p] = read(first + p * threads < size ? first + p * threads : first);
    segment.template add<kGroup>(statistic, group, first, threads);
  }
  if (cluster > 1) exchange.await_peers();
  statistic = merge_block(statistic, op.rate);
  if (threadIdx.x < kWarp) {
    if (cluster > 1) statistic = exchange.merge(statistic, part, cluster, op.rate);
    if (threadIdx.x == 0) shared_result = op.finish(statistic, state, row, part == 0);
  }
  if (!op.out) return;
  __syncthreads();
  const auto result = shared_result;
#pragma unroll 2
  for (int pack = threadIdx.x; pack < size; pack += threads)
    segment.store(result, read(pack), pack);
  segment.store_target(result, threadIdx.x, threads);
}

// Returns false, and launches nothing, if a row does not fit.
template <class Op>
bool launch_staged_rows(const Op& op, const Matrix& matrix, int64_t packs, Context& context) {
  constexpr int kBytes = Op::kInputs * kPackBytes;
  const int64_t cluster = std::min({ceil_div(packs * kBytes, limits.block_row_bytes),
                                    limits.max_cluster, int64_t{context.device.max_cluster}});
  const int64_t block_packs = ceil_div(packs, cluster * kLinePacks) * kLinePacks;
  const int64_t bytes = block_packs * kBytes;
  if (bytes > std::min(limits.max_block_row_bytes, int64_t{context.device.shared_bytes}))
    return false;
  const int64_t warps = ceil_div(bytes, limits.staged_thread_bytes * kWarp);
  const unsigned threads = std::min<int64_t>(warps * kWarp, kMaxStagedThreads);
  context.launch_early(
      staged_rows_kernel<Op>,
      {matrix.rows * cluster, threads, static_cast<size_t>(bytes), static_cast<int>(cluster)}, op,
      matrix, cluster, block_packs);
  return true;
}

}  // namespace arctune::cuda
