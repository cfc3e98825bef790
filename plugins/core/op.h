// The description of an op, and one call of it. Adapters read nothing else.
#pragma once

#include <array>
#include <vector>

#include "core/arctune.h"
#include "core/error.h"
#include "core/tensor.h"

namespace arctune {

namespace cpu {
struct Context;
}
namespace cuda {
struct Context;
}

constexpr int kMaxInputs = 10;
constexpr int kMaxOutputs = 4;
constexpr int kMaxAttributes = 12;

struct Op;
using Attributes = std::array<ArctuneAttribute, kMaxAttributes>;

struct Call {
  const Op* op = nullptr;
  std::array<Tensor, kMaxInputs> in;
  std::array<Tensor, kMaxOutputs> out;
  Attributes attributes{};

  int64_t integer(int attribute) const { return attributes[attribute].integer; }
  double real(int attribute) const { return attributes[attribute].real; }
};

// What an input may hold. "Data" is the type of input 0.
enum class Accepts {
  kFloat,
  kFloat32,
  kFloatOrIndex,
  kData,
  kAccumulator,
  kIndex,
  kInt64,
  kDataOrIndex
};

enum Presence { kRequired, kOptional };

struct Input {
  const char* name;
  Accepts accepts;
  Presence presence = kRequired;
};

using Output = ArctuneOutputInfo;

// The values that an attribute may take; reals must also be finite.
enum class Range { kAny, kFlag, kNonNegative };

struct Attribute {
  ArctuneAttributeInfo info;
  Range range;
};

Attribute integer_attribute(const char* name, int64_t default_value, Range range = Range::kAny);
Attribute real_attribute(const char* name, float default_value, Range range = Range::kAny);

struct CudaKernel {
  void (*run)(const Call&, cuda::Context&) = nullptr;
  size_t (*workspace)(const Call&) = nullptr;  // never shrinks when a dimension grows
};

#ifdef ARCTUNE_WITH_CUDA
#define ARCTUNE_CUDA_KERNEL(name) (CudaKernel{cuda::name, cuda::name##_workspace})
#else
#define ARCTUNE_CUDA_KERNEL(name) (CudaKernel{})
#endif

#define ARCTUNE_DECLARE_KERNELS(name)     \
  namespace cpu {                         \
  void name(const Call&, const Context&); \
  }                                       \
  namespace cuda {                        \
  void name(const Call&, Context&);       \
  size_t name##_workspace(const Call&);   \
  }

struct Op {
  const char* name;
  std::vector<Input> inputs;
  std::vector<Output> outputs;
  std::vector<Attribute> attributes;
  void (*check_shapes)(const Call&);  // runs after the types have passed
  void (*cpu)(const Call&, const cpu::Context&);
  CudaKernel cuda;
  void (*check_attributes)(const Call&) = nullptr;  // rules beyond each attribute's range
  void (*check_outputs)(const Call&) = nullptr;     // which optional outputs may be asked for
  bool updates_state = false;
};

const std::vector<Op>& op_table();

}  // namespace arctune
