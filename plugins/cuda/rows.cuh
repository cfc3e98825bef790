// The one row reduction: chooses a regime by the row's size. Each reads device memory once.
#pragma once

#include "cuda/split_rows.cuh"
#include "cuda/staged_rows.cuh"
#include "cuda/streamed_rows.cuh"
#include "cuda/tiled_rows.cuh"
#include "cuda/warp_rows.cuh"

namespace arctune::cuda {

// Enough for any row op with this many inputs, on any GPU.
inline size_t rows_workspace(int64_t rows, int64_t width, DType type, int inputs) {
  constexpr int64_t kStagedEverywhere = 40 * 1024;
  const int64_t row_bytes = (width * size_of(type) + 2 * kLinePacks * kPackBytes) * inputs;
  if (row_bytes <= std::min(limits.max_block_row_bytes, kStagedEverywhere)) return 0;
  return split_rows_workspace(rows, row_bytes);
}

template <class Op>
void launch_rows(const Op& op, int64_t rows, int64_t width, Context& context) {
  if (rows == 0) return;
  constexpr int kBytes = Op::kInputs * kPackBytes;  // of one pack of each input
  const Matrix matrix{rows, width, op.aligned()};
  const int64_t packs = Segment<Op>::packs_per_row(width, 1);
  const bool ragged = width % Segment<Op>::kSize != 0;
  if (ragged && packs * kPackBytes <= limits.tiled_row_bytes &&
      launch_tiles(op, rows, width, 1, context))
    return;
  if (packs * kBytes <= limits.warp_row_bytes) return launch_warp_rows(op, matrix, packs, context);
  const int64_t line_packs = Segment<Op>::packs_per_row(width, kLinePacks);
  if constexpr (Op::kMayOnlyReduce) {
    if (!op.out && launch_streamed_rows(op, matrix, line_packs, context)) return;
  }
  if (!launch_staged_rows(op, matrix, line_packs, context))
    launch_split_rows(op, matrix, line_packs * kBytes, context);
}

}  // namespace arctune::cuda
