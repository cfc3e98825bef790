#include "cpu/reduction.h"

#include <algorithm>
#include <memory>

#include "cpu/parallel.h"
#include "cpu/settings.h"

#if defined(__SSE2__)
#include <xmmintrin.h>
#endif

namespace arctune::cpu {
namespace {

// When threads share groups, they take about this many elements at a time, which the last-level
// cache still holds when they come back to write.
constexpr int64_t kSplitElements = int64_t{1} << 20;

// Makes this thread round subnormal results to 0, on the processors that are slow with them.
class FlushToZero {
#if defined(__SSE2__)
 public:
  explicit FlushToZero(bool wanted) {
    if (wanted) _MM_SET_FLUSH_ZERO_MODE(_MM_FLUSH_ZERO_ON);
  }
  ~FlushToZero() { _MM_SET_FLUSH_ZERO_MODE(previous_); }

 private:
  unsigned previous_ = _MM_GET_FLUSH_ZERO_MODE();
#else
 public:
  explicit FlushToZero(bool) {}
#endif
};

// The partials of `groups` groups.
template <class A>
class PartialsStore {
 public:
  PartialsStore(const Tiling& tiling, int64_t groups)
      : stride_(tiling.group_lines() == 1 ? 1 : pad_to_vectors(tiling.group_lines())),
        blocks_(tiling.blocks()),
        values_(groups ? new A[groups * group_size()] : nullptr) {}

  Partials<A> of(int64_t group) const {
    return {values_.get() + group * group_size(), stride_, blocks_};
  }

 private:
  int64_t group_size() const { return blocks_ * Partials<A>::kSlots * stride_; }

  int stride_;
  int64_t blocks_;
  std::unique_ptr<A[]> values_;
};

}  // namespace

template <class A>
void Reduction<A>::run(const Context& context, const Tiling& tiling) const {
  const bool split = tiling.blocks() > 1 && tiling.groups() < settings.split_below_rows;
  split ? run_split(context, tiling) : run_groups(context, tiling);
}

// Each thread takes whole groups.
template <class A>
void Reduction<A>::run_groups(const Context& context, const Tiling& tiling) const {
  const int64_t blocks = tiling.blocks();
  // A task uses the partials of its first group for all, so the other pages are never touched.
  const PartialsStore<A> store(tiling, blocks > 1 ? tiling.groups() : 0);
  parallel_ranges(context, tiling.groups(), blocks * tiling.tile_elements(),
                  [&](int64_t begin, int64_t end) {
                    const FlushToZero flush(flushes_subnormals);
                    alignas(64) A staged[kMaxTileElements];
                    alignas(64) A one_block[Partials<A>::kSlots * kMaxTileLines];
                    const Partials<A> partials =
                        blocks > 1 ? store.of(begin) : Partials<A>{one_block, kMaxTileLines, 1};
                    for (int64_t group = begin; group < end; ++group) {
                      const Tile first = tiling.tile(group, 0);
                      reduce(first, partials, staged);
                      for (int64_t block = 1; block < blocks; ++block) {
                        reduce(tiling.tile(group, block), partials.from_block(block), staged);
                      }
                      join(first, partials);
                      write(first, partials, staged);
                      for (int64_t block = 1; block < blocks; ++block) {
                        write(tiling.tile(group, block), partials.from_block(block), staged);
                      }
                    }
                  });
}

// Threads share the blocks of each group.
template <class A>
void Reduction<A>::run_split(const Context& context, const Tiling& tiling) const {
  const int64_t blocks = tiling.blocks();
  const int64_t batch = std::max<int64_t>(kSplitElements / (blocks * tiling.tile_elements()), 1);
  const PartialsStore<A> store(tiling, std::min(batch, tiling.groups()));
  for (int64_t first = 0; first < tiling.groups(); first += batch) {
    const int64_t groups = std::min(batch, tiling.groups() - first);
    const auto each_tile = [&](auto step) {
      parallel_ranges(context, groups * blocks, tiling.tile_elements(),
                      [&](int64_t begin, int64_t end) {
                        const FlushToZero flush(flushes_subnormals);
                        alignas(64) A staged[kMaxTileElements];
                        for (int64_t i = begin; i < end; ++i) {
                          const int64_t group = i / blocks, block = i % blocks;
                          (this->*step)(tiling.tile(first + group, block),
                                        store.of(group).from_block(block), staged);
                        }
                      });
    };
    each_tile(&Reduction::reduce);
    {
      const FlushToZero flush(flushes_subnormals);
      for (int64_t group = 0; group < groups; ++group) {
        join(tiling.tile(first + group, 0), store.of(group));
      }
    }
    each_tile(&Reduction::write);
  }
}

template class Reduction<float>;
template class Reduction<double>;

}  // namespace arctune::cpu
