#include "cpu/sparse_rows.h"

namespace arctune::cpu {

// A radix sort, over the digits that rows below `limit` can have.
std::vector<RowEntry> sorted_entries(const Tensor& rows, int64_t limit) {
  constexpr int kDigitBits = 8, kDigits = 1 << kDigitBits;
  std::vector<RowEntry> entries(rows.size()), sorted(entries.size());
  const Indices values = rows.indices();
  for (size_t i = 0; i < entries.size(); ++i) entries[i] = {values[i], int64_t(i)};
  for (int shift = 0; (limit - 1) >> shift > 0; shift += kDigitBits) {
    const auto digit = [&](const RowEntry& entry) { return entry.row >> shift & (kDigits - 1); };
    int64_t next[kDigits + 1] = {};
    for (const RowEntry& entry : entries) ++next[digit(entry) + 1];
    for (int i = 0; i < kDigits; ++i) next[i + 1] += next[i];
    for (const RowEntry& entry : entries) sorted[next[digit(entry)]++] = entry;
    entries.swap(sorted);
  }
  return entries;
}

}  // namespace arctune::cpu
