// What the rest of the library needs from the CPU back end.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "core/threshold.h"

namespace arctune::cpu {

// The caller's thread pool.
struct Context {
  // Runs task(data, i) for each i in [0, count) and returns when all are done. Tasks never throw.
  void (*parallel_for)(const void* pool, size_t count, void (*task)(void*, size_t), void* data);
  const void* pool;
};

// The library's own threads, for calls outside a runtime; 0 means one for each core.
Context own_threads(int threads);

// The instruction sets that this machine can run, the best one last.
std::vector<std::string> available_isas();
std::string selected_isa();
void select_isa(const std::string& name);

std::vector<Threshold> thresholds();

}  // namespace arctune::cpu
