#include "cpu/parallel.h"

#include <algorithm>
#include <cstring>

#include "core/tensor.h"
#include "cpu/settings.h"

namespace arctune::cpu {
namespace {

// The pool's size is unknown: this many keep a large one busy and cost a small one little.
constexpr int64_t kMaxTasks = 256;

constexpr int64_t kPageBytes = 4096;

template <class Body>
void parallel_bytes(const Context& context, int64_t bytes, Body body) {
  parallel_ranges(context, ceil_div(bytes, kPageBytes), kPageBytes / sizeof(float),
                  [&](int64_t begin, int64_t end) {
                    body(begin * kPageBytes,
                         std::min(end * kPageBytes, bytes) - begin * kPageBytes);
                  });
}

}  // namespace

void run_ranges(const Context& context, int64_t count, int64_t item_elements, RangeTask task,
                const void* body) {
  if (count == 0) return;
  const int64_t least_items = ceil_div(settings.task_elements, std::max<int64_t>(item_elements, 1));
  const int64_t tasks = std::min(count / least_items, kMaxTasks);
  if (tasks <= 1) return task(body, 0, count);

  const auto start = [&](int64_t i) { return i * (count / tasks) + std::min(i, count % tasks); };
  auto run = [&](int64_t i) { task(body, start(i), start(i + 1)); };
  context.parallel_for(
      context.pool, tasks,
      [](void* erased, size_t i) { (*static_cast<decltype(run)*>(erased))(i); }, &run);
}

void parallel_copy(const Context& context, void* to, const void* from, int64_t bytes) {
  if (to == from) return;
  parallel_bytes(context, bytes, [&](int64_t offset, int64_t size) {
    std::memcpy(static_cast<char*>(to) + offset, static_cast<const char*>(from) + offset, size);
  });
}

void parallel_zero(const Context& context, void* to, int64_t bytes) {
  parallel_bytes(context, bytes, [&](int64_t offset, int64_t size) {
    std::memset(static_cast<char*>(to) + offset, 0, size);
  });
}

}  // namespace arctune::cpu
