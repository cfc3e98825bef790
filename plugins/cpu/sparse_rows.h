// Updates of some rows of a table, from a gradient that may name a row many times.
#pragma once

#include <algorithm>
#include <vector>

#include "core/tensor.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"

namespace arctune::cpu {

struct RowEntry {
  int64_t row, position;
};

// By row, then by position. Every row is in [0, limit).
std::vector<RowEntry> sorted_entries(const Tensor& rows, int64_t limit);

template <class T, class A = Accumulator<T>>
class SparseRows {
 public:
  template <class Span, class Gradient>
  using Update = void (*)(const Span&, int64_t offset, int64_t count, const Gradient*);

  SparseRows(const Kernels<T>& kernels, const Tensor& table, const Tensor& rows, const Tensor& grad)
      : kernels_(kernels),
        grad_(grad.as<T>()),
        width_(table.shape.slice(1, table.shape.rank).size()),
        entries_(sorted_entries(rows, table.shape[0])),
        count_(entries_.size()) {}

  // Applies `single` to the rows that are named once, and `summed` to the others, whose gradients
  // are added in order of position. The rows of `tables`, which may be null, are fetched ahead.
  template <class Span, class... Tables>
  void update(const Context& context, const Span& span, Update<Span, T> single,
              Update<Span, A> summed, const Tables*... tables) const {
    const int64_t pieces = ceil_div(width_, kPiece);
    // A row is a cache miss, however narrow it is.
    const int64_t work = std::clamp<int64_t>(width_, 32, kPiece);
    parallel_ranges(context, count_ * pieces, work, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const int64_t entry = pieces == 1 ? i : i / pieces, column = (i - entry * pieces) * kPiece;
        if (const int64_t ahead = entry + kLookahead; column == 0 && ahead < count_) {
          __builtin_prefetch(grad_of(ahead));
          ((tables ? __builtin_prefetch(tables + entries_[ahead].row * width_) : void()), ...);
        }
        update_piece(span, single, summed, entry, column);
      }
    });
  }

 private:
  // Rows are shared among threads, and repeats summed, in pieces of this many elements.
  static constexpr int64_t kPiece = 1024;
  static constexpr int64_t kLookahead = 16;  // in entries

  const T* grad_of(int64_t entry) const { return grad_ + entries_[entry].position * width_; }

  // The first entry of a row does the work of all its repeats.
  template <class Span>
  void update_piece(const Span& span, Update<Span, T> single, Update<Span, A> summed, int64_t entry,
                    int64_t column) const {
    const int64_t row = entries_[entry].row;
    const auto repeats = [&](int64_t other) {
      return other < count_ && entries_[other].row == row;
    };
    if (entry > 0 && repeats(entry - 1)) return;
    const int64_t offset = row * width_ + column;
    const int64_t size = std::min(kPiece, width_ - column);
    if (!repeats(entry + 1)) return single(span, offset, size, grad_of(entry) + column);
    alignas(64) A total[kPiece];
    kernels_.widen(grad_of(entry) + column, size, total);
    while (repeats(++entry)) kernels_.accumulate(grad_of(entry) + column, size, total);
    summed(span, offset, size, total);
  }

  const Kernels<T>& kernels_;
  const T* grad_;
  int64_t width_;
  std::vector<RowEntry> entries_;
  int64_t count_;
};

}  // namespace arctune::cpu
