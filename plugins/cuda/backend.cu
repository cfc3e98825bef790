// Runs calls on the GPU: streams, workspace and fault records.
#include <algorithm>
#include <map>
#include <mutex>

#include "cuda/backend.h"
#include "cuda/context.cuh"

namespace arctune::cuda {
namespace {

class OnDevice {
 public:
  explicit OnDevice(int device) {
    check(cudaGetDevice(&previous_), "finding a GPU");
    if (device != previous_) check(cudaSetDevice(device), text("choosing GPU ", device).c_str());
    changed_ = device != previous_;
  }
  ~OnDevice() {
    if (changed_) cudaSetDevice(previous_);
  }

 private:
  int previous_ = 0;
  bool changed_ = false;
};

// Device memory that only grows. A captured graph may hold an outgrown block, so none is freed
// before the owner is; doubling keeps the waste below the last block's size.
class Workspace {
 public:
  char* reserve(size_t bytes) {
    if (bytes > bytes_) {
      const size_t grown = std::max(bytes, 2 * bytes_);
      void* block = nullptr;
      check(cudaMalloc(&block, grown), "allocating workspace");
      blocks_.emplace_back(block, cudaFree);
      bytes_ = grown;
    }
    return blocks_.empty() ? nullptr : static_cast<char*>(blocks_.back().get());
  }

 private:
  std::vector<std::unique_ptr<void, cudaError_t (*)(void*)>> blocks_;
  size_t bytes_ = 0;
};

// The record of all calls that do not wait.
std::mutex shared_fault_mutex;
Fault* shared_fault = nullptr;

Fault* shared_fault_record() {
  const std::lock_guard lock(shared_fault_mutex);
  if (!shared_fault) shared_fault = new_fault_record();
  return shared_fault;
}

void run(const Call& call, void* stream, Fault* fault, void* workspace, size_t workspace_bytes) {
  Context context{*call.op,
                  current_device(),
                  static_cast<cudaStream_t>(stream),
                  fault,
                  static_cast<char*>(workspace),
                  workspace_bytes};
  call.op->cuda.run(call, context);
}

class StreamLauncher : public Launcher {
 public:
  // Threads may share a stream, and one call's kernels must not be interleaved with another's.
  void enqueue(const Call& call, void* stream) override {
    const size_t bytes = call.op->cuda.workspace(call);
    const std::lock_guard lock(mutex_);
    run(call, stream, fault_, workspaces_[stream].reserve(bytes), bytes);
  }

 private:
  Fault* fault_ = shared_fault_record();
  std::mutex mutex_;
  std::map<void*, Workspace> workspaces_;
};

// What one waiting call uses by itself. Returned to a pool, as allocating stalls the device.
class Lease {
 public:
  struct Resources {
    Fault* fault = new_fault_record();
    Workspace workspace;
  };

  explicit Lease(int device) : device_(device) {
    const std::lock_guard lock(mutex_);
    auto& idle = pool()[device];
    if (idle.empty()) idle.push_back(std::make_unique<Resources>());
    resources_ = std::move(idle.back());
    idle.pop_back();
  }
  ~Lease() {
    const std::lock_guard lock(mutex_);
    pool()[device_].push_back(std::move(resources_));
  }
  Resources* operator->() const { return resources_.get(); }

 private:
  using Pool = std::map<int, std::vector<std::unique_ptr<Resources>>>;

  // Never destroyed: the driver may be gone by then.
  static Pool& pool() {
    static Pool& instance = *new Pool;
    return instance;
  }

  static inline std::mutex mutex_;
  int device_;
  std::unique_ptr<Resources> resources_;
};

}  // namespace

void check_device(int device) {
  const OnDevice scope(device);
  current_device();
}

void prepare() {
  current_device();
  shared_fault_record();
}

void enqueue(const Call& call, void* stream, void* workspace, size_t workspace_bytes) {
  if (reinterpret_cast<uintptr_t>(workspace) % 16) {
    fail(call.op->name, ": the workspace must be aligned to 16 bytes");
  }
  run(call, stream, shared_fault_record(), workspace, workspace_bytes);
}

void run_and_wait(const Call& call, int device, void* stream) {
  const OnDevice scope(device);
  const Lease lease(device);
  const size_t bytes = call.op->cuda.workspace(call);
  try {
    run(call, stream, lease->fault, lease->workspace.reserve(bytes), bytes);
  } catch (...) {
    // What was launched must be over, and its fault gone, before the next call gets the lease.
    cudaStreamSynchronize(static_cast<cudaStream_t>(stream));
    take_message(lease->fault);
    throw;
  }
  check(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)), call.op->name);
  const std::string fault = take_message(lease->fault);
  if (!fault.empty()) fail(fault);
}

std::string take_fault() {
  const std::lock_guard lock(shared_fault_mutex);
  return take_message(shared_fault);
}

void* allocate(int device, size_t bytes) {
  const OnDevice scope(device);
  void* pointer = nullptr;
  check(cudaMalloc(&pointer, bytes), text("allocating ", bytes, " bytes").c_str());
  return pointer;
}

void release(int device, void* pointer) {
  const OnDevice scope(device);
  check(cudaFree(pointer), "freeing device memory");
}

void copy(int device, void* to, const void* from, size_t bytes) {
  const OnDevice scope(device);
  check(cudaMemcpy(to, from, bytes, cudaMemcpyDefault), "copying");
  check(cudaStreamSynchronize(nullptr), "copying");
}

int device_of(const void* pointer) {
  cudaPointerAttributes attributes{};
  check(cudaPointerGetAttributes(&attributes, pointer), "finding an array's GPU");
  if (attributes.type == cudaMemoryTypeUnregistered) fail("the array is not in GPU memory");
  return attributes.device;
}

std::unique_ptr<Launcher> make_launcher() { return std::make_unique<StreamLauncher>(); }

}  // namespace arctune::cuda
