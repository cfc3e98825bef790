// Between the lines of a tile and its columns, of which a folded tile has several to a line.
#pragma once

#include "cpu/tile.h"
#include "cpu/vector_memory.h"

namespace arctune::cpu {
namespace {

ARCTUNE_INLINE int run_width(const Tile& tile, int run) {
  return run + 1 < tile.height ? tile.width : tile.last_width;
}

// Returns a value for each column: `lines` itself, or `room` filled from it.
template <class A>
ARCTUNE_INLINE const A* spread_lines(const Tile& tile, const A* lines, A* room) {
  if (!tile.columns || tile.line_count == tile.width) return lines;
  for (int line = 0; line < tile.line_count; ++line) {
    for (int i = line; i < tile.width; i += tile.line_count) room[i] = lines[line];
  }
  return room;
}

template <class A, class Join>
ARCTUNE_INLINE void fold_columns(const Tile& tile, const A* columns, A* lines, Join join) {
  if (tile.line_count == tile.width) {
    for (int i = 0; i < tile.width; i += kLanes<A>) store(lines + i, load(columns + i));
    return;
  }
  for (int line = 0; line < tile.line_count; ++line) {
    A value = columns[line];
    for (int i = line + tile.line_count; i < tile.width; i += tile.line_count) {
      value = join(value, columns[i]);
    }
    lines[line] = value;
  }
}

}  // namespace
}  // namespace arctune::cpu
