// The unit of work of the CPU kernels: a piece of a tensor that fits in the L1 cache.
// Every instruction set's code includes this file, so it holds data only (see kernels.h).
#pragma once

#include <cstdint>

namespace arctune::cpu {

constexpr int kMaxTileElements = 4096;
constexpr int kMaxTileLines = 256;
constexpr int kMaxLanes = 16;

// A line is what one reduction runs along: a row of the tensor, or a column for an inner axis.
// A tile is `height` runs of `width` adjacent elements, and holds one block of each of its lines.
//
// A few columns would fill few lanes, so such a tile is folded: a run takes in several positions,
// column i belongs to line i % line_count, and the last run may be short.
struct Tile {
  int64_t offset;       // of the first element in the tensor
  int64_t next_offset;  // of the tile that is likely to follow, to prefetch
  int64_t stride;       // between runs in the tensor
  int staged_stride;    // between runs in a staging buffer: width, padded to whole vectors
  int height, width, last_width;
  bool columns;  // whether lines cross the runs
  int line_count;
  int64_t first_line;
  int64_t first_position;  // along the lines
};

}  // namespace arctune::cpu
