// Narrow rows: 1 to 32 lanes hold one in their registers.
#pragma once

#include "cuda/row_segment.cuh"
#include "cuda/thresholds.h"

namespace arctune::cuda {

constexpr int kWarpRowsBlock = 128;

// Ops with two inputs are held to 64 registers; the others would spill.
template <class Op, int kThreadPacks>
__global__ void __launch_bounds__(kWarpRowsBlock,
                                  Op::kInputs > 1 && sizeof(typename Op::T) < 8 ? 8 : 0)
    warp_rows_kernel(const __grid_constant__ Op op, Matrix matrix, int log2_lanes) {
  const int lanes = 1 << log2_lanes;
  const int lane = threadIdx.x & (lanes - 1);
  const bool live = thread_index() >> log2_lanes < matrix.rows;
  const int64_t row = live ? thread_index() >> log2_lanes : 0;
  Segment<Op> segment(op, matrix, row, 1, 0, lanes * kThreadPacks);
  if (!live) segment.clear();
  await_earlier_work();
  const int64_t target = op.target_of(row);
  HeldPacks<Op, kThreadPacks> packs{lane, lanes};
  packs.load(segment);
  const auto state = op.begin(row);
  segment.aim(target);
  auto statistic = packs.reduce(segment);
  statistic.merge_lanes(lanes, op.rate);
  const auto result = op.finish(statistic, state, row, live && lane == 0);
  __syncwarp();  // in place, every lane's `begin` must have read before any lane writes
  if (op.out) packs.store(segment, result);
}

template <class Op>
constexpr int kMostPacks = 8 / Op::kInputs;

template <class Op>
int packs_per_thread(const Op& op, int64_t packs) {
  // Every lane of a row repeats the target's arithmetic, so ops that have one take fewer lanes.
  if (packs * kPackBytes <= limits.narrow_row_bytes) {
    if (packs <= (Op::kHasTarget ? 1 : 2)) return 1;
    return Op::kHasTarget && !op.out && packs > 4 ? 4 : 2;
  }
  if (packs > 4 * kWarp || !op.out) return kMostPacks<Op>;
  // Short runs of a row cost more to write than to read. But with 16-bit values or a target,
  // arithmetic is the limit, and it is wasted on the packs that a row leaves empty.
  const bool sparse = 4 * packs <= 3 * power_of_two_at_least(packs, 4 * kWarp);
  const bool busy = sizeof(typename Op::T) == 2 || Op::kHasTarget;
  return busy && packs > kWarp && sparse ? kMostPacks<Op> : 4;
}

template <class Op>
void launch_warp_rows(const Op& op, const Matrix& matrix, int64_t packs, Context& context) {
  const int thread_packs = packs_per_thread(op, packs);
  const int lanes = power_of_two_at_least(ceil_div(packs, thread_packs), kWarp);
  const auto kernel = thread_packs == 1   ? warp_rows_kernel<Op, 1>
                      : thread_packs == 2 ? warp_rows_kernel<Op, 2>
                      : thread_packs == 4 ? warp_rows_kernel<Op, 4>
                                          : warp_rows_kernel<Op, kMostPacks<Op>>;
  context.launch_early(kernel, {ceil_div(matrix.rows * lanes, kWarpRowsBlock), kWarpRowsBlock}, op,
                       matrix, __builtin_ctz(lanes));
}

}  // namespace arctune::cuda
