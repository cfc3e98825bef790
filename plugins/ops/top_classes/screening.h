// The operands of TopClasses' vector kernels. Data only (see cpu/kernels.h).
#pragma once

#include <cstdint>

#include "cpu/float_types.h"

namespace arctune::cpu {

// Which pairs of a centre and an embedding may reach the embedding's floor. A pair's score is at
// most factor * step * product + reach * slack.
struct Screen {
  const float* products;  // [centres, panel]
  int64_t centres;
  const float *factor, *reach;        // [centres]
  const float *step, *slack, *floor;  // [panel]
};

struct ScreeningKernels {
  // The products that scores are made from. The order of a sum depends on `width` alone.
  float (*dot_float)(const float* x, const float* centre, int64_t width);
  float (*dot_half)(const float* x, const Float16* centre, int64_t width);
  float (*dot_codes)(const float* x, const int8_t* centre, int64_t width);

  // out[centres] = codes[centres, width] * x[width], in integers that must not overflow.
  void (*multiply_row)(const int8_t* codes, int64_t centres, int64_t width, const int16_t* x,
                       float* out);
  void (*widen_codes)(const int8_t* codes, int64_t count, int16_t* out);
  // out[centres, panel] = codes[centres, pairs, 2] * x[pairs, panel, 2], for whole tiles.
  void (*multiply_codes)(const int16_t* codes, int64_t centres, int64_t pairs, const int16_t* x,
                         float* out);
  // Lists the places in `products` that pass, as NaN does, each column's in order. Gives the count.
  int (*screen)(const Screen&, int32_t* places);
};

}  // namespace arctune::cpu
