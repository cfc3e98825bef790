// Matrix products through cuBLAS, which is opened on first use so that nothing else depends on it.
#pragma once

#include "cuda/context.cuh"

namespace arctune::cuda {

constexpr size_t kBlasWorkspace = 32 << 20;  // what NVIDIA advises for Hopper

// A row-major matrix, or its transpose.
struct Factor {
  const void* data;
  int64_t stride;
  bool transposed = false;
};

struct Blas {
  Blas(DType factor_type, Context& context)
      : type(factor_type), stream(context.stream), workspace(context.take<char>(kBlasWorkspace)) {}

  // product [rows, columns] = a b, or += with `accumulate`, summed in float32.
  void multiply(float* product, int64_t rows, int64_t columns, int64_t depth, Factor a, Factor b,
                bool accumulate = false) const;

  DType type;
  cudaStream_t stream;
  void* workspace;
};

}  // namespace arctune::cuda
