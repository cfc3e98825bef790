#include <cstring>

#include "core/checks.h"
#include "cpu/dispatch.h"
#include "cpu/parallel.h"
#include "cpu/softmax_reduction.h"
#include "ops/margin_cross_entropy/margin_cross_entropy.h"

namespace arctune::cpu {
namespace {

// The softmax of each row without its target, which joins at the end.
template <class T, class A = Accumulator<T>>
class MarginReduction final : public SoftmaxReduction<T> {
  using Base = SoftmaxReduction<T>;

 public:
  MarginReduction(const Kernels<T>& kernels, const MarginArgs& args, const Tiling& tiling)
      : Base(kernels, args.logits.as<T>(), args.out.present() ? args.out.as<T>() : nullptr),
        margin_(args.margin<A>()),
        labels_(args.label.indices()),
        ignore_index_(args.ignore_index),
        d_loss_(args.d_loss.present() ? args.d_loss.as<A>() : nullptr),
        loss_(args.loss.present() ? args.loss.as<A>() : nullptr),
        block_length_(tiling.block_length()) {}

  void reduce(const Tile& tile, Partials<A> partials, A* staged) const override {
    // First, as the output may be the input.
    for (int row = 0; row < tile.height; ++row) {
      const int column = target_column(tile, row);
      if (column < 0) continue;
      const T* cosine = this->x_ + tile.offset + row * tile.stride + column;
      partials.slot(kTarget)[row] = load_one(this->kernels_, cosine);
    }
    Base::reduce(tile, partials, staged);
  }

  void join(const Tile& tile, Partials<A> partials) const override {
    const auto at_target = [&](int row, int64_t label) -> A& {
      return partials.slot(kTarget, partials.blocks > 1 ? label / block_length_ : 0)[row];
    };
    TargetJoins<A> rows;
    A slope[kMaxTileLines];
    for (int row = 0; row < tile.height; ++row) {
      const int64_t label = labels_[tile.first_line + row];
      const Target<A> target =
          label == ignore_index_ ? kNoTarget : margin_.target(at_target(row, label));
      const auto [max, sum] = Base::join_line(partials, row);
      rows.target_logit[row] = target.logit;
      rows.others_max[row] = max;
      rows.others_sum[row] = sum;
      slope[row] = target.slope;
    }
    this->kernels_.join_targets(tile.height, rows);
    for (int row = 0; row < tile.height; ++row) {
      const int64_t index = tile.first_line + row;
      const int64_t label = labels_[index];
      const A factor = d_loss_ ? d_loss_[index] * margin_.scale : A(1);
      Base::set_weight(partials, row, factor * rows.others_weight[row]);
      if (loss_) loss_[index] = label == ignore_index_ ? 0 : rows.loss[row];
      if (label == ignore_index_) continue;
      at_target(row, label) = d_loss_ ? -factor * rows.others_probability[row] * slope[row]
                                      : rows.target_probability[row];
    }
  }

  void write(const Tile& tile, Partials<A> partials, A* staged) const override {
    if (!this->out_) return;
    Base::write(tile, partials, staged);
    for (int row = 0; row < tile.height; ++row) {
      T* out = this->out_ + tile.offset + row * tile.stride;
      const int column = target_column(tile, row);
      if (column >= 0) {
        store_one(this->kernels_, out + column, partials.slot(kTarget)[row]);
      } else if (d_loss_ && labels_[tile.first_line + row] == ignore_index_) {
        std::memset(out, 0, tile.width * sizeof(T));
      }
    }
  }

 private:
  // In the block that holds the target: its cosine, and after join its output.
  static constexpr int kTarget = Base::kFreeSlot;

  // In an ignored row all classes are among the others.
  static constexpr Target<A> kNoTarget = {-INFINITY, 0};

  // -1 where the row is ignored or its target lies in another block.
  int target_column(const Tile& tile, int row) const {
    const int64_t label = labels_[tile.first_line + row];
    if (label == ignore_index_) return -1;
    const int64_t column = label - tile.first_position;
    return column >= 0 && column < tile.width ? int(column) : -1;
  }

  void exponentiate(const Tile& tile, const T* out, A* staged, A* max, A* sum) const override {
    int skip[kMaxTileLines];
    for (int row = 0; row < tile.height; ++row) skip[row] = target_column(tile, row);
    this->kernels_.exponentiate_others(tile, this->x_, out, margin_.scale, skip, staged, max, sum);
  }

  Margin<A> margin_;
  Indices labels_;
  int64_t ignore_index_;
  const A* d_loss_;  // null in the forward op
  A* loss_;
  int64_t block_length_;
};

}  // namespace

void margin_cross_entropy(const Call& call, const Context& context) {
  const MarginArgs args(call);
  expect_in_range(call, MarginArgs::kLabelInput, args.width, &args.ignore_index);
  if (args.width == 0) return parallel_zero(context, args.loss.data, args.loss.bytes());
  const Tiling tiling(args.rows, args.width);
  with_kernels(args.logits.type, [&](const auto& kernels) {
    MarginReduction(kernels, args, tiling).run(context, tiling);
  });
}

}  // namespace arctune::cpu
