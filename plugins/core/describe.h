#pragma once

#include <string>
#include <vector>

#include "core/op.h"
#include "core/threshold.h"

namespace arctune {

std::vector<Threshold> all_thresholds();

// The op as the C interface shows it. The result is never freed.
const ArctuneOpInfo& info_of(const Op& op);

// The JSON of arctune_describe.
std::string describe();

}  // namespace arctune
