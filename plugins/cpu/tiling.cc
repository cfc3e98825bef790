#include "cpu/tiling.h"

#include <algorithm>
#include <numeric>

#include "core/tensor.h"
#include "cpu/settings.h"

namespace arctune::cpu {
namespace {

// Runs that are shorter than this waste cache lines and prefetches.
constexpr int64_t kLeastColumns = 64;

int64_t whole_vectors(int64_t count) { return count / kMaxLanes * kMaxLanes; }

bool worth_folding(int64_t length, int64_t inner, int64_t capacity) {
  return inner <= settings.fold_columns && length >= kMaxLanes &&
         std::lcm(inner, kMaxLanes) <= capacity;
}

}  // namespace

Tiling::Tiling(int64_t outer, int64_t length, int64_t inner)
    : outer_(outer), length_(length), inner_(inner) {
  const int64_t capacity = whole_vectors(settings.tile_elements);
  const int64_t nonempty = std::max<int64_t>(length, 1);
  if (inner == 1) {
    block_length_ = int(std::min(nonempty, capacity));
    group_lines_ = int(std::min<int64_t>(capacity / pad_to_vectors(block_length_), kMaxTileLines));
    groups_ = ceil_div(outer, group_lines_);
  } else if (worth_folding(length, inner, capacity)) {
    folded_width_ = std::lcm(int(inner), kMaxLanes);
    group_lines_ = int(inner);
    block_length_ = int(std::min(length, capacity / folded_width_ * folded_width_ / inner));
    groups_ = outer;
  } else {
    const int64_t columns = std::max(whole_vectors(capacity / nonempty), kLeastColumns);
    group_lines_ = int(std::min({columns, inner, capacity, int64_t{kMaxTileLines}}));
    block_length_ = int(std::min(nonempty, capacity / pad_to_vectors(group_lines_)));
    groups_per_slice_ = ceil_div(inner, group_lines_);
    groups_ = outer * groups_per_slice_;
  }
  blocks_ = ceil_div(nonempty, block_length_);
}

Tile Tiling::tile(int64_t group, int64_t block) const {
  Tile tile;
  tile.columns = inner_ != 1;
  tile.first_position = block * block_length_;
  const int length = int(std::min<int64_t>(block_length_, length_ - tile.first_position));
  const bool last_block = block + 1 == blocks_;
  if (tile.columns) {
    const int64_t slice = group / groups_per_slice_;
    const int64_t column = group % groups_per_slice_ * group_lines_;
    tile.line_count = tile.width = int(std::min<int64_t>(group_lines_, inner_ - column));
    tile.height = length;
    tile.stride = inner_;
    tile.first_line = slice * inner_ + column;
    const int64_t slice_offset = slice * length_ * inner_;
    tile.offset = slice_offset + tile.first_position * inner_ + column;
    const int64_t next_column = column + tile.width;
    const int64_t next_group =
        slice_offset + (next_column < inner_ ? next_column : length_ * inner_);
    tile.next_offset = last_block ? next_group : tile.offset + length * inner_;
  } else {
    tile.first_line = group * group_lines_;
    tile.line_count = tile.height = int(std::min<int64_t>(group_lines_, outer_ - tile.first_line));
    tile.width = length;
    tile.stride = length_;
    tile.offset = tile.first_line * length_ + tile.first_position;
    tile.next_offset = tile.offset + tile.height * length;
  }
  tile.last_width = tile.width;
  if (folded_width_) {
    const int elements = tile.height * tile.width;
    tile.stride = tile.width = folded_width_;
    tile.height = int(ceil_div(elements, tile.width));
    tile.last_width = elements - (tile.height - 1) * tile.width;
  }
  tile.staged_stride = pad_to_vectors(tile.width);
  return tile;
}

}  // namespace arctune::cpu
