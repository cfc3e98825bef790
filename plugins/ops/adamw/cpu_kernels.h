// The vector kernel of both AdamW ops.
#pragma once

#include "cpu/kernels.h"
#include "cpu/vector_memory.h"

namespace arctune::cpu {
namespace {

template <class T, class Gradient, class A = Accumulator<T>>
void adamw_span(const AdamWSpan<T>& given, int64_t offset, int64_t count, const Gradient* grad) {
  const AdamWSpan<T> span = given;  // a copy that stores cannot alias
  const AdamWCoefficients<A>& c = span.coefficients;
  each_vector<A>(0, count, [&](int64_t i, auto extent) ARCTUNE_INLINE_LAMBDA {
    const int64_t at = offset + i;
    const Vector<A> g = load(grad + i, extent) * c.grad_scale;
    const Vector<A> first = c.beta1 * load(span.first + at, extent) + c.rest1 * g;
    const Vector<A> second = c.beta2 * load(span.second + at, extent) + c.rest2 * g * g;
    const Vector<A> before =
        span.master ? load(span.master + at, extent) : load(span.param + at, extent);
    const Vector<A> after =
        c.kept * before - c.step_size * first / (c.root_scale * square_root(second) + c.epsilon);
    store(span.first_out + at, first, extent);
    store(span.second_out + at, second, extent);
    store(span.param_out + at, after, extent);
    if (span.master_out) store(span.master_out + at, after, extent);
  });
}

}  // namespace
}  // namespace arctune::cpu
