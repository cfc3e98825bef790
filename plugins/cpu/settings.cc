#include "cpu/settings.h"

#include "cpu/backend.h"
#include "cpu/tile.h"

namespace arctune::cpu {

Settings settings;

std::vector<Threshold> thresholds() {
  return {{"cpu.tile_elements", &settings.tile_elements, kMaxLanes, kMaxTileElements},
          {"cpu.fold_columns", &settings.fold_columns, 0, kMaxLanes},
          {"cpu.task_elements", &settings.task_elements, 1, int64_t{1} << 40},
          {"cpu.split_below_rows", &settings.split_below_rows, 0, int64_t{1} << 40}};
}

}  // namespace arctune::cpu
