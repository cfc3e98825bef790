#pragma once

#include <cstdint>

namespace arctune {

// A dispatch threshold, listed by arctune_describe so that tests can stand on both sides of it.
struct Threshold {
  const char* name;
  int64_t* value;
  int64_t least, most;  // what arctune_set_threshold accepts
};

}  // namespace arctune
