// The target's side of the margin loss, shared by the CPU and CUDA kernels. Kernels reduce a row
// without its target, which joins here: 1 - p and a tiny loss then suffer no cancellation.
#pragma once

#include <cmath>

#include "core/host_device.h"

namespace arctune {

struct LibraryMath {
  template <class A>
  static ARCTUNE_HOST_DEVICE A exp(A x) {
    return std::exp(x);
  }
  template <class A>
  static ARCTUNE_HOST_DEVICE A log1p(A x) {
    return std::log1p(x);
  }
  template <class A>
  static ARCTUNE_HOST_DEVICE A sqrt(A x) {
    return std::sqrt(x);
  }
  template <class A>
  static ARCTUNE_HOST_DEVICE A divide(A a, A b) {
    return a / b;
  }
};

template <class A>
struct Target {
  A logit;  // scale * (cos(margin1 * theta + margin2) - margin3)
  A slope;  // d logit / d cosine, without the scale
};

template <class A>
struct Margin {
  Margin(double m1, double m2, double m3, double s, bool detach)
      : margin1(A(m1)),
        margin2(A(m2)),
        margin3(A(m3)),
        scale(A(s)),
        cos_margin2(A(std::cos(m2))),
        sin_margin2(A(std::sin(m2))),
        detached(detach) {}

  template <class Math = LibraryMath>
  ARCTUNE_HOST_DEVICE Target<A> target(A cosine) const {
    if (margin1 == 1 && margin2 == 0) return {scale * (cosine - margin3), A(1)};
    const A c = cosine < -1 ? A(-1) : cosine > 1 ? A(1) : cosine;  // keeps NaN
    const A sine = Math::sqrt((1 - c) * (1 + c));
    A shifted_cos = c * cos_margin2 - sine * sin_margin2;
    A shifted_sin = sine * cos_margin2 + c * sin_margin2;
    if (margin1 != 1) {
      const A angle = margin1 * std::acos(c) + margin2;
      shifted_cos = std::cos(angle);
      shifted_sin = std::sin(angle);
    }
    const A slope = Math::divide(margin1 * shifted_sin, sine < A(1e-3) ? A(1e-3) : sine);
    return {scale * (shifted_cos - margin3), detached ? A(1) : slope};
  }

  A margin1, margin2, margin3, scale;
  A cos_margin2, sin_margin2;
  bool detached;
};

// A whole row's softmax. Another class has probability exp(logit - others_max) * others_weight.
template <class A>
struct RowSoftmax {
  A loss;
  A target_probability;
  A others_probability;  // 1 - target_probability
  A others_weight;
};

// others_sum = sum(exp(logit - others_max)) over all classes but the target; others_max may be
// -inf where they add nothing.
template <class Math = LibraryMath, class A>
ARCTUNE_HOST_DEVICE RowSoftmax<A> join_target(A target_logit, A others_max, A others_sum) {
  const A max = target_logit > others_max ? target_logit : others_max;
  const A target = Math::exp(target_logit - max);
  const A rescale = Math::exp(others_max - max);
  const A others = others_sum * rescale;
  const A inverse = Math::divide(A(1), target + others);
  const A loss = Math::log1p(others + (target - 1)) + (max - target_logit);
  // A row of -inf has no softmax.
  return {target + others == 0 ? A(NAN) : loss, target * inverse, others * inverse,
          rescale * inverse};
}

}  // namespace arctune
