#include <algorithm>
#include <cstring>
#include <numeric>
#include <vector>

#include "core/checks.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "ops/shuffle_batch/permutation.h"
#include "ops/shuffle_batch/shuffle_batch.h"

namespace arctune::cpu {
namespace {

// Computing an index, or missing the cache on a row, costs about as much as this many elements.
constexpr int64_t kRowElements = 32;

// Wide rows are shared among threads in pieces of this many bytes.
constexpr int64_t kPieceBytes = 1 << 16;

constexpr int64_t kLookahead = 16;
constexpr int64_t kNoSource = -1;

void fill_permutation(const Context& context, SeedStream stream, int64_t rows, int64_t* order) {
  if (rows > kMaxSortedRows) {
    const FeistelPermutation permutation(stream, rows);
    return parallel_ranges(context, rows, kRowElements, [&](int64_t begin, int64_t end) {
      kernels().feistel_pass(permutation, begin, end, order);
      for (int64_t row = begin; row < end; ++row) {
        if (order[row] >= rows) order[row] = permutation(order[row]);
      }
    });
  }
  uint64_t keys[kMaxSortedRows];
  for (int row = 0; row < rows; ++row) keys[row] = stream.sort_key(row);
  std::iota(order, order + rows, int64_t{0});
  std::sort(order, order + rows,
            [&](int64_t a, int64_t b) { return keys[a] != keys[b] ? keys[a] < keys[b] : a < b; });
}

// Rows of a few bytes, whose copies are single instructions once their size is a constant.
template <int64_t kBytes>
void gather_narrow_rows(const Context& context, const char* x, const int64_t* source, int64_t rows,
                        char* out) {
  static constexpr char kZeros[kBytes] = {};
  parallel_ranges(context, rows, kRowElements, [=](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      if (row + kLookahead < end && source[row + kLookahead] != kNoSource) {
        __builtin_prefetch(x + source[row + kLookahead] * kBytes);
      }
      const char* from = source[row] == kNoSource ? kZeros : x + source[row] * kBytes;
      std::memcpy(out + row * kBytes, from, kBytes);
    }
  });
}

// out[row] = x[source[row]], or zeros for kNoSource.
void gather_rows(const Context& context, const Tensor& x, const int64_t* source,
                 const Tensor& out) {
  const ShuffleRows rows(x);
  const auto narrow = rows.bytes == 2    ? gather_narrow_rows<2>
                      : rows.bytes == 4  ? gather_narrow_rows<4>
                      : rows.bytes == 8  ? gather_narrow_rows<8>
                      : rows.bytes == 16 ? gather_narrow_rows<16>
                                         : nullptr;
  if (narrow) return narrow(context, x.as<char>(), source, rows.count, out.as<char>());
  const int64_t pieces = ceil_div(rows.bytes, kPieceBytes);
  const int64_t work = kRowElements + std::min(rows.bytes, kPieceBytes) / int64_t{sizeof(float)};
  parallel_ranges(context, rows.count * pieces, work, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t row = pieces == 1 ? i : i / pieces;
      const int64_t start = (i - row * pieces) * kPieceBytes;
      const int64_t size = std::min(kPieceBytes, rows.bytes - start);
      if (row + kLookahead < rows.count && source[row + kLookahead] != kNoSource) {
        __builtin_prefetch(x.as<char>() + source[row + kLookahead] * rows.bytes);
      }
      char* to = out.as<char>() + row * rows.bytes + start;
      if (source[row] == kNoSource) {
        std::memset(to, 0, size);
      } else {
        std::memcpy(to, x.as<char>() + source[row] * rows.bytes + start, size);
      }
    }
  });
}

}  // namespace

void shuffle_batch(const Call& call, const Context& context) {
  const Tensor& seed = call.in[1];
  const SeedStream stream(seed.present() ? *seed.as<int64_t>() : call.integer(0));
  int64_t* order = call.out[1].as<int64_t>();
  fill_permutation(context, stream, ShuffleRows(call.in[0]).count, order);
  gather_rows(context, call.in[0], order, call.out[0]);
  *call.out[2].as<int64_t>() = stream.next_seed();
}

// Gathers by the inverse, so that each row has one writer whatever the indices are.
void shuffle_batch_grad(const Call& call, const Context& context) {
  const int64_t rows = ShuffleRows(call.in[0]).count;
  expect_in_range(call, 1, rows);
  const Indices order = call.in[1].indices();
  std::vector<int64_t> inverse(rows, kNoSource);
  for (int64_t row = 0; row < rows; ++row) inverse[order[row]] = row;
  gather_rows(context, call.in[0], inverse.data(), call.out[0]);
}

}  // namespace arctune::cpu
