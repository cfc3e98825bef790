// A kernel cannot raise, so it records a bad index in host memory that the device can write.
#pragma once

#include <cuda_runtime.h>

#include <string>

#include "core/op.h"

namespace arctune::cuda {

struct Fault {
  enum State : int { kEmpty, kWriting, kReady };

  int state;
  int input;
  const Op* op;
  int64_t position, value, limit;
};

Fault* new_fault_record();

// The record's message, or "" if it is empty. Clears it.
std::string take_message(Fault* fault);

struct RangeCheck {
  Fault* fault;
  const Op* op;
  int input;
  int64_t limit;

  __device__ bool holds(int64_t value) const { return value >= 0 && value < limit; }

  // The first report wins.
  __device__ void report(int64_t position, int64_t value) const {
    volatile Fault* record = fault;
    if (record->state != Fault::kEmpty) return;
    if (atomicCAS(&fault->state, Fault::kEmpty, Fault::kWriting) != Fault::kEmpty) return;
    record->input = input;
    record->op = op;
    record->position = position;
    record->value = value;
    record->limit = limit;
    __threadfence_system();
    record->state = Fault::kReady;
  }
};

}  // namespace arctune::cuda
