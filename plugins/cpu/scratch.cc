#include "cpu/scratch.h"

namespace arctune::cpu {
namespace {

// The allocator would hand large blocks back to the system, and for a small head the page faults
// of taking them again cost as much as the arithmetic. So each calling thread keeps a stack.
#ifdef __SANITIZE_ADDRESS__
constexpr int64_t kStackFloats = 0;  // separate allocations are checked separately
#else
constexpr int64_t kStackFloats = int64_t{8} << 20;
#endif

struct Stack {
  std::unique_ptr<float[]> memory;
  int64_t used = 0;
};

thread_local Stack stack;

float* first_line(float* memory) {
  return memory + -reinterpret_cast<uintptr_t>(memory) / sizeof(float) % kLineFloats;
}

}  // namespace

Scratch::Scratch(int64_t count) {
  const int64_t room = count + kLineFloats;
  if (stack.used + room > kStackFloats) {
    own_.reset(new float[room]);
    data_ = first_line(own_.get());
    return;
  }
  if (!stack.memory) stack.memory.reset(new float[kStackFloats]);
  data_ = first_line(stack.memory.get() + stack.used);
  stack.used += borrowed_ = room;
}

Scratch::~Scratch() { stack.used -= borrowed_; }

}  // namespace arctune::cpu
