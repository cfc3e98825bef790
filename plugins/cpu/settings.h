// The CPU back end's dispatch thresholds. thresholds() lists them.
#pragma once

#include <cstdint>

namespace arctune::cpu {

struct Settings {
  // Elements of a tile. A row that is wider is reduced block by block.
  int64_t tile_elements = 2048;
  // The least work that is worth a task of the thread pool.
  int64_t task_elements = 16384;
  // With fewer groups of lines than this, threads share the blocks of each.
  int64_t split_below_rows = 32;
  // Up to this many columns are folded to fill whole vectors.
  int64_t fold_columns = 7;
};

extern Settings settings;

}  // namespace arctune::cpu
