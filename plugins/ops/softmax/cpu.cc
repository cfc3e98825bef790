#include "cpu/dispatch.h"
#include "cpu/parallel.h"
#include "cpu/softmax_reduction.h"
#include "ops/softmax/softmax.h"

namespace arctune::cpu {
namespace {

template <class T, class A = Accumulator<T>>
class SoftmaxGradReduction final : public Reduction<A> {
 public:
  SoftmaxGradReduction(const Kernels<T>& kernels, const Call& call)
      : kernels_(kernels),
        y_(call.in[0].as<T>()),
        d_y_(call.in[1].as<T>()),
        d_x_(call.out[0].as<T>()) {}

  void reduce(const Tile& tile, Partials<A> partials, A*) const override {
    kernels_.dot_lines(tile, y_, d_y_, partials.slot(kDot));
  }

  void join(const Tile& tile, Partials<A> partials) const override {
    if (partials.blocks == 1) return;
    for (int line = 0; line < tile.line_count; ++line) {
      const A dot = partials.sum_over_blocks(kDot, line);
      for (int64_t block = 0; block < partials.blocks; ++block) {
        partials.slot(kDot, block)[line] = dot;
      }
    }
  }

  void write(const Tile& tile, Partials<A> partials, A*) const override {
    kernels_.softmax_grad(tile, y_, d_y_, partials.slot(kDot), d_x_);
  }

 private:
  enum { kDot };

  const Kernels<T>& kernels_;
  const T* y_;
  const T* d_y_;
  T* d_x_;
};

Tiling tiling_of(const Call& call) {
  const AxisSplit split = split_at_axis(call);
  return {split.outer, split.width, split.inner};
}

template <class T>
void run_softmax(const Kernels<T>& kernels, const Call& call, const Context& context) {
  SoftmaxReduction<T>(kernels, call.in[0].as<T>(), call.out[0].as<T>())
      .run(context, tiling_of(call));
}

template <class T>
void run_softmax_grad(const Kernels<T>& kernels, const Call& call, const Context& context) {
  const AxisSplit split = split_at_axis(call);
  const Tiling tiling = tiling_of(call);
  if (split.inner > 1 || tiling.blocks() > 1) {
    return SoftmaxGradReduction(kernels, call).run(context, tiling);
  }
  parallel_ranges(context, split.outer, split.width, [&](int64_t begin, int64_t end) {
    const int64_t start = begin * split.width;
    kernels.softmax_grad_rows(end - begin, split.width, call.in[0].as<T>() + start,
                              call.in[1].as<T>() + start, call.out[0].as<T>() + start);
  });
}

}  // namespace

void softmax(const Call& call, const Context& context) {
  if (call.in[0].size() == 0) return;
  with_kernels(call.in[0].type, [&](const auto& kernels) { run_softmax(kernels, call, context); });
}

void softmax_grad(const Call& call, const Context& context) {
  if (call.in[0].size() == 0) return;
  with_kernels(call.in[0].type,
               [&](const auto& kernels) { run_softmax_grad(kernels, call, context); });
}

}  // namespace arctune::cpu
