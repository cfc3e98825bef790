#include <algorithm>
#include <map>
#include <mutex>

#include "cuda/backend.h"
#include "cuda/context.cuh"
#include "cuda/thresholds.h"

namespace arctune::cuda {
namespace {

constexpr size_t kDefaultSharedBytes = 40 * 1024;  // more needs an opt-in, with static memory
constexpr int kPortableCluster = 8;

__global__ void probe_kernel() {}

void allow_large_blocks(const void* kernel, const Device& device, bool large_cluster) {
  // Always the same value: threads that launch one kernel at once must not undercut each other.
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             device.shared_bytes),
        "raising the shared memory limit");
  if (!large_cluster) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
        "raising the cluster limit");
}

Device query_device(int index) {
  const auto attribute = [index](cudaDeviceAttr name) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, name, index), "reading the GPU's properties");
    return value;
  };
  constexpr int kStaticShared = 2048;
  Device device{attribute(cudaDevAttrMultiProcessorCount),
                attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - kStaticShared, 1, false};

  cudaFuncAttributes probe{};
  if (cudaFuncGetAttributes(&probe, probe_kernel) != cudaSuccess) {
    cudaGetLastError();
    const int capability = 10 * attribute(cudaDevAttrComputeCapabilityMajor) +
                           attribute(cudaDevAttrComputeCapabilityMinor);
    fail("this build of arctune has no kernels for GPU ", index,
         "; install it again with CMAKE_CUDA_ARCHITECTURES=", capability);
  }
  // Code compiled for an older GPU has no cluster instructions, even where it runs on a newer one.
  if (probe.ptxVersion >= 90 && attribute(cudaDevAttrClusterLaunch)) {
    allow_large_blocks(reinterpret_cast<const void*>(probe_kernel), device, true);
    cudaLaunchConfig_t config{dim3(16), dim3(1024), static_cast<size_t>(device.shared_bytes)};
    check(cudaOccupancyMaxPotentialClusterSize(&device.max_cluster, probe_kernel, &config),
          "reading the largest cluster");
    device.max_cluster = std::clamp(device.max_cluster, 1, 16);
    int driver = 0;
    check(cudaDriverGetVersion(&driver), "reading the driver's version");
    device.launches_early = std::min(driver, CUDART_VERSION) >= 12030;  // also in a captured graph
  }
  return device;
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // a later call must not see it
  fail(action, ": CUDA error: ", cudaGetErrorString(status));
}

const Device& current_device() {
  static std::mutex mutex;
  static std::map<int, Device> devices;
  int index = 0;
  check(cudaGetDevice(&index), "finding a GPU");
  const std::lock_guard lock(mutex);
  const auto found = devices.find(index);
  return found != devices.end() ? found->second
                                : devices.emplace(index, query_device(index)).first->second;
}

void Context::launch_erased(const void* kernel, const Grid& grid, void** arguments) const {
  if (grid.blocks == 0) return;
  if (grid.blocks > INT32_MAX) fail(op.name, ": the input needs more blocks than CUDA launches");
  if (grid.shared_bytes > kDefaultSharedBytes || grid.cluster > kPortableCluster) {
    allow_large_blocks(kernel, device, grid.cluster > kPortableCluster);
  }
  cudaLaunchAttribute attributes[3] = {};
  unsigned count = 0;
  if (grid.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  }
  if (grid.together) {
    attributes[count].id = cudaLaunchAttributeCooperative;
    attributes[count++].val.cooperative = 1;
  }
  if (grid.early && device.launches_early && limits.early_launch) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  const cudaLaunchConfig_t config{dim3(static_cast<unsigned>(grid.blocks)),
                                  grid.threads,
                                  grid.shared_bytes,
                                  stream,
                                  attributes,
                                  count};
  check(cudaLaunchKernelExC(&config, kernel, arguments), op.name);
}

std::vector<int> architectures() {
  std::vector<int> compiled = {__CUDA_ARCH_LIST__};
  for (int& architecture : compiled) architecture /= 10;
  return compiled;
}

std::vector<Threshold> thresholds() {
#define ARCTUNE_THRESHOLD_ENTRY(name, value, least, most) \
  {"cuda." #name, &limits.name, least, most},
  return {ARCTUNE_CUDA_THRESHOLDS(ARCTUNE_THRESHOLD_ENTRY)};
#undef ARCTUNE_THRESHOLD_ENTRY
}

}  // namespace arctune::cuda
