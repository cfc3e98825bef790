#include <algorithm>

#include "cuda/gather.cuh"
#include "ops/shuffle_batch/permutation.h"
#include "ops/shuffle_batch/shuffle_batch.h"

namespace arctune::cuda {
namespace {

static_assert(kMaxSortedRows == kBlock);

struct Seed {
  const int64_t* given;
  int64_t startup;

  __device__ SeedStream stream() const { return SeedStream(given ? *given : startup); }
};

// One block. Each row counts the keys below its own.
__global__ void sorted_order_kernel(Seed seed, int rows, int64_t* order, int64_t* seed_out) {
  __shared__ uint64_t keys[kMaxSortedRows];
  const SeedStream stream = seed.stream();
  const int row = threadIdx.x;
  const uint64_t key = keys[row] = stream.sort_key(row);
  __syncthreads();
  if (row == 0) *seed_out = stream.next_seed();
  if (row >= rows) return;
  int rank = 0;
  for (int other = 0; other < rows; ++other) {
    rank += keys[other] < key || (keys[other] == key && other < row);
  }
  order[rank] = row;
}

__global__ void feistel_order_kernel(Seed seed, int64_t rows, int64_t* order, int64_t* seed_out) {
  const SeedStream stream = seed.stream();
  if (seed_out && thread_index() == 0) *seed_out = stream.next_seed();
  const FeistelPermutation permutation(stream, rows);
  for (int64_t row = thread_index(); row < rows; row += int64_t{gridDim.x} * kBlock) {
    order[row] = permutation(row);
  }
}

// `sources` starts at -1.
__global__ void invert_kernel(Indices order, int64_t* sources, RangeCheck range) {
  const int64_t position = thread_index();
  if (position >= range.limit) return;
  const int64_t row = order[position];
  if (!range.holds(row)) return range.report(position, row);
  atomicMax(reinterpret_cast<long long*>(sources + row), static_cast<long long>(position));
}

}  // namespace

void shuffle_batch(const Call& call, Context& context) {
  const int64_t rows = ShuffleRows(call.in[0]).count;
  const Seed seed{call.in[1].as<int64_t>(), call.integer(0)};
  int64_t* order = call.out[1].as<int64_t>();
  int64_t* seed_out = call.out[2].as<int64_t>();
  if (rows <= kMaxSortedRows) {
    context.launch(sorted_order_kernel, {1}, seed, rows, order, seed_out);
  } else {
    // In place, the next seed must wait until every block has read this one.
    const bool in_place = seed_out == seed.given;
    const int64_t blocks =
        std::min<int64_t>(ceil_div(rows, kBlock), 8 * context.device.multiprocessors);
    context.launch(feistel_order_kernel, {blocks}, seed, rows, order,
                   in_place ? nullptr : seed_out);
    if (in_place) context.launch(sorted_order_kernel, {1}, seed, 0, nullptr, seed_out);
  }
  gather_rows(call.out[0], call.in[0], order, rows, context);
}

// Gathers through the inverse, so that any indices write every row exactly once.
void shuffle_batch_grad(const Call& call, Context& context) {
  const int64_t rows = ShuffleRows(call.in[0]).count;
  int64_t* sources = context.take<int64_t>(rows);
  context.fill(sources, 0xFF, rows * sizeof(int64_t));
  context.launch(invert_kernel, {ceil_div(rows, kBlock)}, call.in[1].indices(), sources,
                 context.range_check(1, rows));
  gather_rows(call.out[0], call.in[0], sources, rows, context);
}

size_t shuffle_batch_workspace(const Call&) { return 0; }

size_t shuffle_batch_grad_workspace(const Call& call) {
  return room_for<int64_t>(ShuffleRows(call.in[0]).count);
}

}  // namespace arctune::cuda
