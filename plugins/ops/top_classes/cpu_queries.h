// A block of embeddings, laid out for the kernels, with bounds on the errors of their products.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "cpu/scratch.h"

namespace arctune::cpu {

// Two float32 sums of `width` products, and the few operations after them, differ by less than
// this share of the sum of the products' sizes.
inline double rounding_share(int64_t width) { return (width + 8) * 0x1p-22; }

// For float centres: |score - product| <= slack * |centre|, by Cauchy and Schwarz.
struct FloatQueries {
  FloatQueries(const float* x, int64_t rows, int64_t width, int64_t panel)
      : step(round_up(rows, panel), 1), slack(step.size()), panels(step.size() * width) {
    for (int64_t row = 0; row < rows; ++row, x += width) {
      float* column = panels.data() + row / panel * panel * width + row % panel;
      double squares = 0;
      for (int64_t i = 0; i < width; ++i) {
        column[i * panel] = x[i];
        squares += double{x[i]} * x[i];
      }
      slack[row] = rounding_share(width) * std::sqrt(squares);
    }
  }

  std::vector<float> step, slack;
  std::vector<float> panels;  // [rows / panel, width, panel]
};

// For int8 codes, with x = step * q + r and centre = Steps * (code + e), where |e| <= code_error:
// |x . (code + e) - step * q . code| <= code_error * sum |x| + 128 * sum |r|.
struct IntegerQueries {
  // Keeps sum |q| below 2^24, and so every sum of products within int32.
  static constexpr int64_t kWidest = 1 << 22;

  IntegerQueries(const float* x, int64_t rows, int64_t width, int64_t panel, double code_error)
      : step(round_up(rows, panel)), slack(step.size()), panels(step.size() * round_up(width, 2)) {
    for (int64_t row = 0; row < rows; ++row, x += width) {
      double largest = 0, total = 0, left_over = 0;
      for (int64_t i = 0; i < width; ++i) {
        largest = std::max<double>(largest, std::abs(x[i]));
        total += std::abs(x[i]);
      }
      step[row] = std::max({largest / 32766, total / (2 * kWidest), 0x1p-126});
      int16_t* pairs = panels.data() + row / panel * panel * round_up(width, 2) + row % panel * 2;
      for (int64_t i = 0; i < width && std::isfinite(total); ++i) {
        const double q = std::rint(x[i] / double{step[row]});
        pairs[i / 2 * 2 * panel + i % 2] = static_cast<int16_t>(q);
        left_over += std::abs(x[i] - q * step[row]);
      }
      slack[row] = (code_error + 129 * rounding_share(width)) * total + 129 * left_over;
    }
  }

  std::vector<float> step, slack;
  std::vector<int16_t> panels;  // [rows / panel, width / 2, panel, 2]
};

}  // namespace arctune::cpu
