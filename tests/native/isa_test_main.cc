// usage: vectors_ISA ISA
#include <cstdio>
#include <exception>

#include "checks.h"
#include "cpu/backend.h"

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  try {
    arctune::cpu::select_isa(argv[1]);
  } catch (const std::exception& error) {
    std::printf("skipped: %s\n", error.what());
    return 77;
  }
  return check_vector_math() + check_vector_memory() != 0;
}
