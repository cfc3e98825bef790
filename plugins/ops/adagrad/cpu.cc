#include <algorithm>
#include <vector>

#include "core/checks.h"
#include "cpu/dispatch.h"
#include "cpu/parallel.h"
#include "ops/adagrad/adagrad.h"

namespace arctune::cpu {
namespace {

// Weights are shared among threads, and repeated rows summed, in pieces of this many.
constexpr int64_t kPiece = 1024;

// How many entries ahead a sparse update starts to fetch rows.
constexpr int64_t kLookahead = 16;

template <class T>
T* data_or_null(const Tensor& tensor) {
  return tensor.present() ? tensor.as<T>() : nullptr;
}

template <class T, class A = Accumulator<T>>
AdagradSpan<T> span_of(const AdagradArgs& args) {
  return {args.param.as<T>(),
          args.moment.as<A>(),
          data_or_null<A>(args.master),
          args.param_out.as<T>(),
          args.moment_out.as<A>(),
          data_or_null<A>(args.master_out),
          *args.learning_rate.as<A>(),
          args.grad_scale.present() ? *args.grad_scale.as<A>() : A(1),
          A(args.epsilon)};
}

void copy_state(const AdagradArgs& args, const Context& context) {
  parallel_copy(context, args.param_out.data, args.param.data, args.param_out.bytes());
  parallel_copy(context, args.moment_out.data, args.moment.data, args.moment_out.bytes());
  parallel_copy(context, args.master_out.data, args.master.data, args.master_out.bytes());
}

template <class T>
void update_all(const Kernels<T>& kernels, const AdagradArgs& args, const Context& context) {
  const AdagradSpan<T> span = span_of<T>(args);
  if (span.grad_scale == 0) return copy_state(args, context);
  const int64_t size = args.param.size();
  parallel_ranges(context, ceil_div(size, kPiece), kPiece, [&](int64_t begin, int64_t end) {
    const int64_t offset = begin * kPiece;
    kernels.adagrad(span, offset, std::min(end * kPiece, size) - offset,
                    args.grad.as<T>() + offset);
  });
}

struct Entry {
  int64_t row, position;
};

// By row, then by position: a radix sort, over the digits that rows below `limit` can have.
std::vector<Entry> sorted_entries(const Tensor& rows, int64_t limit) {
  constexpr int kDigitBits = 8, kDigits = 1 << kDigitBits;
  std::vector<Entry> entries(rows.size()), sorted(entries.size());
  const Indices values = rows.indices();
  for (size_t i = 0; i < entries.size(); ++i) entries[i] = {values[i], int64_t(i)};
  for (int shift = 0; (limit - 1) >> shift > 0; shift += kDigitBits) {
    const auto digit = [&](const Entry& entry) { return entry.row >> shift & (kDigits - 1); };
    int64_t next[kDigits + 1] = {};
    for (const Entry& entry : entries) ++next[digit(entry) + 1];
    for (int i = 0; i < kDigits; ++i) next[i + 1] += next[i];
    for (const Entry& entry : entries) sorted[next[digit(entry)]++] = entry;
    entries.swap(sorted);
  }
  return entries;
}

template <class T, class A = Accumulator<T>>
class SparseUpdate {
 public:
  SparseUpdate(const Kernels<T>& kernels, const AdagradArgs& args)
      : kernels_(kernels),
        span_(span_of<T>(args)),
        grad_(args.grad.as<T>()),
        width_(args.row_width()),
        entries_(sorted_entries(args.rows, args.param.shape[0])),
        count_(entries_.size()) {}

  void run(const Context& context) const {
    if (span_.grad_scale == 0) return;
    const int64_t pieces = ceil_div(width_, kPiece);
    // A row is a cache miss, however narrow it is.
    const int64_t work = std::clamp<int64_t>(width_, 32, kPiece);
    parallel_ranges(context, count_ * pieces, work, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const int64_t entry = pieces == 1 ? i : i / pieces;
        update_piece(entry, (i - entry * pieces) * kPiece);
      }
    });
  }

 private:
  const T* grad_of(int64_t entry) const { return grad_ + entries_[entry].position * width_; }

  // The first entry of a row does the work of all its repeats.
  void update_piece(int64_t entry, int64_t column) const {
    if (column == 0 && entry + kLookahead < count_) prefetch_row(entry + kLookahead);
    const int64_t row = entries_[entry].row;
    const auto repeats = [&](int64_t other) {
      return other < count_ && entries_[other].row == row;
    };
    if (entry > 0 && repeats(entry - 1)) return;
    const int64_t offset = row * width_ + column;
    const int64_t size = std::min(kPiece, width_ - column);
    if (!repeats(entry + 1)) return kernels_.adagrad(span_, offset, size, grad_of(entry) + column);
    alignas(64) A total[kPiece];
    kernels_.widen(grad_of(entry) + column, size, total);
    while (repeats(++entry)) kernels_.accumulate(grad_of(entry) + column, size, total);
    kernels_.adagrad_summed(span_, offset, size, total);
  }

  // GCC removes a call of a function that only prefetches.
  [[gnu::always_inline]] void prefetch_row(int64_t entry) const {
    const int64_t offset = entries_[entry].row * width_;
    __builtin_prefetch(grad_of(entry));
    __builtin_prefetch(span_.param_out + offset);
    __builtin_prefetch(span_.moment + offset);
    if (span_.master) __builtin_prefetch(span_.master + offset);
  }

  const Kernels<T>& kernels_;
  AdagradSpan<T> span_;
  const T* grad_;
  int64_t width_;
  std::vector<Entry> entries_;
  int64_t count_;
};

}  // namespace

void adagrad(const Call& call, const Context& context) {
  const AdagradArgs args(call, /*sparse=*/false);
  with_kernels(args.param.type, [&](const auto& kernels) { update_all(kernels, args, context); });
}

void sparse_adagrad(const Call& call, const Context& context) {
  const AdagradArgs args(call, /*sparse=*/true);
  expect_in_range(call, AdagradArgs::kRowsInput, args.param.shape[0]);
  with_kernels(args.param.type, [&](const auto& kernels) {
    const SparseUpdate update(kernels, args);
    copy_state(args, context);
    update.run(context);
  });
}

}  // namespace arctune::cpu
