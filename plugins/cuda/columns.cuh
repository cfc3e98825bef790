// A row op along the middle axis of [outer, width, inner]. Threads along x and z take adjacent
// columns, and threads along y share them. The second pass reads from cache where a tile fits.
#pragma once

#include <algorithm>

#include "cuda/row_op.cuh"
#include "cuda/thresholds.h"
#include "cuda/tiled_rows.cuh"

namespace arctune::cuda {

template <int kGroup>
constexpr int kColumnUnroll = kGroup == 1 ? 8 : 4;
constexpr int kMaxColumnBlocks = 2048;  // when columns are split

template <class Op>
struct Columns {
  int64_t groups;  // of kGroup adjacent columns, in the whole tensor
  int64_t width, inner;
  bool aligned;
  int parts;  // blocks that share a column
  int64_t part_width;
  typename Op::Statistic* partials;  // [parts][groups][kGroup]
};

enum class ColumnPass { kBoth, kReduce, kApply };

// One thread's view of its group of columns.
template <class Op, int kGroup>
class ColumnGroup {
 public:
  using T = typename Op::T;
  using A = typename Op::A;
  using Elements = Array<T, kGroup>;

  __device__ ColumnGroup(const Op& op, const Columns<Op>& shape, int64_t group, int part)
      : op_(op), step_(blockDim.y * shape.inner), aligned_(shape.aligned) {
    const int64_t column = group * kGroup, outer = column / shape.inner;
    const int64_t first = part * shape.part_width + threadIdx.y;
    const int64_t end = group < shape.groups ? min(shape.width, (part + 1) * shape.part_width) : 0;
    offset_ = column + (outer * (shape.width - 1) + first) * shape.inner;
    count_ = max(end - first + blockDim.y - 1, int64_t{0}) >> (__ffs(blockDim.y) - 1);
  }

  __device__ void reduce(typename Op::Statistic (&statistics)[kGroup]) const {
    for (int64_t at = 0; at < count_; at += kUnroll) {
      Tile tile;
      load<false>(at, tile);
#pragma unroll
      for (int c = 0; c < kGroup; ++c) {
        Array<A, kUnroll> values[Op::kInputs];
        column_of(tile, c, values);
        op_.add(statistics[c], values);
      }
    }
  }

  // Backwards, since what was read last is the most likely to be in cache.
  __device__ void apply(const typename Op::Result (&results)[kGroup]) const {
    for (int64_t at = (count_ - 1) & -kUnroll; at >= 0; at -= kUnroll) {
      Tile tile;
      load<true>(at, tile);
      T* to = op_.out + offset_ + at * step_;
#pragma unroll
      for (int u = 0; u < kUnroll; ++u, to += step_) {
        Elements mapped;
#pragma unroll
        for (int c = 0; c < kGroup; ++c) {
          Array<A, kUnroll> values[Op::kInputs];
          column_of(tile, c, values);
          mapped.at[c] = T(apply_at(op_, results[c], values, u));
        }
        if (u < left(at)) store(to, mapped);
      }
    }
  }

 private:
  static constexpr int kUnroll = kColumnUnroll<kGroup>;
  static constexpr bool kStreams = sizeof(T) > 2;  // half a line is shared with the next block
  // Whole words: if a load were split into elements as it arrives, the next would wait for it.
  using Bits =
      std::conditional_t<kGroup == 1, std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>, Pack>;
  using Tile = Bits[Op::kInputs][kUnroll];

  __device__ int left(int64_t at) const { return min(count_ - at, int64_t{kUnroll}); }

  template <bool kLastUse>
  __device__ void load(int64_t at, Tile& tile) const {
    const auto fill = [&](auto read) {
      Array<T, sizeof(Bits) / sizeof(T)> neutral;
#pragma unroll
      for (T& element : neutral.at) element = T(Op::Statistic::neutral());
#pragma unroll
      for (int i = 0; i < Op::kInputs; ++i) {
        const T* from = op_.in[i] + offset_ + at * step_;
#pragma unroll
        for (int u = 0; u < kUnroll; ++u, from += step_) {
          tile[i][u] = bit_cast<Bits>(neutral);
          if (u < left(at)) tile[i][u] = read(from);
        }
      }
    };
    if constexpr (kGroup == 1) {
      fill([](const T* from) -> Bits {
        return bit_cast<BitsOf<T>>(kLastUse && kStreams ? __ldcs(from) : *from);
      });
    } else if (aligned_) {
      fill([](const T* from) {
        const Pack* pack = reinterpret_cast<const Pack*>(from);
        return kLastUse ? __ldcs(pack) : *pack;
      });
    } else {
      fill([](const T* from) { return load_elements(from, 0, kGroup); });
    }
  }

  __device__ void store(T* to, Elements elements) const {
    if constexpr (kGroup == 1) {
      kStreams ? __stcs(to, elements.at[0]) : void(*to = elements.at[0]);
    } else if (aligned_) {
      store_pack</*kLastUse=*/true>(to, bit_cast<Pack>(elements));
    } else {
      store_elements(to, bit_cast<Pack>(elements), 0, kGroup);
    }
  }

  static __device__ void column_of(const Tile& tile, int c,
                                   Array<A, kUnroll> (&values)[Op::kInputs]) {
#pragma unroll
    for (int i = 0; i < Op::kInputs; ++i) {
#pragma unroll
      for (int u = 0; u < kUnroll; ++u)
        values[i].at[u] = A(bit_cast<Array<T, sizeof(Bits) / sizeof(T)>>(tile[i][u]).at[c]);
    }
  }

