// The description of an op, and one call of it. Adapters read nothing else.
// Descriptions are written in pyplugins/arctune/ops/families, and op_table.cc is made from them.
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

constexpr int kMaxAttributes = 16;
constexpr int kNone = -1;  // as the position of a tensor or an attribute

// Any position without a tensor, kNone too, reads as an absent one.
class Tensors {
 public:
  void push_back(const Tensor& tensor) { items_.push_back(tensor); }
  void reserve(size_t count) { items_.reserve(count); }
  auto begin() const { return items_.begin(); }
  auto end() const { return items_.end(); }

  const Tensor& operator[](size_t position) const {
    static const Tensor absent;
    return position < items_.size() ? items_[position] : absent;
  }

 private:
  std::vector<Tensor> items_;
};

struct Op;
using Attributes = std::array<ArctuneAttribute, kMaxAttributes>;

struct Call {
  const Op* op = nullptr;
  Tensors in, out;
  Attributes attributes{};

  int64_t integer(int attribute) const { return attributes[attribute].integer; }
  double real(int attribute) const { return attributes[attribute].real; }
};

// What a tensor may hold: the type of the earlier input `like`, or any that is listed.
struct Types {
  std::vector<DType> listed;
  int like = kNone;
  bool widened = false;  // the accumulator type of `like`
};

struct Parameter {
  const char* name;
  Types types;
  bool optional = false;
  bool grouped = false;  // repeated for each group of a variadic op
  int only_if = kNone;   // the flag without which a grouped tensor is left out
};

using Input = Parameter;

struct Output : Parameter {
  std::vector<ArctuneShapePart> shape;
  int may_share = kNone;  // the input whose buffer it may be

  ArctuneShapeInfo shape_info() const { return {static_cast<int32_t>(shape.size()), shape.data()}; }
};

// Reals must also be finite.
struct Attribute {
  ArctuneAttributeInfo info;
  const char* expected = "";  // the limits below, in words
  int64_t least = INT64_MIN, most = INT64_MAX;
  std::vector<int64_t> choices = {};
};

inline ArctuneAttributeInfo integer_attribute(const char* name, int64_t default_value) {
  return {name, false, {default_value}};
}

inline ArctuneAttributeInfo real_attribute(const char* name, float default_value) {
  ArctuneAttributeInfo info{name, true, {}};
  info.default_value.real = default_value;
  return info;
}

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

// What an op's folder adds to its description, as `Implementation <op>_op()`.
struct Implementation {
  void (*check_shapes)(const Call&);  // runs after the types have passed
  void (*cpu)(const Call&, const cpu::Context&);
  CudaKernel cuda;
  void (*check_attributes)(const Call&) = nullptr;  // rules beyond each attribute's limits
};

// Where a call has each tensor of the description, for one group; kNone if it is left out.
struct TensorGroup {
  std::vector<int> inputs, outputs;
};

struct Op : Implementation {
  const char* name;
  std::vector<Input> inputs;
  std::vector<Output> outputs;
  std::vector<Attribute> attributes;
  bool updates_state = false;
  int group_attribute = kNone;
  std::vector<TensorGroup> groups = {};  // filled by `expanded`

  bool variadic() const { return group_attribute != kNone; }
};

const std::vector<Op>& op_table();

// The op with its grouped tensors listed once for each group, as Param_0, Grad_0, Param_1...
// The attributes must have passed their checks. The result is never freed.
const Op& expanded(const Op& op, const Attributes& attributes);

}  // namespace arctune
