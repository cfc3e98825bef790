#pragma once

#include <string>
#include <vector>

#include "core/threshold.h"

namespace arctune {

std::vector<Threshold> all_thresholds();

// The JSON of arctune_describe.
std::string describe();

}  // namespace arctune
