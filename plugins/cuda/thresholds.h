// Where the CUDA kernels change regime. Measured on an H100; benchmarks/ repeats the sweep.
#pragma once

#include <cstdint>

namespace arctune::cuda {

// Row sizes count the bytes of all of an op's wide inputs.
struct Thresholds {
  int64_t narrow_row_bytes = 256;           // up to here a thread holds 2 packs of each input
  int64_t warp_row_bytes = 4096;            // up to here a row fits one warp's registers
  int64_t block_row_bytes = 32 * 1024;      // the share of a row that a cluster's block aims for
  int64_t max_block_row_bytes = 96 * 1024;  // and the most it holds; wider rows are split
  int64_t max_cluster = 16;                 // 1 behaves like a GPU without clusters
  int64_t staged_thread_bytes = 128;        // shared memory for each thread of such a block
  int64_t split_lag_bytes = 8 << 20;        // how far a split row's second read trails its first
  int64_t column_blocks = 512;              // fewer tiles than this, and an inner axis is split
  int64_t rank_sort_rows = 2048;            // SparseAdagrad sorts more rows than this by radix
};

inline Thresholds limits;

}  // namespace arctune::cuda
