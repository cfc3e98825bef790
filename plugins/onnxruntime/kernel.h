#pragma once

#include <memory>

#include "core/op.h"
#include "cuda/backend.h"
#include "onnxruntime/api.h"

namespace arctune::ort {

// One node of a session. Several threads may run it at once.
class Kernel {
 public:
  Kernel(const Api& api, const Op& op, bool on_cuda, const KernelInfo* info);

  void compute(KernelContext* context) const;

  const Api& api;

 private:
  Call node_;  // the op and its attributes
  size_t input_count_ = 0;
  std::vector<bool> wanted_;                  // for each output of the op
  std::unique_ptr<cuda::Launcher> launcher_;  // null on the CPU
};

}  // namespace arctune::ort
