// The vector kernel of both Adagrad ops.
#pragma once

#include "cpu/kernels.h"
#include "cpu/vector_memory.h"

namespace arctune::cpu {
namespace {

template <class T, class Gradient, class A = Accumulator<T>>
void adagrad_span(const AdagradSpan<T>& given, int64_t offset, int64_t count,
                  const Gradient* grad) {
  const AdagradSpan<T> span = given;  // a copy that stores cannot alias
  each_vector<A>(0, count, [&](int64_t i, auto extent) ARCTUNE_INLINE_LAMBDA {
    const int64_t at = offset + i;
    const Vector<A> g = load(grad + i, extent) * span.grad_scale;
    const Vector<A> moment = multiply_add(g, g, load(span.moment + at, extent));
    const Vector<A> before =
        span.master ? load(span.master + at, extent) : load(span.param + at, extent);
    const Vector<A> after = before - span.learning_rate * g / (square_root(moment) + span.epsilon);
    store(span.moment_out + at, moment, extent);
    store(span.param_out + at, after, extent);
    if (span.master_out) store(span.master_out + at, after, extent);
  });
}

}  // namespace
}  // namespace arctune::cpu
