// Every 16-bit value and rounding boundary; and partial accesses beside a page that faults, as
// AddressSanitizer does not see masked ones.
#include "cpu/vector_memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cmath>
#include <cstdio>
#include <cstring>

#include "checks.h"

namespace {

using namespace arctune::cpu;

template <class T>
constexpr int kFractionBits = std::is_same_v<T, Float16> ? 10 : 7;

template <class T>
constexpr int kInfinityBits = 0x7FFF >> kFractionBits<T> << kFractionBits<T>;

// By the definition; the bits of infinity give the next power of two.
template <class T>
double magnitude_of(int bits) {
  constexpr int kOne = 1 << kFractionBits<T>, kBias = (1 << (14 - kFractionBits<T>)) - 1;
  const int exponent = bits / kOne, fraction = bits % kOne;
  return scalbn(exponent ? kOne + fraction : fraction,
                (exponent ? exponent : 1) - kBias - kFractionBits<T>);
}

template <class T>
int narrow(float x) {
  return from_float(broadcast(x), T{})[kLanes<float> - 1];
}

template <class T>
float widen(int bits) {
  return to_float(Halves{} + uint16_t(bits), T{})[kLanes<float> - 1];
}

template <class T>
bool converts(int sign_bit, int bits) {
  const float sign = sign_bit ? -1 : 1, wide = widen<T>(sign_bit | bits);
  const auto rounds_to = [&](float magnitude, int expected) {
    return narrow<T>(sign * magnitude) == (sign_bit | expected);
  };
  if (bits > kInfinityBits<T>) {
    const float payload = Vector<float>(Words{} + (0x7F800000u | (bits & 0x7F)) + 1)[0];
    return wide != wide && (narrow<T>(wide) & 0x7FFF) > kInfinityBits<T> &&
           (narrow<T>(payload) & 0x7FFF) > kInfinityBits<T>;
  }
  if (bits == kInfinityBits<T>) {
    return wide == sign * INFINITY && rounds_to(INFINITY, bits) && rounds_to(__FLT_MAX__, bits);
  }
  const float value = magnitude_of<T>(bits);
  const float tie = (magnitude_of<T>(bits) + magnitude_of<T>(bits + 1)) / 2;
  return wide == sign * value && copysignf(1, wide) == sign && rounds_to(value, bits) &&
         rounds_to(nextafterf(tie, 0), bits) && rounds_to(tie, bits + bits % 2) &&
         rounds_to(nextafterf(tie, INFINITY), bits + 1);
}

template <class T>
int check_conversions(const char* name) {
  for (int bits = 0; bits < 1 << 16; ++bits) {
    if (converts<T>(bits & 0x8000, bits & 0x7FFF)) continue;
    std::printf("%s: wrong conversion at or above 0x%04x\n", name, bits);
    return 1;
  }
  return 0;
}

template <class T, class A = Accumulator<T>>
int check_parts(const char* name, char* page_end) {
  constexpr int kCount = kLanes<A>;
  T* end = reinterpret_cast<T*>(page_end);
  for (int lanes = 1; lanes < kCount; ++lanes) {
    store(end - kCount, broadcast(A(-1)));
    store(end - lanes, lane_numbers<A>() + 1, Part{lanes});
    const Vector<A> part = load(end - lanes, Part{lanes}), whole = load(end - kCount);
    for (int lane = 0; lane < kCount; ++lane) {
      const int written = lane - (kCount - lanes);
      if (part[lane] == (lane < lanes ? lane + 1 : 0) &&
          whole[lane] == (written < 0 ? -1 : written + 1)) {
        continue;
      }
      std::printf("%s: lane %d is wrong in a part of %d\n", name, lane, lanes);
      return 1;
    }
  }
  return 0;
}

}  // namespace

int check_vector_memory() {
  const size_t page = sysconf(_SC_PAGESIZE);
  void* pages = mmap(nullptr, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) return 1;
  char* end = static_cast<char*>(pages) + page;
  if (mprotect(end, page, PROT_NONE) != 0) return 1;
  return check_conversions<Float16>("float16") + check_conversions<BFloat16>("bfloat16") +
         check_parts<float>("float32", end) + check_parts<double>("float64", end) +
         check_parts<Float16>("float16", end) + check_parts<BFloat16>("bfloat16", end);
}
