// What the optimisers' kernels share. Each describes a weight and its state by a class with
//   bool aligned();                          whether every tensor starts on a pack
//   Array<A, kSize> gradient<kSize>(at);     kSize elements of the gradient, widened
//   void update(at, Array<A, kSize>);        applies a gradient to kSize elements
#pragma once

#include "cuda/pack.cuh"
#include "cuda/sort.cuh"

namespace arctune::cuda {

// A thread takes one pack of the accumulators, and as many elements of the narrower tensors.
template <class T>
constexpr int kRun = kPackSize<Accumulator<T>>;

template <int kSize, class T>
__device__ Array<T, kSize>& run_at(T* data, int64_t at) {
  return *reinterpret_cast<Array<T, kSize>*>(data + at);
}

template <class To, class From, int kSize>
__device__ Array<To, kSize> converted(const Array<From, kSize> from) {
  Array<To, kSize> to;
#pragma unroll
  for (int i = 0; i < kSize; ++i) to.at[i] = To(from.at[i]);
  return to;
}

// The threads of a row's first mention sum all its mentions and update it.
template <class Weights, int kSize>
__global__ void __launch_bounds__(kBlock)
    sparse_kernel(Weights weights, const SortedIndex* __restrict__ sorted, int64_t count,
                  int64_t rows, int64_t width) {
  const uint64_t at = thread_index() * kSize;
  const int64_t mention = at / static_cast<uint64_t>(width);
  if (mention >= count) return;
  const int64_t column = at - mention * width;
  const SortedIndex first = sorted[mention];
  const int64_t before = mention > 0 ? sorted[mention - 1].value : -1;
  const int64_t after = mention + 1 < count ? sorted[mention + 1].value : -1;
  if (before == first.value || first.value == rows) return;

  auto sum = weights.template gradient<kSize>(first.position * width + column);
  // A padding token may be named many thousands of times, so several loads are kept in flight.
  constexpr int kAhead = 4;
  bool more = after == first.value;
  for (int64_t next = mention + 1; more; next += kAhead) {
    decltype(sum) repeats[kAhead] = {};
#pragma unroll
    for (int r = 0; r < kAhead; ++r) {
      const SortedIndex repeat = sorted[min(next + r, count - 1)];
      more = next + r < count && repeat.value == first.value;
      if (more) repeats[r] = weights.template gradient<kSize>(repeat.position * width + column);
    }
#pragma unroll
    for (int r = 0; r < kAhead; ++r) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) sum.at[i] += repeats[r].at[i];
    }
  }
  weights.update(first.value * width + column, sum);
}

// Updates the rows of input 0 that `rows_input` names, each by the sum of its gradients.
template <class T, class Weights>
void update_rows(const Weights& weights, const Call& call, int rows_input, Context& context) {
  const Shape table = call.in[0].shape;
  const int64_t count = call.in[rows_input].size(), width = table.slice(1, table.rank).size();
  const SortedIndex* sorted = sort_indices(call.in[rows_input].indices(), count,
                                           context.range_check(rows_input, table[0]), context);
  const bool packed = weights.aligned() && width % kRun<T> == 0;
  context.launch(packed ? sparse_kernel<Weights, kRun<T>> : sparse_kernel<Weights, 1>,
                 {ceil_div(count * width, kBlock * (packed ? kRun<T> : 1))}, weights, sorted, count,
                 table[0], width);
}

}  // namespace arctune::cuda
