// What the rest of the library needs from the CUDA back end. Includes no CUDA header; a build
// without CUDA has the same functions, and they say so.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/op.h"
#include "core/threshold.h"

namespace arctune::cuda {

// The compute capabilities that were compiled, such as 75 and 90.
std::vector<int> architectures();
std::vector<Threshold> thresholds();

void check_device(int device);
void prepare();
void enqueue(const Call& call, void* stream, void* workspace, size_t workspace_bytes);
void run_and_wait(const Call& call, int device, void* stream);
std::string take_fault();

void* allocate(int device, size_t bytes);
void release(int device, void* pointer);
void copy(int device, void* to, const void* from, size_t bytes);
int device_of(const void* pointer);

// Launches one graph node, for a runtime that lends no workspace.
class Launcher {
 public:
  virtual ~Launcher() = default;
  virtual void enqueue(const Call& call, void* stream) = 0;
};

std::unique_ptr<Launcher> make_launcher();

}  // namespace arctune::cuda
