// Both of the head's sweeps on Hopper have one shape. A block keeps a tile X of 64 unit rows,
// and streams tiles Y past it:
//   S = X Y^T,  P = f(S),  O += P Y
// Two warpgroups each take half of the width, in both products. In between, each adds up and maps
// half of S's columns, and they swap the results. O stays in registers. X could too, but
// ptxas 13.0 has overwritten register operands of wgmma that live across a loop.
#pragma once

#include "ops/margin_head/cuda_head.cuh"

namespace arctune::cuda::head {

constexpr int kGroupThreads = 128;
constexpr int kPanelBytes = kTile * 64 * 2;
constexpr int kWidthUnit = 128;  // a panel for each warpgroup

// A thread's 16 values of S, or of P in pairs. Value i lies in row `row + 8 * (i / 2 % 2)` and
// column `column + 8 * (i / 4) + i % 2` of its warpgroup's half.
using Scores = Array<float, 16>;
using Weights = Array<uint32_t, 8>;

struct Swap {
  float4 scores[4][kBlock];
  uint4 weights[2][kBlock];
  float2 maxima[kBlock];
};

template <int kPanels>
struct TileMemory {
  static constexpr int kTileBytes = 2 * kPanels * kPanelBytes;

  char y[2][kTileBytes];
  Swap swap;
  Sample notes[2][kTile];  // what comes with each tile Y, at most this large
  char x[kTileBytes];
};

template <int kPanels>
constexpr size_t kSharedBytes = sizeof(TileMemory<kPanels>) + 1024;  // with room to align

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// A matrix in 128-byte swizzled rows, with 1024 bytes between groups of eight.
__device__ inline uint64_t descriptor(const char* matrix) {
  constexpr uint64_t kGroupStride = 1024 >> 4;
  return shared_address(matrix) % (1 << 18) >> 4 | kGroupStride << 16 | kGroupStride << 32 |
         uint64_t{1} << 62;
}

#define ARCTUNE_FOUR(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define ARCTUNE_SIXTEEN(d, i) \
  ARCTUNE_FOUR(d, i), ARCTUNE_FOUR(d, i + 4), ARCTUNE_FOUR(d, i + 8), ARCTUNE_FOUR(d, i + 12)
#define ARCTUNE_MULTIPLY(type, operands, ...)                                                 \
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type                    \
               " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15,"      \
               " %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, " \
               "%31}, " operands                                                              \
               : ARCTUNE_SIXTEEN(d, 0), ARCTUNE_SIXTEEN(d, 16)                                \
               : __VA_ARGS__)
#define ARCTUNE_MULTIPLY_AS_P(...)           \
  if constexpr (std::is_same_v<P, __half>) { \
    ARCTUNE_MULTIPLY("f16", __VA_ARGS__);    \
  } else {                                   \
    ARCTUNE_MULTIPLY("bf16", __VA_ARGS__);   \
  }

// d [64, 64] += a b^T over 16 columns of two panels.
template <class P>
__device__ void multiply_panels(float (&d)[32], uint64_t a, uint64_t b) {
  ARCTUNE_MULTIPLY_AS_P("%32, %33, 1, 1, 1, 0, 0;", "l"(a), "l"(b))
}

// d [64, 64] += a b, for `a` in registers and 16 rows of a panel.
template <class P>
__device__ void multiply_rows(float (&d)[32], const uint32_t* a, uint64_t b) {
  ARCTUNE_MULTIPLY_AS_P("{%32, %33, %34, %35}, %36, 1, 1, 1, 1;", "r"(a[0]), "r"(a[1]), "r"(a[2]),
                        "r"(a[3]), "l"(b))
}

#undef ARCTUNE_MULTIPLY_AS_P
#undef ARCTUNE_MULTIPLY
#undef ARCTUNE_SIXTEEN
#undef ARCTUNE_FOUR

