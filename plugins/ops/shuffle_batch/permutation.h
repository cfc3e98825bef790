// The permutation of ShuffleBatch, as docs/ops.md defines it. Stored models rely on every
// constant here: none may change.
#pragma once

#include <cstdint>

#include "core/host_device.h"
#include "ops/shuffle_batch/feistel_network.h"

namespace arctune {

// Up to here rows are sorted by random keys, which is uniform. A Feistel network, which needs no
// sort, is not on domains this small.
constexpr int kMaxSortedRows = 256;

class SeedStream {
 public:
  ARCTUNE_HOST_DEVICE explicit SeedStream(int64_t seed) : state_(mix(uint64_t(seed))) {}

  ARCTUNE_HOST_DEVICE int64_t next_seed() const { return int64_t(draw(0) >> 1); }
  ARCTUNE_HOST_DEVICE uint64_t sort_key(int row) const { return draw(row + 1) >> 11; }
  ARCTUNE_HOST_DEVICE uint32_t round_key(int round) const {
    return uint32_t(draw(round + 1) >> 32);
  }

 private:
  static ARCTUNE_HOST_DEVICE uint64_t mix(uint64_t z) {
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9u;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBu;
    return z ^ (z >> 31);
  }

  ARCTUNE_HOST_DEVICE uint64_t draw(int index) const {
    return mix(state_ + uint64_t(index + 1) * 0x9E3779B97F4A7C15u);
  }

  uint64_t state_;
};

// Permutes a grid that just covers the rows, and walks on from the few cells past the last row.
class FeistelPermutation : public FeistelNetwork {
 public:
  ARCTUNE_HOST_DEVICE FeistelPermutation(SeedStream stream, int64_t rows) : rows_(rows) {
    while ((rows - 1) >> (2 * bits)) ++bits;
    high_count = uint32_t(((rows - 1) >> bits) + 1);
    for (int round = 0; round < kRounds; ++round) keys[round] = stream.round_key(round);
  }

  ARCTUNE_HOST_DEVICE int64_t operator()(int64_t row) const {
    const uint32_t low_mask = (1u << bits) - 1;
    uint32_t low = uint32_t(row) & low_mask;
    uint32_t high = uint32_t(row >> bits);
    do {
      for (int round = 0; round < kRounds; round += 2) {
        low = (low + mix(high ^ keys[round])) & low_mask;
        high += uint32_t((uint64_t(mix(low ^ keys[round + 1])) * high_count) >> 32);
        if (high >= high_count) high -= high_count;
      }
      row = int64_t(high) << bits | low;
    } while (row >= rows_);
    return row;
  }

 private:
  static ARCTUNE_HOST_DEVICE uint32_t mix(uint32_t h) {
    h = (h ^ (h >> 16)) * 0x85EBCA6Bu;
    h = (h ^ (h >> 13)) * 0xC2B2AE35u;
    return h ^ (h >> 16);
  }

  int64_t rows_;
};

}  // namespace arctune
