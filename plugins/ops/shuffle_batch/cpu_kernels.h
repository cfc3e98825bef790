// FeistelPermutation's rounds (permutation.h), for many rows at a time.
#pragma once

#include "cpu/vector.h"
#include "ops/shuffle_batch/feistel_network.h"

namespace arctune::cpu {
namespace {

ARCTUNE_INLINE uint32_t mix_bits(uint32_t h) {
  h = (h ^ (h >> 16)) * 0x85EBCA6Bu;
  h = (h ^ (h >> 13)) * 0xC2B2AE35u;
  return h ^ (h >> 16);
}

// One row's rounds are a chain of dependent products. The compiler makes vectors of these loops.
void feistel_pass(const FeistelNetwork& network, int64_t begin, int64_t end, int64_t* order) {
  constexpr int kRows = 128;
  const int bits = network.bits;
  const uint32_t low_mask = (1u << bits) - 1, high_count = network.high_count;
  for (int64_t first = begin; first < end; first += kRows) {
    alignas(64) uint32_t low[kRows], high[kRows];
    for (int i = 0; i < kRows; ++i) {
      low[i] = uint32_t(first + i) & low_mask;
      high[i] = uint32_t(uint64_t(first + i) >> bits);
    }
    for (int round = 0; round < FeistelNetwork::kRounds; round += 2) {
      const uint32_t low_key = network.keys[round], high_key = network.keys[round + 1];
      for (int i = 0; i < kRows; ++i) low[i] = (low[i] + mix_bits(high[i] ^ low_key)) & low_mask;
      for (int i = 0; i < kRows; ++i) {
        const uint32_t sum =
            high[i] + uint32_t((uint64_t(mix_bits(low[i] ^ high_key)) * high_count) >> 32);
        high[i] = sum >= high_count ? sum - high_count : sum;
      }
    }
    const int count = end - first < kRows ? int(end - first) : kRows;
    for (int i = 0; i < count; ++i) order[first + i] = int64_t(high[i]) << bits | low[i];
  }
}

}  // namespace
}  // namespace arctune::cpu
