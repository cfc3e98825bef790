// Marks formulas that the CPU and CUDA kernels share.
#pragma once

#ifdef __CUDACC__
#define ARCTUNE_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define ARCTUNE_HOST_DEVICE inline __attribute__((always_inline))
#endif
