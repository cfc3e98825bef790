// The parameters of ShuffleBatch's Feistel network. Data only: see cpu/kernels.h.
#pragma once

#include <cstdint>

namespace arctune {

// It permutes a grid of 2^bits x `high_count` cells.
struct FeistelNetwork {
  static constexpr int kRounds = 12;

  int bits = 0;
  uint32_t high_count = 0;
  uint32_t keys[kRounds] = {};
};

}  // namespace arctune
