// The head's first sweep on Hopper. X is a tile of samples, and Y one part of the classes.
#include <algorithm>

#include "cuda/thresholds.h"
#include "ops/margin_head/cuda_unit_ring.cuh"

namespace arctune::cuda::head {
namespace {

constexpr int kMaxSpareTiles = 640;  // of partial mixtures, beyond one for each tile of samples
constexpr int kMaxBlocks = 160;      // bounds the workspace, which is sized without a device

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

template <class P, int kPanels>
__device__ void attend_tiles(const Head& head, const Attention& attention,
                             const TileStream<kPanels>& stream, int sample_tile, int part,
                             int first_class, int pairs) {
  TileProducts<P, kPanels> products(stream);
  const int64_t sample = int64_t{sample_tile} * kTile + products.row;
  // O and the sums are relative to 2^max. Arrays of two are for `row` and `row + 8`.
  float max[2] = {kNoMaximum, kNoMaximum}, sum[2] = {0, 0};
  const int target[2] = {head.samples[sample].target - first_class,
                         head.samples[sample + 8].target - first_class};
  auto& maxima = stream.memory->figures;

  const auto weigh = [&](int tile, Scores& s) {
    const bool* notes = reinterpret_cast<const bool*>(stream.memory->notes[tile % 2]);
#pragma unroll
    for (int i = 0; i < 32; ++i) s.at[i] *= head.rate;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const unsigned absent = __ballot_sync(kAllLanes, notes[side * kWarp + threadIdx.x % kWarp]);
      unsigned masked[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const unsigned at = target[half] - tile * kTile - side * kWarp;
        masked[half] = (absent | (at < kWarp ? 1u << at : 0)) >> products.column;
      }
      if (!(masked[0] | masked[1])) continue;
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        if (masked[i / 2 % 2] >> (i / 4 * 8 + i % 2) & 1) s.at[side * 16 + i] = -INFINITY;
      }
    }
    float top[2] = {max[0], max[1]};
#pragma unroll
    for (int i = 0; i < 32; ++i) top[i / 2 % 2] = fmaxf(top[i / 2 % 2], s.at[i]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      top[half] = ceilf(lane_max(top[half], 4));
      sum[half] *= fast_exp2(max[half] - top[half]);
    }
    maxima[tile % 2][products.thread] = {top[0], top[1]};
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      s.at[i] = fast_exp2(s.at[i] - (top[i / 2 % 2] - kHeadroomBits));
      sum[i / 2 % 2] += s.at[i];
    }
  };
  const auto adopt_maxima = [&](int owner) {
    const auto top = bit_cast<Array<float, 2>>(maxima[owner][products.thread]);
    if (!__any_sync(kAllLanes, top.at[0] != max[0] || top.at[1] != max[1])) return;
    float rescale[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      rescale[half] = fast_exp2(max[half] - top.at[half]);
      max[half] = top.at[half];
      if (owner != products.group) sum[half] *= rescale[half];
    }
    products.for_each_pair(
        [&](int half, int, float& a, float& b) { a *= rescale[half], b *= rescale[half]; });
  };
  stream.await_x();
  products.run(0, pairs, weigh, adopt_maxima);

  const int64_t slot = part * head.padded_batch + sample;
  products.for_each_pair([&](int half, int column, float& a, float& b) {
    float* mixture = attention.mixtures + (slot + 8 * half) * (kPanels * kWidthUnit);
    *reinterpret_cast<float2*>(mixture + column) = {a, b};
  });
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float total = lane_sum(sum[half], 4);
    Progress& progress = attention.progress[slot + 8 * half];
    if (products.column == 0) progress.sums[products.group] = total;
    if (products.column == 0 && products.group == 0) progress.max = max[half];
  }
}

#endif

template <class P, int kPanels>
__global__ void __launch_bounds__(kSweepThreads, 1)
    attend_kernel(const __grid_constant__ Head head, const __grid_constant__ Rings rings,
                  const __grid_constant__ Attention attention, int first_sample_tile) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const int part = blockIdx.x / rings.readers, reader = blockIdx.x % rings.readers;
  const int sample_tile = first_sample_tile + reader;
  const int64_t all_pairs = (head.centres.classes + kPair - 1) / kPair;
  const int first_pair = all_pairs * part / attention.parts;
  const int pairs = all_pairs * (part + 1) / attention.parts - first_pair;
  const TileStream<kPanels> stream;
  const UnitRing<P, kPanels> ring(rings, part);
  await_earlier_work();
  if (warpgroup() < 2) {
    take_registers<208>();
    attend_tiles<P>(head, attention, stream, sample_tile, part, first_pair * kPair, pairs);
  } else {
    keep_registers<88>();
    const int warp = threadIdx.x % kGroupThreads / kWarp;
    if (warp < kWritingWarps) {
      if (rings.counts)
        ring.write(head, warp * rings.readers + reader, first_pair * kPair, 2 * pairs);
    } else if (threadIdx.x % kWarp == 0) {
      stream.load_x(static_cast<const char*>(head.embeddings.data) +
                    int64_t{sample_tile} * TileMemory<kPanels>::kTileBytes);
      for (int tile = 0; tile < 2 * pairs; ++tile) {
        const int64_t at = 2 * first_pair + tile;
        if (rings.counts) {
          ring.read(tile, stream);
        } else {
          stream.load_y(tile, rings.tiles + at * TileMemory<kPanels>::kTileBytes,
                        rings.absent + at * kTile);
        }
      }
    }
  }
