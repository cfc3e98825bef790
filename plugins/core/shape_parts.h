// An output's shape from its description, in any kind of dimension: numbers, ONNX Runtime's
// symbols or TensorRT's expressions.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <vector>

#include "core/arctune.h"
#include "core/error.h"

namespace arctune {

inline bool reads_input(const ArctuneShapePart& part) {
  return part.kind == ARCTUNE_PART_AXES || part.kind == ARCTUNE_PART_ROWS;
}

// `algebra` has dims(input), name(input), constant(number) and times(a, b).
template <class Algebra>
auto evaluate_shape(const char* op, ArctuneShapeInfo shape, const ArctuneAttribute* attributes,
                    const Algebra& algebra) {
  std::vector<decltype(algebra.constant(0))> result;
  for (int i = 0; i < shape.part_count; ++i) {
    const ArctuneShapePart& part = shape.parts[i];
    if (!reads_input(part)) {
      const bool constant = part.kind == ARCTUNE_PART_CONSTANT;
      result.push_back(algebra.constant(constant ? part.source : attributes[part.source].integer));
      continue;
    }
    const auto dims = algebra.dims(part.source);
    const int rank = static_cast<int>(dims.size());
    const int end = part.end == ARCTUNE_ALL_AXES ? rank : part.end;
    const bool rows = part.kind == ARCTUNE_PART_ROWS;
    const int least = rows ? 1 : std::max(std::abs(part.begin), std::abs(end));
    if (rank < least) {
      fail(op, ": ", algebra.name(part.source), ": expected rank ", least, " or more, got rank ",
           rank);
    }
    if (rows) {
      auto count = dims[0];
      for (int axis = 1; axis < rank - 1; ++axis) count = algebra.times(count, dims[axis]);
      result.push_back(count);
    } else {
      const auto place = [rank](int axis) { return axis < 0 ? axis + rank : axis; };
      for (int axis = place(part.begin); axis < place(end); ++axis) result.push_back(dims[axis]);
    }
  }
  return result;
}

}  // namespace arctune
