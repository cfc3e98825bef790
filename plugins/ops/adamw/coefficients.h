#pragma once

namespace arctune {

// The numbers that one step of AdamW applies to every element of a tensor:
//   g = grad_scale * grad;  m = beta1 m + rest1 g;  v = beta2 v + rest2 g^2;
//   w = kept w - step_size m / (root_scale sqrt(v) + epsilon)
template <class A>
struct AdamWCoefficients {
  A grad_scale, beta1, rest1, beta2, rest2, kept, step_size, root_scale, epsilon;
};

}  // namespace arctune
