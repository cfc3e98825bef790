// Many wide rows that are only reduced: a block reads one, and holds none of it.
#pragma once

#include "cuda/row_segment.cuh"
#include "cuda/thresholds.h"

namespace arctune::cuda {

constexpr int kStreamedBlocks = 4;  // on a multiprocessor

template <class Op>
constexpr int kStreamedThreadPacks = 8 / Op::kInputs;

template <class Op>
__global__ void __launch_bounds__(kBlock, sizeof(typename Op::T) < 8 ? kStreamedBlocks : 0)
    streamed_rows_kernel(const __grid_constant__ Op op, Matrix matrix, int64_t row_packs) {
  const int64_t row = blockIdx.x;
  const int threads = blockDim.x, step = threads * kStreamedThreadPacks<Op>;
  await_earlier_work();
  auto statistic = Op::Statistic::empty();
#pragma unroll 1
  for (int64_t first = 0; first < row_packs; first += step) {
    Segment<Op> segment(op, matrix, row, kLinePacks, first, step);
    HeldPacks<Op, kStreamedThreadPacks<Op>> packs{static_cast<int>(threadIdx.x), threads};
    packs.load(segment);
    segment.aim(op.target_of(row));
    statistic.merge(packs.reduce(segment), op.rate);
  }
  const auto state = op.begin(row);
  statistic = merge_block(statistic, op.rate);
  if (threadIdx.x == 0) op.finish(statistic, state, row, true);
}

// Returns false, and launches nothing, if the last wave of blocks would leave too much idle.
template <class Op>
bool launch_streamed_rows(const Op& op, const Matrix& matrix, int64_t packs, Context& context) {
  const int64_t wave = kStreamedBlocks * context.device.multiprocessors;
  if (100 * matrix.rows < limits.streamed_percent * ceil_div(matrix.rows, wave) * wave)
    return false;
  constexpr int kSteps = 4;  // so that a block outlasts its start and its end
  const int64_t warps = packs / (kSteps * kStreamedThreadPacks<Op> * kWarp);
  const unsigned threads = kWarp * power_of_two_at_least(warps, kBlock / kWarp);
  context.launch_early(streamed_rows_kernel<Op>, {matrix.rows, threads}, op, matrix, packs);
  return true;
}

}  // namespace arctune::cuda
