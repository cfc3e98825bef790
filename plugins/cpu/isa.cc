// Chooses among the instruction sets at run time.
#include <atomic>

#include "core/error.h"
#include "cpu/backend.h"
#include "cpu/kernels.h"

namespace arctune::cpu {
namespace {

struct Isa {
  const char* name;
  const KernelTable* kernels;
};

// Must ask for all that cmake/cpu.cmake turns on. Every processor with AVX2 has F16C.
std::vector<Isa> detect() {
  std::vector<Isa> found = {{"baseline", &baseline_kernels}};
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
  found.push_back({"avx2", &avx2_kernels});
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    found.push_back({"avx512", &avx512_kernels});
  }
#endif
  return found;
}

const std::vector<Isa>& runnable() {
  static const std::vector<Isa> isas = detect();
  return isas;
}

std::atomic<const Isa*>& selected() {
  static std::atomic<const Isa*> isa{&runnable().back()};
  return isa;
}

}  // namespace

const KernelTable& kernels() { return *selected().load()->kernels; }

std::vector<std::string> available_isas() {
  std::vector<std::string> names;
  for (const Isa& isa : runnable()) names.push_back(isa.name);
  return names;
}

std::string selected_isa() { return selected().load()->name; }

void select_isa(const std::string& name) {
  std::string known;
  for (const Isa& isa : runnable()) {
    if (name == isa.name) return selected().store(&isa);
    known += text(known.empty() ? "" : ", ", isa.name);
  }
  fail("instruction set: expected one that this machine runs (", known, "), got ", name);
}

}  // namespace arctune::cpu
