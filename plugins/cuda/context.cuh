// What a CUDA kernel gets from its caller, and how it launches.
#pragma once

#include <cuda_runtime.h>

#include "core/op.h"
#include "cuda/fault.cuh"

namespace arctune::cuda {

constexpr int kWarp = 32;
constexpr int kBlock = 256;
constexpr unsigned kAllLanes = 0xFFFFFFFFu;

void check(cudaError_t status, const char* action);

struct Device {
  int multiprocessors;
  int shared_bytes;  // the most that one block may ask for
  int max_cluster;   // 1 without thread-block clusters
  bool launches_early;
};

const Device& current_device();

// Workspace that `count` values take, with their alignment.
template <class T>
constexpr size_t room_for(int64_t count) {
  return ceil_div(count * sizeof(T), 256) * 256;
}

struct Grid {
  int64_t blocks;
  dim3 threads = kBlock;
  size_t shared_bytes = 0;
  int cluster = 1;
  bool together = false;  // all blocks run at once, so that they may wait for each other
  bool early = false;     // see Context::launch_early
};

struct Context {
  const Op& op;
  const Device& device;
  cudaStream_t stream;
  Fault* fault;
  char* workspace;
  size_t workspace_bytes;

  template <class T>
  T* take(int64_t count) {
    const size_t bytes = room_for<T>(count);
    if (bytes > workspace_bytes) fail(op.name, ": the workspace is too small");
    workspace += bytes;
    workspace_bytes -= bytes;
    return reinterpret_cast<T*>(workspace - bytes);
  }

  RangeCheck range_check(int input, int64_t limit) const { return {fault, &op, input, limit}; }

  void fill(void* data, int byte, size_t bytes) const {
    if (bytes) check(cudaMemsetAsync(data, byte, bytes, stream), op.name);
  }

  void copy(const Tensor& to, const Tensor& from) const {
    if (!to.bytes() || to.data == from.data) return;
    check(cudaMemcpyAsync(to.data, from.data, to.bytes(), cudaMemcpyDeviceToDevice, stream),
          op.name);
  }

  // An empty grid launches nothing.
  template <class... Parameters>
  void launch(void (*kernel)(Parameters...), const Grid& grid,
              std::decay_t<Parameters>... arguments) const {
    void* pointers[] = {&arguments...};
    launch_erased(reinterpret_cast<const void*>(kernel), grid, pointers);
  }

  // For a kernel that calls await_earlier_work() before it touches device memory, and has no
  // __restrict__ pointer, whose loads could move ahead of that. Hopper then starts it while the
  // stream's last kernel ends.
  template <class... Parameters>
  void launch_early(void (*kernel)(Parameters...), Grid grid,
                    std::decay_t<Parameters>... arguments) const {
    grid.early = true;
    launch(kernel, grid, arguments...);
  }

  void launch_erased(const void* kernel, const Grid& grid, void** arguments) const;
};

__device__ inline void await_earlier_work() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline int64_t thread_index() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

inline int power_of_two_at_least(int64_t count, int limit) {
  int power = 1;
  while (power < count && power < limit) power *= 2;
  return power;
}

}  // namespace arctune::cuda