// Keeps the compiler from moving a use of these registers across the products' start or end.
template <int kSize>
__device__ void pin(float (&values)[kSize]) {
#pragma unroll
  for (int i = 0; i < kSize; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

__device__ inline void pin(Weights& weights) {
#pragma unroll
  for (int i = 0; i < 8; ++i) asm volatile("" : "+r"(weights.at[i])::"memory");
}

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void await_products() {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

template <class P>
__device__ uint32_t round_pair(float low, float high) {
  if constexpr (std::is_same_v<P, __half>) {
    return bit_cast<uint32_t>(__floats2half2_rn(low, high));
  } else {
    return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
  }
}

// Each row of Y comes with a `Note`.
template <class P, int kPanels, class Note>
class TileProducts {
 public:
  using Memory = TileMemory<kPanels>;
  static constexpr int kTileBytes = Memory::kTileBytes;

  // Starts to load the first of `count` tiles Y, and X too if it is given.
  __device__ TileProducts(const char* x, const char* tiles, const Note* notes, int count)
      : tiles_(tiles), notes_(notes), count_(count) {
    extern __shared__ char dynamic[];
    __shared__ uint64_t barriers[3];
    memory = reinterpret_cast<Memory*>(dynamic + -shared_address(dynamic) % 1024);
    arrived_ = barriers;
    if (threadIdx.x == 0) {
      for (uint64_t& barrier : barriers) barrier_init(&barrier);
      if (x) {
        barrier_expect(&barriers[2], kTileBytes);
        bulk_load(memory->x, x, kTileBytes, &barriers[2]);
      }
      request(0);
      request(1);
    }
    __syncthreads();
  }

  __device__ void await_x() const { barrier_wait(&arrived_[2], 0); }

  // Those of this warpgroup's half of S's columns, once `scores` has run.
  __device__ const Note* notes(int tile) const {
    return reinterpret_cast<const Note*>(memory->notes[tile % 2]) + group * 32;
  }

  // Ends with a barrier of the block.
  __device__ Scores scores(int tile) const {
    barrier_wait(&arrived_[tile % 2], tile / 2 % 2);
    const uint64_t y = descriptor(memory->y[tile % 2] + group * kPanels * kPanelBytes);
    const uint64_t x = descriptor(memory->x + group * kPanels * kPanelBytes);
    float partial[32] = {};
    pin(partial);
    begin_products();
#pragma unroll
    for (int step = 0; step < 4 * kPanels; ++step) {
      const int offset = (step / 4 * kPanelBytes + step % 4 * 32) >> 4;
      multiply_panels<P>(partial, x + offset, y + offset);
    }
    await_products();
    pin(partial);

    Scores kept, sent;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      kept.at[i] = group ? partial[16 + i] : partial[i];
      sent.at[i] = group ? partial[i] : partial[16 + i];
    }
    auto& slots = memory->swap.scores;
#pragma unroll
    for (int i = 0; i < 4; ++i) slots[i][threadIdx.x] = bit_cast<Array<float4, 4>>(sent).at[i];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 16; i += 4) {
      const auto received = bit_cast<Array<float, 4>>(slots[i / 4][partner()]);
#pragma unroll
      for (int e = 0; e < 4; ++e) kept.at[i + e] += received.at[e];
    }
    return kept;
  }

  static __device__ Weights rounded(const Scores& values) {
    Weights weights;
#pragma unroll
    for (int i = 0; i < 8; ++i)
      weights.at[i] = round_pair<P>(values.at[2 * i], values.at[2 * i + 1]);
    return weights;
  }

  // Returns the weights of the same rows in the other warpgroup. It is a barrier of the block.
  __device__ Weights swap(const Weights& own) const {
    auto& slots = memory->swap.weights;
    const auto halves = bit_cast<Array<uint4, 2>>(own);
    slots[0][threadIdx.x] = halves.at[0];
    slots[1][threadIdx.x] = halves.at[1];
    __syncthreads();
    return bit_cast<Weights>(Array<uint4, 2>{slots[0][partner()], slots[1][partner()]});
  }

  // Ends with a barrier of the block, after which the tile's memory takes a later one.
  __device__ void accumulate(int tile, Weights& own, Weights& other) {
    const uint64_t y = descriptor(memory->y[tile % 2] + group * kPanels * kPanelBytes);
    constexpr uint32_t kHalfPanel = kPanelBytes / 2 >> 4;
    const uint64_t halves[] = {y + (group ? kHalfPanel : 0), y + (group ? 0 : kHalfPanel)};
    pin_all(own, other);
    begin_products();
#pragma unroll
    for (int step = 0; step < 4; ++step) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        multiply_rows<P>(o[panel], (step < 2 ? own : other).at + step % 2 * 4,
                         halves[step / 2] + panel * 2 * kHalfPanel + step % 2 * kHalfPanel / 2);
      }
    }
    await_products();
    pin_all(own, other);
    __syncthreads();
    if (threadIdx.x == 0) request(tile + 2);
  }

  // Calls visit(0 for `row` or 1 for `row + 8`, column, value, next value) over this thread's O.
  template <class Visit>
  __device__ void for_each_pair(Visit visit) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
#pragma unroll
      for (int i = 0; i < 32; i += 2) {
        visit(i / 2 % 2, (group * kPanels + panel) * 64 + i / 4 * 8 + column, o[panel][i],
              o[panel][i + 1]);
      }
    }
  }

  static __device__ int partner() { return threadIdx.x ^ kGroupThreads; }

  Memory* memory;
  const int group = __shfl_sync(kAllLanes, threadIdx.x / kGroupThreads, 0);
  const int row = threadIdx.x % kGroupThreads / kWarp * 16 + threadIdx.x % kWarp / 4;
  const int column = threadIdx.x % 4 * 2;
  float o[kPanels][32];

 private:
  __device__ void request(int tile) const {
    if (tile >= count_) return;
    uint64_t* barrier = &arrived_[tile % 2];
    barrier_expect(barrier, kTileBytes + kTile * sizeof(Note));
    bulk_load(memory->notes[tile % 2], notes_ + int64_t{tile} * kTile, kTile * sizeof(Note),
              barrier);
    bulk_load(memory->y[tile % 2], tiles_ + int64_t{tile} * kTileBytes, kTileBytes, barrier);
  }

  __device__ void pin_all(Weights& own, Weights& other) {
    pin(own);
    pin(other);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) pin(o[panel]);
  }

  const char* tiles_;
  const Note* notes_;
  int count_;
  uint64_t* arrived_;
};

#endif

}  // namespace arctune::cuda::head
