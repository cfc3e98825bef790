// Threads for calls outside a runtime. They live for one loop, so the library keeps none between
// calls and survives a fork.
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <thread>

#include "core/error.h"
#include "cpu/backend.h"

namespace arctune::cpu {
namespace {

// Starting a thread costs about as much as this many of the smallest tasks.
constexpr size_t kTasksPerThread = 4;

size_t usable_cores() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
  return std::max(1u, std::thread::hardware_concurrency());
}

// `pool` is no address: it carries the number of threads.
void run_on_new_threads(const void* pool, size_t count, void (*task)(void*, size_t), void* data) {
  const size_t asked = reinterpret_cast<uintptr_t>(pool);
  const size_t threads = std::min(asked ? asked : usable_cores(), count / kTasksPerThread);
  std::atomic<size_t> next{0};
  const auto work = [&] {
    for (size_t i = next++; i < count; i = next++) task(data, i);
  };
  std::vector<std::thread> helpers;
  try {
    while (helpers.size() + 1 < threads) helpers.emplace_back(work);
  } catch (const std::exception&) {
    // The threads that did start do all the work.
  }
  work();
  for (std::thread& helper : helpers) helper.join();
}

}  // namespace

Context own_threads(int threads) {
  if (threads < 0) fail("threads: expected a value of at least 0, got ", threads);
  return {run_on_new_threads, reinterpret_cast<const void*>(static_cast<uintptr_t>(threads))};
}

}  // namespace arctune::cpu
