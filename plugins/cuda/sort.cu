// Few indices are ranked against each other in one launch; more take a radix sort, least
// significant digit first, over only the bits that the range needs.
#include <algorithm>

#include "cuda/sort.cuh"
#include "cuda/thresholds.h"

namespace arctune::cuda {
namespace {

constexpr int kDigitBits = 8;
constexpr int kDigits = 1 << kDigitBits;
constexpr int kWarps = kBlock / kWarp;
constexpr int kMaxTiles = 256;
constexpr int kMinTile = 4 * kBlock;
static_assert(kDigits == kBlock, "each thread keeps one digit's count");

// The caller's indices on the first pass, and the last pass's output after it.
struct Source {
  Indices values;
  RangeCheck range;
  const SortedIndex* sorted;

  __device__ SortedIndex operator[](int64_t i) const {
    if (sorted) return sorted[i];
    const int64_t value = values[i];
    if (range.holds(value)) return {value, i};
    range.report(i, value);
    return {range.limit, i};
  }
};

// One warp for each index.
__global__ void rank_sort_kernel(Source source, int count, SortedIndex* out) {
  const int position = thread_index() / kWarp;
  if (position >= count) return;
  const SortedIndex own = source[position];
  int rank = 0;
  for (int other = threadIdx.x % kWarp; other < count; other += kWarp) {
    const int64_t value = source.values[other];
    const int64_t key = source.range.holds(value) ? value : source.range.limit;
    rank += key < own.value || (key == own.value && other < position);
  }
  for (int step = kWarp / 2; step; step /= 2) rank += __shfl_xor_sync(kAllLanes, rank, step);
  if (threadIdx.x % kWarp == 0) out[rank] = own;
}

struct Pass {
  Source source;
  int64_t count, tile;
  int shift;
  unsigned* histograms;  // [tiles][kDigits]

  __device__ int digit(SortedIndex index) const { return index.value >> shift & (kDigits - 1); }
  __device__ int64_t begin() const { return blockIdx.x * tile; }
  __device__ int64_t end() const { return min(begin() + tile, count); }
};

__global__ void __launch_bounds__(kBlock) count_digits_kernel(Pass pass) {
  __shared__ unsigned counts[kDigits];
  counts[threadIdx.x] = 0;
  __syncthreads();
  for (int64_t i = pass.begin() + threadIdx.x; i < pass.end(); i += kBlock) {
    atomicAdd(&counts[pass.digit(pass.source[i])], 1);
  }
  __syncthreads();
  pass.histograms[blockIdx.x * kDigits + threadIdx.x] = counts[threadIdx.x];
}

// Where this tile's first index with digit threadIdx.x goes.
__device__ int64_t first_slot(const Pass& pass) {
  __shared__ int64_t warp_totals[kWarps];
  int64_t total = 0, earlier = 0;
#pragma unroll 16
  for (int tile = 0; tile < gridDim.x; ++tile) {
    const unsigned count = pass.histograms[tile * kDigits + threadIdx.x];
    total += count;
    earlier += tile < blockIdx.x ? count : 0;
  }
  const int lane = threadIdx.x % kWarp;
  int64_t running = total;
  for (int step = 1; step < kWarp; step *= 2) {
    const int64_t below = __shfl_up_sync(kAllLanes, running, step);
    running += lane >= step ? below : 0;
  }
  if (lane == kWarp - 1) warp_totals[threadIdx.x / kWarp] = running;
  __syncthreads();
  for (int warp = 0; warp < threadIdx.x / kWarp; ++warp) running += warp_totals[warp];
  return running - total + earlier;
}

__global__ void __launch_bounds__(kBlock) scatter_digits_kernel(Pass pass, SortedIndex* out) {
  __shared__ int64_t slots[kWarps][kDigits];  // a round's counts, then its positions
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  int64_t next = first_slot(pass);
  for (int64_t round = pass.begin(); round < pass.end(); round += kBlock) {
    const bool live = round + threadIdx.x < pass.end();
    const SortedIndex index = live ? pass.source[round + threadIdx.x] : SortedIndex{};
    for (int w = 0; w < kWarps; ++w) slots[w][threadIdx.x] = 0;
    __syncthreads();
    const int digit = live ? pass.digit(index) : kDigits;
    const unsigned peers = __match_any_sync(kAllLanes, digit);
    const int rank = __popc(peers & ((1u << lane) - 1));
    if (live && rank == 0) slots[warp][digit] = __popc(peers);
    __syncthreads();
    for (int w = 0; w < kWarps; ++w) {
      const int64_t count = slots[w][threadIdx.x];
      slots[w][threadIdx.x] = next;
      next += count;
    }
    __syncthreads();
    if (live) out[slots[warp][digit] + rank] = index;
    __syncthreads();
  }
}

}  // namespace

size_t sort_indices_workspace(int64_t count) {
  return 2 * room_for<SortedIndex>(count) + room_for<unsigned>(kMaxTiles * kDigits);
}

const SortedIndex* sort_indices(Indices values, int64_t count, RangeCheck range, Context& context) {
  SortedIndex* out = context.take<SortedIndex>(count);
  const Source given{values, range, nullptr};
  if (count <= limits.rank_sort_rows) {
    context.launch(rank_sort_kernel, {ceil_div(count, kWarps)}, given, count, out);
    return out;
  }
  SortedIndex* spare = context.take<SortedIndex>(count);
  const int64_t tile = std::max<int64_t>(kMinTile, ceil_div(count, kMaxTiles));
  Pass pass{given, count, tile, 0, context.take<unsigned>(kMaxTiles * kDigits)};
  do {
    context.launch(count_digits_kernel, {ceil_div(count, tile)}, pass);
    context.launch(scatter_digits_kernel, {ceil_div(count, tile)}, pass, out);
    pass.source.sorted = out;
    std::swap(out, spare);
    pass.shift += kDigitBits;
  } while (pass.shift < 64 && range.limit >> pass.shift);
  return pass.source.sorted;
}

}  // namespace arctune::cuda
