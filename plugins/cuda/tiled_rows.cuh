// Narrow rows that are not whole packs, and short inner axes. A block copies many slabs
// [width, inner] to shared memory as one flat run of packs, works on elements there, and copies
// the run back.
#pragma once

#include <cuda_pipeline.h>

#include <algorithm>

#include "cuda/row_op.cuh"
#include "cuda/thresholds.h"

namespace arctune::cuda {

constexpr int kTileThreads = 128;
constexpr int kMaxTileBytes = 40 * 1024;

struct Tiles {
  int64_t slabs;
  int tile_slabs;  // so many that a tile is whole packs
  int width, inner;
  int log2_lanes;  // that share a row
  bool aligned;
};

// One lane's elements of a row in shared memory, four at a time.
template <class Op>
struct TiledRow {
  using T = typename Op::T;
  using A = typename Op::A;
  static constexpr int kGroup = 4;

  __device__ void read(int at, Array<A, kGroup> (&values)[Op::kInputs]) const {
#pragma unroll
    for (int i = 0; i < Op::kInputs; ++i) {
#pragma unroll
      for (int e = 0; e < kGroup; ++e) {
        values[i].at[e] = Op::Statistic::neutral();
        if (at + e * step < end) values[i].at[e] = A(tile[i * input_size + at + e * step]);
      }
    }
  }

  __device__ typename Op::Statistic reduce(const Op& op) const {
    auto statistic = Op::Statistic::empty();
#pragma unroll 1
    for (int at = begin; at < end; at += kGroup * step) {
      Array<A, kGroup> values[Op::kInputs];
      read(at, values);
      if (op.negated) {
#pragma unroll
        for (int e = 0; e < kGroup; ++e) {
          if (at + e * step < end) values[0].at[e] = -values[0].at[e];
        }
      }
      op.add(statistic, values);
    }
    return statistic;
  }

  // The output takes the place of input 0.
  __device__ void apply(const Op& op, const typename Op::Result& result) const {
#pragma unroll 1
    for (int at = begin; at < end; at += kGroup * step) {
      Array<A, kGroup> values[Op::kInputs];
      read(at, values);
#pragma unroll
      for (int e = 0; e < kGroup; ++e) {
        A value = apply_at(op, result, values, e);
        if constexpr (Op::kHasTarget) value = result.is_zero ? A(0) : value;
        if (at + e * step < end) tile[at + e * step] = T(value);
      }
    }
  }

