#include <dlfcn.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "cuda/blas.cuh"

namespace arctune::cuda {
namespace {

constexpr int kComputeFloat32 = 68;  // cublasComputeType_t
constexpr int kDefaultAlgorithm = -1;

// A runtime that has already loaded cuBLAS, from wherever, has made it known by its name.
void* open_library() {
  for (const int flags : {RTLD_NOW | RTLD_NOLOAD, RTLD_NOW}) {
    for (const char* name : {"libcublas.so.13", "libcublas.so.12"}) {
      if (void* library = dlopen(name, flags)) return library;
    }
  }
  fail("the fused head needs cuBLAS here, and libcublas.so.13 or .12 is not on the library path");
}

template <class... Parameters>
struct Function {
  Function(void* library, const char* name)
      : name(name), address(reinterpret_cast<int (*)(Parameters...)>(dlsym(library, name))) {
    if (!address) fail("cuBLAS has no ", name);
  }

  void operator()(Parameters... arguments) const {
    if (const int status = address(arguments...)) fail(name, " failed with status ", status);
  }

  const char* name;
  int (*address)(Parameters...);
};

// Loading cuBLAS and its kernels allocates, which a capture forbids unless the thread asks.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

struct Library {
  void* file = open_library();
  Function<void**> create{file, "cublasCreate_v2"};
  Function<void*, cudaStream_t> set_stream{file, "cublasSetStream_v2"};
  Function<void*, void*, size_t> set_workspace{file, "cublasSetWorkspace_v2"};
  Function<void*, int, int, int, int, int, const float*, const void*, cudaDataType, int,
           const void*, cudaDataType, int, const float*, void*, cudaDataType, int, int, int>
      gemm{file, "cublasGemmEx"};
  std::mutex mutex;  // a handle has one stream at a time
  std::map<int, void*> handles;
};

}  // namespace

void Blas::multiply(float* product, int64_t rows, int64_t columns, int64_t depth, Factor a,
                    Factor b, bool accumulate) const {
  if (std::max({rows, columns, depth, a.stride, b.stride}) > INT32_MAX) {
    fail("a matrix is too large for cuBLAS");
  }
  const RelaxedCapture relaxed;
  static Library library;
  int device = 0;
  check(cudaGetDevice(&device), "finding a GPU");
  const std::lock_guard lock(library.mutex);
  void*& handle = library.handles[device];
  if (!handle) library.create(&handle);
  library.set_stream(handle, stream);
  constexpr uintptr_t kAlignment = 256;
  char* aligned =
      static_cast<char*>(workspace) + -reinterpret_cast<uintptr_t>(workspace) % kAlignment;
  library.set_workspace(handle, aligned, kBlasWorkspace - kAlignment);
  const cudaDataType factors = type == DType::kFloat32   ? CUDA_R_32F
                               : type == DType::kFloat16 ? CUDA_R_16F
                                                         : CUDA_R_16BF;
  const float one = 1, kept = accumulate;
  // cuBLAS is column-major, so it gets product^T = b^T a^T.
  library.gemm(handle, b.transposed, a.transposed, columns, rows, depth, &one, b.data, factors,
               b.stride, a.data, factors, a.stride, &kept, product, CUDA_R_32F, columns,
               kComputeFloat32, kDefaultAlgorithm);
}

}  // namespace arctune::cuda
