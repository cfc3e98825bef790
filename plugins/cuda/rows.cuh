// The one row reduction, in three regimes. Each reads a row from device memory once:
//   warp    1 to 32 lanes hold the row in registers
//   staged  a block, or a cluster of blocks, holds it in shared memory
//   split   many blocks reduce it, and later blocks read it again from L2 to write it
#pragma once

#include <cuda_pipeline.h>

#include <algorithm>

#include "cuda/row_segment.cuh"
#include "cuda/thresholds.h"

namespace arctune::cuda {

// Wide rows start from a 128-byte line, so that no warp's access straddles two.
constexpr int kLinePacks = 8;
constexpr int kMaxStagedThreads = 1024;
constexpr int kSplitThreadPacks = 8;  // of all inputs together
constexpr int kSplitChunkBytes = kBlock * kSplitThreadPacks * kPackBytes;

template <class Op, int kThreadPacks>
__global__ void __launch_bounds__(kBlock)
    warp_rows_kernel(const __grid_constant__ Op op, Matrix matrix, int log2_lanes) {
  const int lanes = 1 << log2_lanes;
  const int lane = threadIdx.x & (lanes - 1);
  const int64_t row = thread_index() >> log2_lanes;
  Segment<Op> segment(op, matrix, row, 1, 0, lanes * kThreadPacks);
  HeldPacks<Op, kThreadPacks> packs{lane, lanes};
  packs.load(segment);
  const auto state = op.begin(min(row, matrix.rows - 1));
  segment.aim(state);
  auto statistic = packs.reduce(segment);
  statistic.across_lanes(lanes);
  __syncwarp();  // in place, `begin` must have read before any lane writes
  const auto result = op.finish(statistic, state, row, lane == 0 && row < matrix.rows);
  if (op.out) packs.store(segment, result);
}

// Each thread reads back only the packs that it staged, so they need no barrier.
template <class Op>
__global__ void __launch_bounds__(kMaxStagedThreads)
    staged_rows_kernel(const __grid_constant__ Op op, Matrix matrix, int cluster, int block_packs) {
  extern __shared__ Pack staged[];  // [kInputs][block_packs]
  if (cluster > 1) announce_block();
  const int64_t row = blockIdx.x / cluster;
  const int part = blockIdx.x % cluster;
  Segment<Op> segment(op, matrix, row, kLinePacks, part * block_packs, block_packs);
  const int size = segment.size();
  for (int pack = threadIdx.x; pack < size; pack += blockDim.x) {
    if (segment.loads_whole(pack)) {
#pragma unroll
      for (int i = 0; i < Op::kInputs; ++i) {
        __pipeline_memcpy_async(&staged[i * block_packs + pack], segment.address(i, pack),
                                kPackBytes);
      }
    } else {
      const Packs<Op> packs = segment.load(pack);
#pragma unroll
      for (int i = 0; i < Op::kInputs; ++i) staged[i * block_packs + pack] = packs.of[i];
    }
  }
  __pipeline_commit();
  const auto state = op.begin(row);
  segment.aim(state);
  __pipeline_wait_prior(0);

  const auto read = [&](int pack) {
    Packs<Op> packs;
#pragma unroll
    for (int i = 0; i < Op::kInputs; ++i) packs.of[i] = staged[i * block_packs + pack];
    return packs;
  };
  auto statistic = Op::Statistic::empty();
#pragma unroll 2
  for (int pack = threadIdx.x; pack < size; pack += blockDim.x) {
    segment.add(statistic, read(pack), pack);
  }
  statistic = across_block(statistic);
  if (cluster > 1) statistic = across_cluster(statistic, cluster);
  const auto result = op.finish(statistic, state, row, part == 0 && threadIdx.x == 0);
  if (!op.out) return;
#pragma unroll 2
  for (int pack = threadIdx.x; pack < size; pack += blockDim.x) {
    segment.store(result, read(pack), pack);
  }
}

template <class Op>
struct SplitRows {
  unsigned chunks;                   // of one row
  unsigned lag;                      // at least `chunks`
  unsigned* arrivals;                // [rows]: one for each chunk, then one for the result
  typename Op::Statistic* partials;  // [rows][chunks]
  typename Op::Result* results;      // [rows]
};

__device__ inline unsigned arrive(unsigned* counter) {
  unsigned before;
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;"
               : "=r"(before)
               : "l"(counter)
               : "memory");
  return before;
}

__device__ inline void await(const unsigned* counter, unsigned expected) {
  unsigned seen;
  do {
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
  } while (seen != expected);
}

// One warp hands in a chunk's statistic. The last to do so merges all of them, in order.
template <class Op>
__device__ void hand_in(const Op& op, const SplitRows<Op>& split, const typename Op::Row& state,
                        int64_t row, typename Op::Statistic statistic) {
  unsigned before = 0;
  if (threadIdx.x == 0) {
    split.partials[blockIdx.x] = statistic;
    before = arrive(&split.arrivals[row]);
  }
  if (__shfl_sync(kAllLanes, before, 0) != split.chunks - 1) return;
  __syncwarp();
  statistic = Op::Statistic::empty();
  for (unsigned chunk = threadIdx.x; chunk < split.chunks; chunk += kWarp) {
    statistic.merge(split.partials[row * split.chunks + chunk]);
  }
  statistic.across_lanes(kWarp);
  if (threadIdx.x != 0) return;
  split.results[row] = op.finish(statistic, state, row, true);
  arrive(&split.arrivals[row]);
}

