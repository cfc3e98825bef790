#pragma once

#include "cuda/context.cuh"

namespace arctune::cuda {

// Row i of `to` becomes row sources[i] of `from`, or zeros where that is negative. Both have `rows`
// rows of elements of at least two bytes.
void gather_rows(const Tensor& to, const Tensor& from, const int64_t* sources, int64_t rows,
                 Context& context);

}  // namespace arctune::cuda
