// Loops on the caller's thread pool.
#pragma once

#include <cstdint>

#include "cpu/backend.h"

namespace arctune::cpu {

using RangeTask = void (*)(const void* body, int64_t begin, int64_t end);

void run_ranges(const Context& context, int64_t count, int64_t item_elements, RangeTask task,
                const void* body);

// Covers [0, count) with calls of body(begin, end), which must not throw. `item_elements` is the
// work of one item. The ranges never depend on the number of threads.
template <class Body>
void parallel_ranges(const Context& context, int64_t count, int64_t item_elements,
                     const Body& body) {
  const RangeTask task = [](const void* erased, int64_t begin, int64_t end) {
    (*static_cast<const Body*>(erased))(begin, end);
  };
  run_ranges(context, count, item_elements, task, &body);
}

// Does nothing when the two are one buffer.
void parallel_copy(const Context& context, void* to, const void* from, int64_t bytes);

void parallel_zero(const Context& context, void* to, int64_t bytes);

}  // namespace arctune::cpu
