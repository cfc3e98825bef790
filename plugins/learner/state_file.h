// A learner's tensors as a file. docs/device.md gives the format.
#pragma once

#include "learner/tensors.h"

namespace arctune::learner {

// `data` is what `path` holds. Fails if it is damaged, or is not of the bundle `id`.
Pool decode_state(const Runtime& runtime, std::string_view data, uint32_t id,
                  const std::string& path);

// `checksum` is the last 8 bytes of the only file that may be replaced, and becomes the new one's.
void write_state(const Runtime& runtime, const Pool& state, uint32_t id, const std::string& path,
                 std::string& checksum);

}  // namespace arctune::learner
