// Written by cmake/write_op_table.py from the ops' descriptions. Do not edit.
// clang-format off
#include "core/op.h"

namespace arctune {

static_assert(kMaxAttributes >= 2);

Implementation powers_op();
Implementation descend_op();

const std::vector<Op>& op_table() {
  static const std::vector<Op> table = {
    {powers_op(), "Powers",
     {{"X", {{DType::kFloat32}, kNone, false}, false, false, kNone},
      {"W", {{}, 0, false}, false, false, kNone}},
     {{Parameter{"Y", {{}, 0, false}, false, false, kNone}, {{ARCTUNE_PART_AXES, 0, 0, ARCTUNE_ALL_AXES}, {ARCTUNE_PART_AXES, 1, 0, 1}, {ARCTUNE_PART_ATTRIBUTE, 0, 0, 0}}, kNone}},
     {{integer_attribute("k", 2), "a value of at least 1", 1, INT64_MAX, {}}},
     false, kNone},
    {descend_op(), "Descend",
     {{"Rate", {{DType::kFloat32}, kNone, false}, false, false, kNone},
      {"Param", {{DType::kFloat32, DType::kFloat64}, kNone, false}, false, true, kNone},
      {"Grad", {{}, 1, false}, false, true, kNone},
      {"Steps", {{DType::kInt64}, kNone, false}, false, true, 1}},
     {{Parameter{"ParamOut", {{}, 1, false}, false, true, kNone}, {{ARCTUNE_PART_AXES, 1, 0, ARCTUNE_ALL_AXES}}, 1},
      {Parameter{"StepsOut", {{DType::kInt64}, kNone, false}, false, true, 1}, {{ARCTUNE_PART_AXES, 3, 0, ARCTUNE_ALL_AXES}}, 3}},
     {{integer_attribute("groups", 1), "a value of at least 1 and at most 4096", 1, 4096, {}},
      {integer_attribute("counted", 0), "0 or 1", INT64_MIN, INT64_MAX, {0, 1}}},
     true, 0},
  };
  return table;
}

}  // namespace arctune
