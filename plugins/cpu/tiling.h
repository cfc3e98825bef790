// Cuts a tensor [outer, length, inner], whose lines run along the middle axis, into tiles. Lines
// are taken in groups, and each group in blocks. The cut depends on the shape alone, and so do the
// results.
#pragma once

#include "cpu/tile.h"

namespace arctune::cpu {

class Tiling {
 public:
  Tiling(int64_t outer, int64_t length, int64_t inner = 1);

  int64_t groups() const { return groups_; }
  int64_t blocks() const { return blocks_; }
  int group_lines() const { return group_lines_; }
  int block_length() const { return block_length_; }
  int64_t tile_elements() const { return int64_t{group_lines_} * block_length_; }

  Tile tile(int64_t group, int64_t block) const;

 private:
  int64_t outer_, length_, inner_;
  int group_lines_, block_length_;
  int folded_width_ = 0;
  int64_t groups_per_slice_ = 1;  // of columns, in one [length, inner] slice
  int64_t groups_, blocks_;
};

constexpr int pad_to_vectors(int count) { return (count + kMaxLanes - 1) / kMaxLanes * kMaxLanes; }

}  // namespace arctune::cpu
