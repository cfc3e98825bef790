#include <cstring>
#include <limits>

#include "core/checks.h"
#include "cpu/dispatch.h"
#include "cpu/softmax_reduction.h"
#include "ops/margin_cross_entropy/margin_cross_entropy.h"
#include "ops/margin_cross_entropy/shares.h"

namespace arctune::cpu {
namespace {

// What a row's output is made of, once the ranks have met.
template <class A>
struct RowOutput {
  int64_t column = -1;  // of the target, if this rank holds it
  A weight = 0, at_target = 0;
  bool is_zero = false;
};

// One sweep over a rank's classes. With no `out` it finds the shares; with one it writes the rows.
template <class T, class A = Accumulator<T>>
class Sweep final : public SoftmaxReduction<T> {
  using Base = SoftmaxReduction<T>;

 public:
  Sweep(const Kernels<T>& kernels, const MarginArgs& args, T* out, const RowOutput<A>* rows,
        Share<A>* shares)
      : Base(kernels, args.logits.as<T>(), out),
        scale_(args.margin<A>().scale),
        rows_(rows),
        shares_(shares) {}

  void join(const Tile& tile, Partials<A> partials) const override {
    for (int line = 0; line < tile.height; ++line) {
      const int64_t row = tile.first_line + line;
      const auto [max, sum] = Base::join_line(partials, line);
      shares_[row].others_max = max;
      shares_[row].others_sum = sum;
      Base::set_weight(partials, line, rows_[row].weight);
    }
  }

  void write(const Tile& tile, Partials<A> partials, A* staged) const override {
    if (!this->out_) return;
    Base::write(tile, partials, staged);
    for (int line = 0; line < tile.height; ++line) {
      const RowOutput<A>& row = rows_[tile.first_line + line];
      T* out = this->out_ + tile.offset + line * tile.stride;
      const int column = column_in(tile, line);
      if (column >= 0) store_one(this->kernels_, out + column, row.at_target);
      if (row.is_zero) std::memset(out, 0, tile.width * sizeof(T));
    }
  }

 private:
  int column_in(const Tile& tile, int line) const {
    const int64_t column = rows_[tile.first_line + line].column - tile.first_position;
    return column >= 0 && column < tile.width ? int(column) : -1;
  }

  void exponentiate(const Tile& tile, const T* out, A* staged, A* max, A* sum) const override {
    int skip[kMaxTileLines];
    for (int line = 0; line < tile.height; ++line) skip[line] = column_in(tile, line);
    this->kernels_.exponentiate_others(tile, this->x_, out, scale_, skip, staged, max, sum);
  }

  A scale_;
  const RowOutput<A>* rows_;
  Share<A>* shares_;
};

template <class T, class A = Accumulator<T>>
void run(const Kernels<T>& kernels, const MarginArgs& args, const Context& context) {
  const Margin<A> margin = args.margin<A>();
  const Indices labels = args.label.indices();
  std::vector<RowOutput<A>> rows(args.rows);
  std::vector<Share<A>> own(args.rows, {std::numeric_limits<A>::lowest(), 0, -INFINITY, 0});
  std::vector<A> slopes(args.rows);
  const auto sweep = [&](T* out) {
    if (args.logits.size() == 0) return;
    Sweep<T>(kernels, args, out, rows.data(), own.data()).run(context, {args.rows, args.width});
  };

  for (int64_t row = 0; row < args.rows; ++row) {
    const int64_t column = args.shard.place_of(labels[row], args.width);
    if (labels[row] == args.ignore_index || column < 0) continue;
    const Target<A> target =
        margin.target(load_one(kernels, args.logits.as<T>() + row * args.width + column));
    rows[row].column = column;
    own[row].target_logit = target.logit;
    own[row].owners = 1;
    slopes[row] = target.slope;
  }
  sweep(nullptr);
  const std::vector<Share<A>> whole =
      exchange_shares(args.call, args.shard, own, MarginArgs::kLabelInput, args.ignore_index);

  const bool is_gradient = args.d_loss.present();
  for (int64_t row = 0; row < args.rows; ++row) {
    const bool ignored = labels[row] == args.ignore_index;
    const RowSoftmax<A> softmax = shared_softmax(own[row], whole[row]);
    const A factor = is_gradient ? args.d_loss.as<A>()[row] * margin.scale : A(1);
    if (args.loss.present()) args.loss.as<A>()[row] = ignored ? 0 : softmax.loss;
    rows[row].weight = factor * softmax.others_weight;
    rows[row].at_target = is_gradient ? -factor * softmax.others_probability * slopes[row]
                                      : softmax.target_probability;
    rows[row].is_zero = ignored && is_gradient;
  }
  if (args.out.present()) sweep(args.out.as<T>());
}

}  // namespace

template <class A>
std::vector<Share<A>> exchange_shares(const Call& call, const Shard& shard,
                                      const std::vector<Share<A>>& own, int label_input,
                                      int64_t ignore_index) {
  const Peers peers = shard.peers(call, Peers::kHost);
  const int64_t rows = own.size();
  std::vector<Share<A>> all(shard.ranks * rows, {0, 0, 0, NAN}), whole(rows);
  peers.gather(own.data(), all.data(), rows * sizeof(Share<A>));
  const Indices labels = call.in[label_input].indices();
  for (int64_t row = 0; row < rows; ++row) {
    whole[row] = join_shares(all.data(), shard.ranks, rows, row);
    if (std::isnan(whole[row].owners)) {
      fail(call.op->name, ": the ranks disagree on the number of rows, or on their type");
    }
    if (whole[row].owners != 1 && labels[row] != ignore_index) {
      fail(out_of_range_message(*call.op, label_input, row, labels[row], kHeldByOneRank));
    }
  }
  return whole;
}

template std::vector<Share<float>> exchange_shares(const Call&, const Shard&,
                                                   const std::vector<Share<float>>&, int, int64_t);

void sharded_margin_cross_entropy(const Call& call, const Context& context) {
  const MarginArgs args(call);
  with_kernels(args.logits.type, [&](const auto& kernels) { run(kernels, args, context); });
}

}  // namespace arctune::cpu