// Block b reduces chunk b, then writes chunk b - lag. It waits only for blocks before it, which
// started earlier and hand in before they wait, so no order of residence can deadlock.
template <class Op>
__global__ void __launch_bounds__(kBlock)
    split_rows_kernel(const __grid_constant__ Op op, Matrix matrix, SplitRows<Op> split) {
  constexpr int kThreadPacks = kSplitThreadPacks / Op::kInputs;
  constexpr int kChunkPacks = kBlock * kThreadPacks;
  const auto segment_of = [&](unsigned chunk) {
    return Segment<Op>(op, matrix, chunk / split.chunks, kLinePacks,
                       int64_t{chunk % split.chunks} * kChunkPacks, kChunkPacks);
  };
  HeldPacks<Op, kThreadPacks> packs{static_cast<int>(threadIdx.x), kBlock};
  if (const int64_t row = blockIdx.x / split.chunks; row < matrix.rows) {
    Segment<Op> segment = segment_of(blockIdx.x);
    packs.load(segment);
    const auto state = op.begin(row);
    segment.aim(state);
    const auto statistic = across_block(packs.reduce(segment));
    if (threadIdx.x < kWarp) hand_in(op, split, state, row, statistic);
    __syncwarp();
  }
  if (!op.out || blockIdx.x < split.lag) return;
  const unsigned chunk = blockIdx.x - split.lag;
  Segment<Op> segment = segment_of(chunk);
  packs.template load</*kLastUse=*/true>(segment);
  await(&split.arrivals[chunk / split.chunks], split.chunks + 1);
  const auto result = split.results[chunk / split.chunks];
  segment.aim(result);
  packs.template store</*kStreaming=*/true>(segment, result);
}

// Enough for any row op with this many inputs, on any GPU.
inline size_t rows_workspace(int64_t rows, int64_t width, DType type, int inputs) {
  const int64_t row_bytes = (width * size_of(type) + 2 * kLinePacks * kPackBytes) * inputs;
  if (row_bytes <= std::min(limits.max_block_row_bytes, int64_t{40 * 1024})) return 0;
  return room_for<unsigned>(rows) + room_for<Array<double, 8>>(rows) +
         room_for<Array<double, 2>>(rows * ceil_div(row_bytes, kSplitChunkBytes));
}

template <class Op, int kThreadPacks>
void launch_warp_rows(const Op& op, const Matrix& matrix, int64_t packs, Context& context) {
  const int lanes = power_of_two_at_least(ceil_div(packs, kThreadPacks), kWarp);
  context.launch(warp_rows_kernel<Op, kThreadPacks>, {ceil_div(matrix.rows * lanes, kBlock)}, op,
                 matrix, __builtin_ctz(lanes));
}

template <class Op>
void launch_split_rows(const Op& op, const Matrix& matrix, int64_t row_bytes, Context& context) {
  const int64_t chunks = ceil_div(row_bytes, kSplitChunkBytes);
  const int64_t total = matrix.rows * chunks;
  const int64_t lag = std::min(total, chunks + limits.split_lag_bytes / kSplitChunkBytes);
  const SplitRows<Op> split{static_cast<unsigned>(chunks), static_cast<unsigned>(lag),
                            context.take<unsigned>(matrix.rows),
                            context.take<typename Op::Statistic>(total),
                            context.take<typename Op::Result>(matrix.rows)};
  context.fill(split.arrivals, 0, matrix.rows * sizeof(unsigned));
  context.launch(split_rows_kernel<Op>, {op.out ? total + lag : total}, op, matrix, split);
}

template <class Op>
void launch_rows(const Op& op, int64_t rows, int64_t width, Context& context) {
  if (rows == 0) return;
  constexpr int kBytes = Op::kInputs * kPackBytes;  // of one pack of each input
  const Matrix matrix{rows, width, pack_aligned(op.in[0], op.in[Op::kInputs - 1], op.out)};

  if (const int64_t packs = Segment<Op>::packs_per_row(width, 1);
      packs * kBytes <= limits.warp_row_bytes) {
    if (packs * kBytes <= limits.narrow_row_bytes) {
      return launch_warp_rows<Op, 2>(op, matrix, packs, context);
    }
    if (packs <= 4 * kWarp) return launch_warp_rows<Op, 4>(op, matrix, packs, context);
    return launch_warp_rows<Op, 8 / Op::kInputs>(op, matrix, packs, context);
  }

  const int64_t packs = Segment<Op>::packs_per_row(width, kLinePacks);
  const int64_t cluster = std::min({ceil_div(packs * kBytes, limits.block_row_bytes),
                                    limits.max_cluster, int64_t{context.device.max_cluster}});
  const int64_t block_packs = ceil_div(packs, cluster * kLinePacks) * kLinePacks;
  const int64_t block_bytes = block_packs * kBytes;
  if (block_bytes > std::min(limits.max_block_row_bytes, int64_t{context.device.shared_bytes})) {
    return launch_split_rows(op, matrix, packs * kBytes, context);
  }
  const int64_t warps = ceil_div(block_bytes, limits.staged_thread_bytes * kWarp);
  const unsigned threads = std::min<int64_t>(warps * kWarp, kMaxStagedThreads);
  context.launch(
      staged_rows_kernel<Op>,
      {rows * cluster, threads, static_cast<size_t>(block_bytes), static_cast<int>(cluster)}, op,
      matrix, cluster, block_packs);
}

}  // namespace arctune::cuda
