#include "core/checks.h"
#include "cuda/rows.cuh"
#include "ops/margin_cross_entropy/cuda_sharded.cuh"
#include "ops/margin_cross_entropy/shares.h"

namespace arctune::cuda {
namespace {

constexpr int kThreadValues = 8;

// Another class gets 2^((x - max) * signed rate) * factor.
template <class A>
struct RowOutput {
  A max, factor, at_target;
  bool is_zero;
};

template <class T, class A = Accumulator<T>>
struct Rows {
  int64_t count, width, ignore_index;
  Shard shard;
  Margin<A> margin;
  RangeCheck range;
  const T* logits;
  Indices labels;
  const A* d_loss;
  A* loss;
  T* out;
  int64_t* columns;  // of the targets that this rank holds, else -1
  MaxAndSum<A>* others;
  Share<A>*own, *all;
  RowOutput<A>* outputs;

  __device__ Target<A> target(int64_t row) const {
    if (columns[row] < 0) return {A(-INFINITY), 0};
    return margin.target(A(logits[row * width + columns[row]]));
  }
};

template <class T>
__global__ void find_columns_kernel(Rows<T> rows) {
  const int64_t row = thread_index();
  if (row >= rows.count) return;
  const int64_t label = rows.labels[row];
  rows.columns[row] = label == rows.ignore_index ? -1 : rows.shard.place_of(label, rows.width);
  rows.others[row] = MaxAndSum<Accumulator<T>>::empty();
}

template <class T, class A = Accumulator<T>>
__global__ void share_kernel(Rows<T> rows) {
  const int64_t row = thread_index();
  if (row >= rows.count) return;
  const MaxAndSum<A> others = rows.others[row];
  const A max =
      others.sum == 0 ? kLowest<A> : fmax(others.max * std::abs(rows.margin.scale), kLowest<A>);
  rows.own[row] = {max, others.sum, rows.target(row).logit, A(rows.columns[row] >= 0)};
}

template <class T, class A = Accumulator<T>>
__global__ void join_kernel(Rows<T> rows) {
  const int64_t row = thread_index();
  if (row >= rows.count) return;
  const Share<A> whole = join_shares(rows.all, rows.shard.ranks, rows.count, row);
  const RowSoftmax<A> softmax = shared_softmax(rows.own[row], whole);
  const bool ignored = rows.labels[row] == rows.ignore_index;
  const bool counts = !ignored && whole.owners == 1;
  if (!counts && !ignored) rows.range.report(row, rows.labels[row]);
  if (rows.loss) rows.loss[row] = counts ? softmax.loss : ignored ? A(0) : A(NAN);
  const A factor = rows.d_loss ? rows.d_loss[row] * rows.margin.scale : A(1);
  rows.outputs[row] = {rows.margin.scale < 0 ? -rows.others[row].max : rows.others[row].max,
                       factor * softmax.others_weight,
                       rows.d_loss ? -factor * softmax.others_probability * rows.target(row).slope
                                   : softmax.target_probability,
                       rows.d_loss && !counts};
}

// One block for each of a row's `chunks`.
template <class T, class A = Accumulator<T>>
__global__ void __launch_bounds__(kBlock) write_kernel(Rows<T> rows, int64_t chunks, A rate) {
  const int64_t row = blockIdx.x / chunks, target = rows.columns[row];
  const int64_t first = blockIdx.x % chunks * kBlock * kThreadValues + threadIdx.x;
  const RowOutput<A> output = rows.outputs[row];
  A x[kThreadValues];
#pragma unroll
  for (int i = 0; i < kThreadValues; ++i) {
    const int64_t column = first + i * kBlock;
    x[i] = column < rows.width ? A(rows.logits[row * rows.width + column]) : A(0);
  }
#pragma unroll
  for (int i = 0; i < kThreadValues; ++i) {
    const int64_t column = first + i * kBlock;
    const A value =
        column == target ? output.at_target : fast_exp2((x[i] - output.max) * rate) * output.factor;
    if (column < rows.width) rows.out[row * rows.width + column] = T(output.is_zero ? A(0) : value);
  }
}

}  // namespace

void sharded_margin_cross_entropy(const Call& call, Context& context) {
  const MarginArgs args(call);
  const Peers peers = args.shard.peers(call, Peers::kDevice, context.stream);
  with_float_type(args.logits.type, [&](auto t) {
    using T = decltype(t);
    using A = Accumulator<T>;
    const Rows<T> rows{args.rows,
                       args.width,
                       args.ignore_index,
                       args.shard,
                       args.margin<A>(),
                       context.range_check(MarginArgs::kLabelInput, kHeldByOneRank),
                       args.logits.as<T>(),
                       args.label.indices(),
                       args.d_loss.as<A>(),
                       args.loss.as<A>(),
                       args.out.as<T>(),
                       context.take<int64_t>(args.rows),
                       context.take<MaxAndSum<A>>(args.rows),
                       context.take<Share<A>>(args.rows),
                       context.take<Share<A>>(args.rows * args.shard.ranks),
                       context.take<RowOutput<A>>(args.rows)};
    const Grid each_row{ceil_div(args.rows, kBlock)};
    context.launch(find_columns_kernel<T>, each_row, rows);
    if (args.width > 0) reduce_other_classes(args, rows.columns, rows.others, context);
    context.launch(share_kernel<T>, each_row, rows);
    peers.gather(rows.own, rows.all, args.rows * sizeof(Share<A>));
    context.launch(join_kernel<T>, each_row, rows);
    if (!args.out.present()) return;
    const int64_t chunks = ceil_div(args.width, kBlock * kThreadValues);
    const A rate = rate_of(rows.margin.scale);
    context.launch(write_kernel<T>, {args.rows * chunks}, rows, chunks,
                   rows.margin.scale < 0 ? -rate : rate);
  });
}

size_t sharded_margin_cross_entropy_workspace(const Call& call) {
  const MarginArgs args(call);
  return room_for<int64_t>(args.rows) + room_for<MaxAndSum<double>>(args.rows) +
         room_for<Share<double>>(args.rows) +
         room_for<Share<double>>(args.rows * args.shard.ranks) +
         room_for<RowOutput<double>>(args.rows) +
         rows_workspace(args.rows, args.width, args.logits.type, 1);
}

}  // namespace arctune::cuda