  const Op& op_;
  int64_t step_;
  bool aligned_;
  int64_t offset_, count_;  // of this thread's elements in each column
};

// blockDim.y is a power of two.
template <class Statistic, int kGroup, class A>
__device__ void across_y(Statistic (&statistics)[kGroup], A rate) {
  __shared__ Statistic slots[kGroup][kBlock];
  const int top = threadIdx.z * blockDim.y * blockDim.x + threadIdx.x;
  const int own = top + threadIdx.y * blockDim.x;
  for (int step = blockDim.y / 2; step; step /= 2) {
    const bool sends = threadIdx.y >= step && threadIdx.y < 2 * step;
#pragma unroll
    for (int c = 0; c < kGroup && sends; ++c) slots[c][own] = statistics[c];
    __syncthreads();
#pragma unroll
    for (int c = 0; c < kGroup && threadIdx.y < step; ++c) {
      statistics[c].merge(slots[c][own + step * blockDim.x], rate);
    }
  }
#pragma unroll
  for (int c = 0; c < kGroup && threadIdx.y == 0; ++c) slots[c][top] = statistics[c];
  __syncthreads();
#pragma unroll
  for (int c = 0; c < kGroup; ++c) statistics[c] = slots[c][top];
}

template <class Op, int kGroup>
__global__ void __launch_bounds__(kBlock, 4)
    columns_kernel(const __grid_constant__ Op op, Columns<Op> shape, ColumnPass pass) {
  const int part = blockIdx.x % shape.parts;
  const int64_t tile = blockIdx.x / shape.parts;
  const int64_t group = (tile * blockDim.z + threadIdx.z) * blockDim.x + threadIdx.x;
  await_earlier_work();
  const ColumnGroup<Op, kGroup> columns(op, shape, group, part);
  const auto partials = [&](int of) {
    return shape.partials + (of * shape.groups + group) * kGroup;
  };

  typename Op::Statistic statistics[kGroup];
#pragma unroll
  for (int c = 0; c < kGroup; ++c) statistics[c] = Op::Statistic::empty();
  if (pass != ColumnPass::kApply) {
    columns.reduce(statistics);
  } else if (group < shape.groups) {
    for (int other = threadIdx.y; other < shape.parts; other += blockDim.y) {
#pragma unroll
      for (int c = 0; c < kGroup; ++c) statistics[c].merge(partials(other)[c], op.rate);
    }
  }
  across_y(statistics, op.rate);
  if (group >= shape.groups) return;

  if (pass == ColumnPass::kReduce) {
#pragma unroll
    for (int c = 0; c < kGroup && threadIdx.y == 0; ++c) partials(part)[c] = statistics[c];
    return;
  }
  typename Op::Result results[kGroup];
#pragma unroll
  for (int c = 0; c < kGroup; ++c) results[c] = op.finish(statistics[c], {}, 0, false);
  columns.apply(results);
}

// A split tile has at most a warp's width of groups, and a group's statistics fill 64 bytes.
constexpr size_t kColumnsWorkspace = size_t{kMaxColumnBlocks} * kWarp * 64;

template <class Op, int kGroup>
void launch_column_groups(const Op& op, int64_t outer, int64_t width, int64_t inner,
                          Context& context) {
  const int64_t groups = outer * inner / kGroup;
  // Long columns get narrow tiles, down to one 128-byte line, so that more of them stay in cache.
  const int line = 128 / (kGroup * sizeof(typename Op::T));
  const unsigned x = std::min<int64_t>(inner / kGroup, width > 64 ? std::min(line, kWarp) : kWarp);
  unsigned y = power_of_two_at_least(ceil_div(width, kColumnUnroll<kGroup>), kBlock);
  while (x * y > kBlock) y /= 2;
  const dim3 threads(x, y, std::min(kBlock / (x * y), 64u));
  const int64_t tiles = ceil_div(groups, x * threads.z);

  constexpr int kMinPartRounds = 8;
  const int64_t parts = std::min(ceil_div(limits.column_blocks, tiles),
                                 ceil_div(width, kMinPartRounds * kColumnUnroll<kGroup> * y));
  Columns<Op> shape{
      groups, width, inner, op.aligned(), static_cast<int>(parts), ceil_div(width, parts), nullptr};
  const auto launch = [&](ColumnPass pass) {
    context.launch_early(columns_kernel<Op, kGroup>, {tiles * parts, threads}, op, shape, pass);
  };
  if (parts == 1) return launch(ColumnPass::kBoth);
  shape.partials = context.take<typename Op::Statistic>(parts * groups * kGroup);
  launch(ColumnPass::kReduce);
  launch(ColumnPass::kApply);
}

template <class Op>
void launch_columns(const Op& op, int64_t outer, int64_t width, int64_t inner, Context& context) {
  constexpr int kSize = kPackSize<typename Op::T>;
  if ((inner % kSize != 0 || inner < 8 * kSize) && launch_tiles(op, outer, width, inner, context))
    return;
  if (inner % kSize == 0) return launch_column_groups<Op, kSize>(op, outer, width, inner, context);
  launch_column_groups<Op, 1>(op, outer, width, inner, context);
}

}  // namespace arctune::cuda
