// Working memory, and tasks that each need some.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>

#include "core/tensor.h"
#include "cpu/parallel.h"

namespace arctune::cpu {

constexpr int64_t kLineFloats = 16;

constexpr int64_t round_up(int64_t value, int64_t step) { return ceil_div(value, step) * step; }

// Floats that start on a cache line and are not initialised, so untouched pages cost nothing.
// A thread must release them in the reverse order of taking them, as local variables do.
class Scratch {
 public:
  explicit Scratch(int64_t count);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  float* data() const { return data_; }

 private:
  std::unique_ptr<float[]> own_;
  int64_t borrowed_ = 0;
  float* data_;
};

constexpr int64_t kMaxScratchTasks = 64;

// Calls body(task, scratch) for each task, with `floats` of memory to itself. A task takes the
// first free slot, so only as many are touched as there are threads.
template <class Body>
void parallel_with_scratch(const Context& context, int64_t tasks, int64_t task_elements,
                           int64_t floats, const Body& body) {
  const int64_t workers = std::min(tasks, kMaxScratchTasks), size = round_up(floats, kLineFloats);
  const Scratch slots(workers * size);
  std::atomic<bool> taken[kMaxScratchTasks] = {};
  parallel_ranges(context, workers, task_elements, [&](int64_t begin, int64_t end) {
    int64_t slot = 0;
    while (taken[slot].exchange(true)) slot = (slot + 1) % workers;
    for (int64_t worker = begin; worker < end; ++worker) {
      for (int64_t task = worker; task < tasks; task += workers) {
        body(task, slots.data() + slot * size);
      }
    }
    taken[slot] = false;
  });
}

}  // namespace arctune::cpu
