// The operands of the matrix kernel. Every instruction set's code includes this file, so it holds
// data only (see kernels.h).
#pragma once

#include <cstdint>

namespace arctune::cpu {

constexpr int kMaxPanel = 32;

// out = keep * out + left * right, for one panel of columns.
struct PanelProduct {
  const float* left;  // [rows, depth], with these strides
  int64_t row_stride, depth_stride;
  int64_t rows, depth;  // `rows` is rounded up to whole tiles, which both sides must have room for
  const float* right;   // [depth, panel]
  float* out;           // [rows, panel]
  int64_t out_stride;
  const float* keep;  // [panel]; null overwrites `out`
};

struct MatrixKernels {
  int panel, tile_rows;  // the part of a product that fits in registers

  void (*multiply)(const PanelProduct&);
  float (*dot)(const float* x, const float* y, int64_t count);
  // out = a * x + b * y
  void (*combine)(float a, const float* x, float b, const float* y, int64_t count, float* out);
  // total = weight * from, plus itself unless `first`: [rows, panel], with a weight for each
  // column.
  void (*add_columns)(const float* from, int64_t rows, const float* weight, bool first,
                      float* total);

  // Takes more rows [rows, panel] into each column's running max and sum. They become
  // exp(logit - max), and `keep` is the factor that moves earlier rows to the new max.
  void (*extend_softmax)(float* logits, int64_t rows, float* max, float* sum, float* keep);
  // logits = weight * exp(logits - shift), with one weight and shift for each column.
  void (*weighted_powers)(float* logits, int64_t rows, int64_t stride, const float* shift,
                          const float* weight);
};

}  // namespace arctune::cpu
