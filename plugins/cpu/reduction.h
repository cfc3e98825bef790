// The line reduction that softmax and both cross-entropies share: reduce each tile, join the blocks
// of each line, then write each tile.
#pragma once

#include "cpu/backend.h"
#include "cpu/tiling.h"

namespace arctune::cpu {

// What a group's blocks hand from step to step: for each block, kSlots arrays with a value for each
// line, padded to whole vectors. The op gives the slots their meaning.
template <class A>
struct Partials {
  static constexpr int kSlots = 3;

  A* slot(int index, int64_t block = 0) const { return values + (block * kSlots + index) * stride; }
  Partials from_block(int64_t block) const { return {slot(0, block), stride, blocks}; }

  // In float64 and in order, so that millions of terms lose nothing.
  A sum_over_blocks(int index, int line) const {
    double sum = 0;
    for (int64_t block = 0; block < blocks; ++block) sum += slot(index, block)[line];
    return A(sum);
  }

  A* values;
  int stride;
  int64_t blocks;
};

template <class A>
class Reduction {
 public:
  // reduce and write get the tile's own block as block 0, and room for kMaxTileElements. With one
  // block to a line, `staged` is still as reduce left it when write runs.
  virtual void reduce(const Tile& tile, Partials<A> partials, A* staged) const = 0;
  virtual void join(const Tile& first_tile, Partials<A> partials) const = 0;
  virtual void write(const Tile&, Partials<A>, A* /*staged*/) const {}

  void run(const Context& context, const Tiling& tiling) const;

  // Subnormal results cost some processors a hundred cycles each, here and in the next op, and
  // the tail of a sharp softmax is full of them.
  bool flushes_subnormals = false;

 protected:
  ~Reduction() = default;

 private:
  void run_groups(const Context& context, const Tiling& tiling) const;
  void run_split(const Context& context, const Tiling& tiling) const;
};

}  // namespace arctune::cpu
