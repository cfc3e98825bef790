// The vector kernels on panels of a float32 matrix.
#pragma once

#include "cpu/matrix.h"
#include "cpu/vector_math.h"
#include "cpu/vector_memory.h"

namespace arctune::cpu {
namespace {

using Floats = Vector<float>;

// Two vectors a row. Six rows leave four of sixteen registers to the operands.
constexpr int kPanel = 2 * kLanes<float>;
constexpr int kTileRows = kVectorBytes == 64 ? 8 : 6;
static_assert(kPanel <= kMaxPanel);

template <int... kRow>
ARCTUNE_INLINE void multiply_tile(const PanelProduct& product, const float* left, float* out,
                                  std::integer_sequence<int, kRow...>) {
  Floats low[kTileRows] = {}, high[kTileRows] = {};
  const float* right = product.right;
  for (int64_t k = 0; k < product.depth; ++k, left += product.depth_stride, right += kPanel) {
    const Floats right_low = load(right), right_high = load(right + kLanes<float>);
    const auto add_row = [&](int row) ARCTUNE_INLINE_LAMBDA {
      const Floats factor = broadcast(left[row * product.row_stride]);
      low[row] = multiply_add(factor, right_low, low[row]);
      high[row] = multiply_add(factor, right_high, high[row]);
    };
    (add_row(kRow), ...);
  }
  const auto finish = [&](int row, int column, Floats sum) ARCTUNE_INLINE_LAMBDA {
    float* to = out + row * product.out_stride + column;
    store(to, product.keep ? multiply_add(load(product.keep + column), load(to), sum) : sum);
  };
  ((finish(kRow, 0, low[kRow]), finish(kRow, kLanes<float>, high[kRow])), ...);
}

void multiply_panel(const PanelProduct& given) {
  const PanelProduct product = given;  // a copy that stores cannot alias
  for (int64_t row = 0; row < product.rows; row += kTileRows) {
    multiply_tile(product, product.left + row * product.row_stride,
                  product.out + row * product.out_stride,
                  std::make_integer_sequence<int, kTileRows>{});
  }
}

float dot_product(const float* x, const float* y, int64_t count) {
  return sum_vectors<float>(count, [&](int64_t i, auto extent) ARCTUNE_INLINE_LAMBDA {
    return load(x + i, extent) * load(y + i, extent);
  });
}

void combine(float a, const float* x, float b, const float* y, int64_t count, float* out) {
  each_vector<float>(0, count, [&](int64_t i, auto extent) ARCTUNE_INLINE_LAMBDA {
    store(out + i, a * load(x + i, extent) + b * load(y + i, extent), extent);
  });
}

void add_columns(const float* from, int64_t rows, const float* weight, bool first, float* total) {
  for (int64_t i = 0; i < rows * kPanel; i += kLanes<float>) {
    const Floats before = first ? Floats{} : load(total + i);
    store(total + i, multiply_add(load(weight + i % kPanel), load(from + i), before));
  }
}

void extend_softmax(float* logits, int64_t rows, float* max, float* sum, float* keep) {
  for (int column = 0; column < kPanel; column += kLanes<float>) {
    Floats largest = load(max + column), added = {};
    for (int64_t row = 0; row < rows; ++row) {
      largest = larger(largest, load(logits + row * kPanel + column));
    }
    for (int64_t row = 0; row < rows; ++row) {
      float* at = logits + row * kPanel + column;
      const Floats power = exp_nonpositive(load(at) - largest);
      store(at, power);
      added += power;
    }
    const Floats kept = exp_nonpositive(load(max + column) - largest);
    store(keep + column, kept);
    store(max + column, largest);
    store(sum + column, multiply_add(kept, load(sum + column), added));
  }
}

void weighted_powers(float* logits, int64_t rows, int64_t stride, const float* shift,
                     const float* weight) {
  for (int64_t row = 0; row < rows; ++row, logits += stride) {
    for (int column = 0; column < kPanel; column += kLanes<float>) {
      const Floats exponent = load(logits + column) - load(shift + column);
      const Floats power = exp_nonpositive(exponent > 0 ? Floats{} : exponent);
      store(logits + column, load(weight + column) * power);
    }
  }
}

constexpr MatrixKernels kMatrixKernels = {kPanel,  kTileRows,   multiply_panel, dot_product,
                                          combine, add_columns, extend_softmax, weighted_powers};

}  // namespace
}  // namespace arctune::cpu