  T* tile;
  int input_size, begin, end, step;
};

template <class Op>
__global__ void __launch_bounds__(kTileThreads)
    tiled_rows_kernel(const __grid_constant__ Op op, Tiles tiles) {
  using T = typename Op::T;
  constexpr int kSize = kPackSize<T>;
  extern __shared__ __align__(128) Pack staged[];  // [kInputs][tile_slabs][width][inner]
  T* tile = reinterpret_cast<T*>(staged);
  const int slab_size = tiles.width * tiles.inner, input_size = tiles.tile_slabs * slab_size;
  const int64_t first_slab = int64_t{blockIdx.x} * tiles.tile_slabs,
                offset = first_slab * slab_size;
  const int slabs = static_cast<int>(min(tiles.slabs - first_slab, int64_t{tiles.tile_slabs}));
  const int size = slabs * slab_size, packed = tiles.aligned ? size / kSize * kSize : 0;
  await_earlier_work();
#pragma unroll
  for (int i = 0; i < Op::kInputs; ++i) {
    for (int at = threadIdx.x * kSize; at < packed; at += kTileThreads * kSize) {
      __pipeline_memcpy_async(tile + i * input_size + at, op.in[i] + offset + at, kPackBytes);
    }
#pragma unroll 1
    for (int at = packed + threadIdx.x; at < size; at += kTileThreads)
      tile[i * input_size + at] = op.in[i][offset + at];
  }
  __pipeline_commit();
  __pipeline_wait_prior(0);
  __syncthreads();

  const int lanes = 1 << tiles.log2_lanes, lane = threadIdx.x & (lanes - 1);
  const int rows = slabs * tiles.inner;
#pragma unroll 1
  for (int round = 0; round < rows; round += kTileThreads >> tiles.log2_lanes) {
    const int own = round + (threadIdx.x >> tiles.log2_lanes);
    const bool live = own < rows;
    const int start =
        tiles.inner == 1 ? own * slab_size : own + own / tiles.inner * (slab_size - tiles.inner);
    const TiledRow<Op> elements{tile, input_size, start + lane * tiles.inner,
                                live ? start + slab_size : 0, lanes * tiles.inner};
    const int64_t row = first_slab + (live ? own : 0);  // only ops along the last axis use it
    const auto state = op.begin(row);
    const int target = static_cast<int>(op.target_of(row));
    const bool has_target = Op::kHasTarget && live && target >= 0 && (target & (lanes - 1)) == lane;
    if (has_target) tile[start + target] = T(op.negated ? INFINITY : -INFINITY);
    auto statistic = elements.reduce(op);
    statistic.merge_lanes(lanes, op.rate);
    const auto result = op.finish(statistic, state, row, live && lane == 0);
    if (!op.out) continue;
    elements.apply(op, result);
    if constexpr (Op::kHasTarget) {
      if (has_target) tile[start + target] = T(result.target_output);
    }
  }
  if (!op.out) return;
  __syncthreads();
  for (int at = threadIdx.x * kSize; at < packed; at += kTileThreads * kSize) {
    store_pack(op.out + offset + at, staged[at / kSize]);
  }
#pragma unroll 1
  for (int at = packed + threadIdx.x; at < size; at += kTileThreads) op.out[offset + at] = tile[at];
}

// The most words of one bank that a warp asks for when its lanes read their first elements.
inline int bank_conflicts(int width, int inner, int lanes, int element_bytes) {
  int words[kWarp], most = 1;
  for (int thread = 0; thread < kWarp; ++thread) {
    const int row = thread / lanes;
    words[thread] =
        ((row / inner * width + thread % lanes) * inner + row % inner) * element_bytes / 4;
  }
  std::sort(words, words + kWarp);
  int in_bank[kWarp] = {};
  for (int i = 0; i < kWarp; ++i) {
    if (i == 0 || words[i] != words[i - 1]) most = std::max(most, ++in_bank[words[i] % kWarp]);
  }
  return most;
}

// Returns false, and launches nothing, if a tile would not fit.
template <class Op>
bool launch_tiles(const Op& op, int64_t slabs, int64_t width, int64_t inner, Context& context) {
  const int64_t slab_size = width * inner;
  const int64_t slab_bytes = slab_size * sizeof(typename Op::T) * Op::kInputs;
  const int64_t least = ceil_div(kPackSize<typename Op::T>, slab_size & -slab_size);
  if (least * slab_bytes > kMaxTileBytes) return false;
  int lanes = power_of_two_at_least(ceil_div(width, limits.tiled_thread_elements), kWarp);
  // More lanes to a row make a warp's reads more compact.
  while (lanes < kWarp && 2 * lanes * TiledRow<Op>::kGroup <= width &&
         bank_conflicts(width, inner, lanes, sizeof(typename Op::T)) > 2)
    lanes *= 2;
  // Whole rounds of the block's threads where they fit, and a block for each multiprocessor.
  int64_t tile_slabs = std::min(limits.tile_bytes * Op::kInputs / slab_bytes,
                                ceil_div(slabs, context.device.multiprocessors));
  const int64_t round = std::max<int64_t>(kTileThreads / lanes / inner, 1);
  if (tile_slabs > round) tile_slabs -= tile_slabs % round;
  tile_slabs = std::max(tile_slabs - tile_slabs % least, least);
  const Tiles tiles{slabs,
                    static_cast<int>(tile_slabs),
                    static_cast<int>(width),
                    static_cast<int>(inner),
                    __builtin_ctz(lanes),
                    op.aligned()};
  context.launch_early(
      tiled_rows_kernel<Op>,
      {ceil_div(slabs, tile_slabs), kTileThreads, static_cast<size_t>(tile_slabs * slab_bytes)}, op,
      tiles);
  return true;
}

}  // namespace arctune::cuda
