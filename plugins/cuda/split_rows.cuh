// Rows too wide to hold: many blocks reduce one, and later blocks read it again from L2 to write
// it.
#pragma once

#include <algorithm>

#include "cuda/row_segment.cuh"
#include "cuda/thresholds.h"

namespace arctune::cuda {

constexpr int kSplitThreadPacks = 8;  // of all inputs together
constexpr int kSplitChunkBytes = kBlock * kSplitThreadPacks * kPackBytes;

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
__device__ void hand_in(const Op& op, const SplitRows<Op>& split, int64_t row,
                        typename Op::Statistic statistic) {
  unsigned before = 0;
  if (threadIdx.x == 0) {
    split.partials[blockIdx.x] = statistic;
    before = arrive(&split.arrivals[row]);
  }
  if (__shfl_sync(kAllLanes, before, 0) != split.chunks - 1) return;
  __syncwarp();
  statistic = Op::Statistic::empty();
  for (unsigned chunk = threadIdx.x; chunk < split.chunks; chunk += kWarp) {
    statistic.merge(split.partials[row * split.chunks + chunk], op.rate);
  }
  statistic.merge_lanes(kWarp, op.rate);
  if (threadIdx.x != 0) return;
  split.results[row] = op.finish(statistic, op.begin(row), row, true);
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
    segment.aim(op.target_of(row));
    const auto statistic = merge_block(packs.reduce(segment), op.rate);
    if (threadIdx.x < kWarp) hand_in(op, split, row, statistic);
    __syncwarp();
  }
  if (!op.out || blockIdx.x < split.lag) return;
  const unsigned chunk = blockIdx.x - split.lag;
  Segment<Op> segment = segment_of(chunk);
  packs.template load</*kLastUse=*/true>(segment);
  segment.aim(op.target_of(chunk / split.chunks));
  await(&split.arrivals[chunk / split.chunks], split.chunks + 1);
  const auto result = split.results[chunk / split.chunks];
  packs.template store</*kLastUse=*/true>(segment, result);
}

// Enough for any row op's results and statistics.
inline size_t split_rows_workspace(int64_t rows, int64_t row_bytes) {
  return room_for<unsigned>(rows) + room_for<Array<double, 8>>(rows) +
         room_for<Array<double, 2>>(rows * ceil_div(row_bytes, kSplitChunkBytes));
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
  // Shared memory that is asked for and never used is what limits the resident blocks.
  const size_t ballast = context.device.shared_bytes / (limits.split_resident_blocks + 1) + 1024;
  context.launch(split_rows_kernel<Op>, op.out ? Grid{total + lag, kBlock, ballast} : Grid{total},
                 op, matrix, split);
}

}  // namespace arctune::cuda