#endif
}

// One launch takes `readers` tiles of samples, and gives each a block in every part.
struct Plan {
  int64_t readers, parts;
};

Plan fastest_plan(int64_t sample_tiles, int64_t pairs, int64_t blocks) {
  const auto time = [&](Plan plan) {
    // Making unit centres slows the products, and starting and ending cost about two pairs.
    const double pair = 1 + 0.6 / plan.readers;
    return ceil_div(sample_tiles, plan.readers) * (ceil_div(pairs, plan.parts) * pair + 2);
  };
  Plan best{1, 1};
  for (int64_t readers = 1; readers <= std::min(sample_tiles, blocks); ++readers) {
    const int64_t parts = std::min({blocks / readers, pairs, 1 + kMaxSpareTiles / sample_tiles});
    if (time({readers, parts}) < time(best)) best = {readers, parts};
  }
  return best;
}

}  // namespace

Attention warpgroup_attend(const Head& head, Context& context) {
  const int64_t width = head.embeddings.width, sample_tiles = ceil_div(head.batch, kTile);
  const int64_t pairs = ceil_div(head.centres.classes, kPair);
  const Plan plan = fastest_plan(
      sample_tiles, pairs,
      std::min<int64_t>({context.device.multiprocessors, kMaxBlocks, limits.head_blocks}));
  const Attention attention{static_cast<int>(plan.parts),
                            context.take<Progress>(plan.parts * head.padded_batch),
                            context.take<float>(plan.parts * head.padded_batch * width)};
  const bool in_advance = 2 * pairs <= limits.head_advance_tiles;
  const int64_t slots = ring_slots(plan.readers);
  const int64_t all_slots = in_advance ? 2 * pairs : plan.parts * slots;
  Rings rings{0, static_cast<int>(slots), context.take<char>(all_slots * kTile * width * 2),
              context.take<bool>(all_slots * kTile), nullptr};
  if (in_advance) {
    write_unit_centres(head, 0, pairs * kPair,
                       {rings.tiles, head.embeddings.type, width, Layout::kTiles}, rings.absent,
                       context);
  } else {
    rings.counts = context.take<SlotCounts>(all_slots);
  }
  for (int64_t first = 0; first < sample_tiles; first += plan.readers) {
    rings.readers = std::min(plan.readers, sample_tiles - first);
    if (!in_advance) context.fill(rings.counts, 0, all_slots * sizeof(SlotCounts));
    with_tile_type(head.embeddings, [&](auto p, auto panels) {
      constexpr int kPanels = decltype(panels)::value;
      Grid grid{plan.parts * rings.readers, kSweepThreads, kSharedBytes<kPanels>};
      grid.together = !in_advance;
      grid.early = in_advance;
      context.launch(attend_kernel<decltype(p), kPanels>, grid, head, rings, attention, first);
    });
  }
  return attention;
}

size_t warpgroup_workspace(const HeadArgs& args) {
  const int64_t width = padded(args.width, kWidthUnit), pairs = ceil_div(args.classes, kPair);
  const int64_t sample_tiles = padded(args.batch, kPair) / kTile;
  // Padding to a pair adds at most one tile to each part.
  const int64_t mixtures = kTile * std::min(sample_tiles * std::min<int64_t>(pairs, kMaxBlocks),
                                            sample_tiles + kMaxSpareTiles + kMaxBlocks);
  // Either way takes at most this many tiles, at any width.
  const int64_t slots = std::min(pairs * ring_slots(sample_tiles), kMaxBlocks * ring_slots(1));
  return room_for<Progress>(mixtures) + room_for<float>(mixtures * width) +
         room_for<char>(slots * kTile * width * 2) + room_for<bool>(slots * kTile) +
         room_for<SlotCounts>(slots);
}

}  // namespace arctune::cuda::head
