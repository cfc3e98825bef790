// The CUDA back end of a build without CUDA.
#include "cuda/backend.h"

namespace arctune::cuda {
namespace {

[[noreturn]] void not_built() {
  fail(
      "this build of arctune has no CUDA kernels; run pip install \".[gpu]\" on a machine with a "
      "GPU, or name the GPUs in CMAKE_CUDA_ARCHITECTURES");
}

}  // namespace

std::vector<int> architectures() { return {}; }
std::vector<Threshold> thresholds() { return {}; }
std::string take_fault() { return {}; }
void check_device(int) { not_built(); }
void prepare() { not_built(); }
void enqueue(const Call&, void*, void*, size_t) { not_built(); }
void run_and_wait(const Call&, int, void*) { not_built(); }
void* allocate(int, size_t) { not_built(); }
void release(int, void*) { not_built(); }
void copy(int, void*, const void*, size_t) { not_built(); }
int device_of(const void*) { not_built(); }
std::unique_ptr<Launcher> make_launcher() { not_built(); }

}  // namespace arctune::cuda
