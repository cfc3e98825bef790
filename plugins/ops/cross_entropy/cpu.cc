#include <algorithm>
#include <cmath>

#include "core/checks.h"
#include "cpu/dispatch.h"
#include "cpu/parallel.h"
#include "cpu/reduction.h"
#include "ops/cross_entropy/cross_entropy.h"

namespace arctune::cpu {
namespace {

// A hard label costs a cache miss: about as much as this many adjacent elements.
constexpr int64_t kLabelElements = 32;

template <class T, class A = Accumulator<T>>
class SoftLossReduction final : public Reduction<A> {
 public:
  SoftLossReduction(const Kernels<T>& kernels, const CrossEntropyArgs& args)
      : kernels_(kernels), args_(args) {}

  void reduce(const Tile& tile, Partials<A> partials, A*) const override {
    kernels_.soft_cross_entropy(tile, args_.x.as<T>(), args_.label.as<T>(), A(kLogLimit),
                                partials.slot(kLoss));
  }

  void join(const Tile& tile, Partials<A> partials) const override {
    A* loss = args_.out.as<A>() + tile.first_line;
    for (int row = 0; row < tile.height; ++row) loss[row] = partials.sum_over_blocks(kLoss, row);
  }

 private:
  enum { kLoss };

  const Kernels<T>& kernels_;
  const CrossEntropyArgs& args_;
};

template <class T, class A = Accumulator<T>>
void soft_gradient(const Kernels<T>& kernels, const CrossEntropyArgs& args,
                   const Context& context) {
  const Tiling tiling(args.rows, args.width);
  const int64_t blocks = tiling.blocks();
  parallel_ranges(
      context, tiling.groups() * blocks, tiling.tile_elements(), [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) {
          const Tile tile = tiling.tile(i / blocks, i % blocks);
          kernels.soft_cross_entropy_grad(tile, args.x.as<T>(), args.label.as<T>(),
                                          args.d_loss.as<A>() + tile.first_line, args.out.as<T>());
        }
      });
}

// Calls visit(row, offset of its label's element) for each row that is not ignored.
template <class Visit>
void each_label(const CrossEntropyArgs& args, const Context& context, Visit visit) {
  const Indices labels = args.label.indices();
  parallel_ranges(context, args.rows, kLabelElements, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      if (labels[row] != args.ignore_index) visit(row, row * args.width + labels[row]);
    }
  });
}

template <class T, class A = Accumulator<T>>
void hard_loss(const Kernels<T>& kernels, const CrossEntropyArgs& args, const Context& context) {
  each_label(args, context, [&](int64_t row, int64_t offset) {
    const A log = std::log(load_one(kernels, args.x.as<T>() + offset));
    args.out.as<A>()[row] = 0 - std::clamp(log, A(-kLogLimit), A(kLogLimit));
  });
}

template <class T, class A = Accumulator<T>>
void hard_gradient(const Kernels<T>& kernels, const CrossEntropyArgs& args,
                   const Context& context) {
  each_label(args, context, [&](int64_t row, int64_t offset) {
    const A probability = load_one(kernels, args.x.as<T>() + offset);
    store_one(kernels, args.out.as<T>() + offset, -args.d_loss.as<A>()[row] / probability);
  });
}

// Zeroes the output, unless soft labels will fill it, and returns whether there is more to do.
bool prepare_output(const Call& call, const CrossEntropyArgs& args, const Context& context) {
  if (!args.soft_label) {
    expect_in_range(call, CrossEntropyArgs::kLabelInput, args.width, &args.ignore_index);
  }
  if (!args.soft_label || args.width == 0) parallel_zero(context, args.out.data, args.out.bytes());
  return args.width > 0;
}

}  // namespace

void cross_entropy(const Call& call, const Context& context) {
  const CrossEntropyArgs args(call);
  if (!prepare_output(call, args, context)) return;
  with_kernels(args.x.type, [&](const auto& kernels) {
    if (!args.soft_label) return hard_loss(kernels, args, context);
    SoftLossReduction(kernels, args).run(context, Tiling(args.rows, args.width));
  });
}

void cross_entropy_grad(const Call& call, const Context& context) {
  const CrossEntropyArgs args(call);
  if (!prepare_output(call, args, context)) return;
  with_kernels(args.x.type, [&](const auto& kernels) {
    args.soft_label ? soft_gradient(kernels, args, context) : hard_gradient(kernels, args, context);
  });
}

}  // namespace arctune::cpu
