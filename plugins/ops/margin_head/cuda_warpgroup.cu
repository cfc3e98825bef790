// The head's sweeps on Hopper, each fused around two products on the tensor cores.
#include <algorithm>

#include "cuda/thresholds.h"
#include "ops/margin_head/cuda_tile_products.cuh"

namespace arctune::cuda::head {
namespace {

constexpr int kMaxSpareTiles = 320;  // of partial mixtures, beyond one for each tile of samples

// The unit centres of a block of classes.
struct Chunk {
  int64_t first;
  int tiles;
  const char* centres;
  const bool* absent;
};

// X is a tile of samples, and Y one part of the chunk's classes. A later chunk takes up the
// progress that the last one stored.
template <class P, int kPanels>
__global__ void __launch_bounds__(kBlock, 1)
    attend_kernel(const __grid_constant__ Head head, Chunk chunk, Attention attention) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using Products = TileProducts<P, kPanels, bool>;
  // Neighbouring blocks read the same centres at about the same time.
  const int sample_tiles = head.padded_batch / kTile;
  const int part = blockIdx.x / sample_tiles, sample_tile = blockIdx.x % sample_tiles;
  const int begin = int64_t{chunk.tiles} * part / attention.parts;
  const int count = int64_t{chunk.tiles} * (part + 1) / attention.parts - begin;
  if (count == 0) return;
  Products tiles(
      static_cast<const char*>(head.embeddings.data) + int64_t{sample_tile} * Products::kTileBytes,
      chunk.centres + int64_t{begin} * Products::kTileBytes, chunk.absent + begin * kTile, count);

  const int64_t sample = int64_t{sample_tile} * kTile + tiles.row,
                slot = part * head.padded_batch + sample;
  const auto mixture = [&](int half, int column) {
    return reinterpret_cast<float2*>(attention.mixtures +
                                     (slot + 8 * half) * (kPanels * kWidthUnit) + column);
  };
  const bool resumes = chunk.first > 0;
  float max[2], sum[2];
  int target[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Progress& progress = attention.progress[slot + 8 * half];
    max[half] = resumes ? progress.max : kNoMaximum;
    sum[half] = resumes && tiles.column == 0 ? progress.sums[tiles.group] : 0;
    target[half] = head.samples[sample + 8 * half].target - static_cast<int>(chunk.first);
  }
  tiles.for_each_pair([&](int half, int column, float& a, float& b) {
    const float2 pair = resumes ? *mixture(half, column) : float2{};
    a = pair.x, b = pair.y;
  });
  tiles.await_x();

  for (int tile = 0; tile < count; ++tile) {
    const int first_class = (begin + tile) * kTile + tiles.group * 32;
    Scores s = tiles.scores(tile);
    const unsigned absent = __ballot_sync(kAllLanes, tiles.notes(tile)[threadIdx.x % kWarp]);
    unsigned masked[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const unsigned at = target[half] - first_class;
      masked[half] = (absent | (at < 32 ? 1u << at : 0)) >> tiles.column;
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) s.at[i] *= head.rate;
    if (masked[0] | masked[1]) {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        if (masked[i / 2 % 2] >> (i / 4 * 8 + i % 2) & 1) s.at[i] = -INFINITY;
      }
    }

    // Each warpgroup rounds against its own maximum, and they agree on one afterwards.
    float own_max[2] = {max[0], max[1]}, added[2] = {0, 0};
#pragma unroll
    for (int i = 0; i < 16; ++i) own_max[i / 2 % 2] = fmaxf(own_max[i / 2 % 2], s.at[i]);
#pragma unroll
    for (int half = 0; half < 2; ++half) own_max[half] = ceilf(lane_max(own_max[half], 4));
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      s.at[i] = fast_exp2(s.at[i] - (own_max[i / 2 % 2] - kHeadroomBits));
      added[i / 2 % 2] += s.at[i];
    }
    Weights own = Products::rounded(s);
    tiles.memory->swap.maxima[threadIdx.x] = {own_max[0], own_max[1]};
    Weights other = tiles.swap(own);
    const auto other_max =
        bit_cast<Array<float, 2>>(tiles.memory->swap.maxima[Products::partner()]);
    const float top[2] = {fmaxf(own_max[0], other_max.at[0]), fmaxf(own_max[1], other_max.at[1])};
    if (__any_sync(kAllLanes, top[0] != max[0] || top[1] != max[1])) {
      using Pair = std::conditional_t<std::is_same_v<P, __half>, __half2, __nv_bfloat162>;
      const auto scaled = [](uint32_t pair, float factor) {
        return bit_cast<uint32_t>(
            __hmul2(bit_cast<Pair>(pair), bit_cast<Pair>(round_pair<P>(factor, factor))));
      };
      float rescale[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float own_factor = fast_exp2(own_max[half] - top[half]);
        const float other_factor = fast_exp2(other_max.at[half] - top[half]);
#pragma unroll
        for (int i = half; i < 8; i += 2) {
          own.at[i] = scaled(own.at[i], own_factor);
          other.at[i] = scaled(other.at[i], other_factor);
        }
        rescale[half] = fast_exp2(max[half] - top[half]);
        added[half] *= own_factor;
        sum[half] *= rescale[half];
        max[half] = top[half];
      }
      tiles.for_each_pair(
          [&](int half, int, float& a, float& b) { a *= rescale[half], b *= rescale[half]; });
    }
    sum[0] += added[0];
    sum[1] += added[1];
    tiles.accumulate(tile, own, other);
  }

  tiles.for_each_pair(
      [&](int half, int column, float& a, float& b) { *mixture(half, column) = {a, b}; });
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float total = lane_sum(sum[half], 4);
    Progress& progress = attention.progress[slot + 8 * half];
    if (tiles.column == 0) progress.sums[tiles.group] = total;
    if (tiles.column == 0 && tiles.group == 0) progress.max = max[half];
  }
#endif
}

// X is a tile of classes, and Y all the samples. Outside the products a warp has eight centres.
template <class P, int kPanels>
__global__ void __launch_bounds__(kBlock, 1)
    gradient_kernel(const __grid_constant__ Head head, const __grid_constant__ Destination to) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using Products = TileProducts<P, kPanels, Sample>;
  constexpr int kRows = kNormGroup;
  if (!to.has_work()) return;
  const RowAccess access{head.access.width, /*packed=*/true};
  const int count = head.padded_batch / kTile, first_class = blockIdx.x * kTile;
  Products tiles(nullptr, static_cast<const char*>(head.embeddings.data), head.samples, count);
  const int lane = threadIdx.x % kWarp, first_row = threadIdx.x / kWarp * kRows;
  const int64_t lane_offset =
      head.centres.offset(first_class + first_row + lane % kRows, access.width);
  const auto offset_of = [&](int r) { return __shfl_sync(kAllLanes, lane_offset, r); };
  const auto load_row = [&](const float* row, float4(&values)[kPanels]) {
#pragma unroll
    for (int p = 0; p < kPanels; ++p)
      values[p] = access.load_packed(row, p * kWidthUnit + lane * 4);
  };
  const auto sum_of_squares = [](const float4(&row)[kPanels]) {
    float total = 0;
#pragma unroll
    for (int p = 0; p < kPanels; ++p) total += dot(row[p], row[p]);
    return total;
  };

  {
    float4 centres[kRows][kPanels];
#pragma unroll
    for (int r = 0; r < kRows; ++r) load_row(head.centres.at(offset_of(r)), centres[r]);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const float inverse = inverse_norm(sum_of_squares(centres[r]));
#pragma unroll
      for (int p = 0; p < kPanels; ++p) {
        const float4 unit = centres[r][p] * inverse;
        P* to = reinterpret_cast<P*>(tiles.memory->x) +
                Operand::in_tile(first_row + r, p * kWidthUnit + lane * 4);
        *reinterpret_cast<uint2*>(to) = {round_pair<P>(unit.x, unit.y),
                                         round_pair<P>(unit.z, unit.w)};
      }
    }
  }
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncthreads();

  const float gain = to.gain();
  tiles.for_each_pair([](int, int, float& a, float& b) { a = b = 0; });
  for (int tile = 0; tile < count; ++tile) {
    Scores s = tiles.scores(tile);
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const Sample sample = tiles.notes(tile)[tiles.column + j / 2 * 8 + j % 2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float& value = s.at[j / 2 * 4 + half * 2 + j % 2];
        const float other = sample.weight * gain * fast_exp2(value * head.rate - sample.offset);
        value = sample.target == first_class + tiles.row + half * 8 ? sample.target_gradient * gain
                                                                    : other;
      }
    }
    Weights own = Products::rounded(s);
    Weights other = tiles.swap(own);
    tiles.accumulate(tile, own, other);
  }

  // O goes through the tiles' memory, so that a warp has whole rows. The padding spreads banks.
  constexpr int kStride = kPanels * kWidthUnit + 8;
  float* d_units = reinterpret_cast<float*>(tiles.memory);
  tiles.for_each_pair([&](int half, int column, float& a, float& b) {
    *reinterpret_cast<float2*>(d_units + (tiles.row + 8 * half) * kStride + column) = {a, b};
  });
  const CentreUpdate update(access, to);
  constexpr int kAhead = 6;  // rows in flight, as registers allow
  float4 centres[kRows][kPanels], moments[kRows][kPanels];
  const auto request = [&](int r) {
    load_row(head.centres.at(offset_of(r)), centres[r]);
    load_row(update.moments(offset_of(r)), moments[r]);
  };
#pragma unroll
  for (int r = 0; r < kAhead; ++r) request(r);
  __syncthreads();

  const auto d_unit = [&](int r, int p) {
    return *reinterpret_cast<const float4*>(d_units + (first_row + r) * kStride + p * kWidthUnit +
                                            lane * 4);
  };
  constexpr int kTogether = 2;  // rows whose sums over the warp overlap
  float squares = 0;
#pragma unroll
  for (int first = 0; first < kRows; first += kTogether) {
    CentreUpdate::Row rows[kTogether];
#pragma unroll
    for (int r = first; r < first + kTogether; ++r) {
      float along = 0;
#pragma unroll
      for (int p = 0; p < kPanels; ++p) along += dot(centres[r][p], d_unit(r, p));
      rows[r - first] = update.begin(offset_of(r), sum_of_squares(centres[r]), along);
    }
#pragma unroll
    for (int r = first; r < first + kTogether; ++r) {
      float total = 0;
#pragma unroll
      for (int p = 0; p < kPanels; ++p) {
        total += update.apply(rows[r - first], p * kWidthUnit + lane * 4, centres[r][p],
                              d_unit(r, p), moments[r][p]);
      }
      squares += offset_of(r) < 0 ? 0 : total;
      if (r + kAhead < kRows) request(r + kAhead);
    }
  }
  if (!to.squares) return;
  squares = lane_sum(squares);
  if (lane == 0) to.squares[(first_class + first_row) / kNormGroup] = squares;
#endif
}

// Calls body(P{}, integral_constant of the panels).
template <class Body>
void with_tile_type(const Operand& operand, Body body) {
  const auto with_panels = [&](auto p) {
    switch (operand.width / kWidthUnit) {
      case 1:
        return body(p, std::integral_constant<int, 1>{});
      case 2:
        return body(p, std::integral_constant<int, 2>{});
      case 3:
        return body(p, std::integral_constant<int, 3>{});
      default:
        return body(p, std::integral_constant<int, 4>{});
    }
  };
  operand.type == DType::kFloat16 ? with_panels(__half{}) : with_panels(__nv_bfloat16{});
}

// The count of parts that leaves the fewest multiprocessors idle in the last wave.
int best_parts(int64_t sample_tiles, int64_t class_tiles, int multiprocessors) {
  const auto time = [&](int64_t parts) {
    return ceil_div(sample_tiles * parts, multiprocessors) * (ceil_div(class_tiles, parts) + 4);
  };
  int best = 1;
  for (int parts = 2; parts <= std::min(class_tiles, 1 + kMaxSpareTiles / sample_tiles); ++parts) {
    if (time(parts) < time(best)) best = parts;
  }
  return best;
}

Attention attend(const Head& head, Context& context) {
  Operand centres = head.embeddings;
  const int64_t tile_bytes = kTile * centres.width * 2, sample_tiles = head.padded_batch / kTile;
  const int64_t class_tiles = ceil_div(head.centres.classes, kTile);
  const int64_t chunk_tiles = std::min(limits.head_chunk_bytes / tile_bytes, class_tiles);
  const int parts = best_parts(sample_tiles, chunk_tiles, context.device.multiprocessors);
  const Attention attention{parts, context.take<Progress>(parts * head.padded_batch),
                            context.take<float>(parts * head.padded_batch * centres.width)};
  centres.data = context.take<char>(chunk_tiles * tile_bytes);
  bool* absent = context.take<bool>(chunk_tiles * kTile);
  for (int64_t first = 0; first < class_tiles; first += chunk_tiles) {
    const Chunk chunk{first * kTile, static_cast<int>(std::min(chunk_tiles, class_tiles - first)),
                      static_cast<const char*>(centres.data), absent};
    write_unit_centres(head, chunk.first, int64_t{chunk.tiles} * kTile, centres, absent, context);
    with_tile_type(centres, [&](auto p, auto panels) {
      constexpr int kPanels = decltype(panels)::value;
      context.launch(attend_kernel<decltype(p), kPanels>,
                     {parts * sample_tiles, kBlock, kSharedBytes<kPanels>}, head, chunk, attention);
    });
  }
  return attention;
}

void gradient(const Head& head, const Destination& to, Context& context) {
  with_tile_type(head.embeddings, [&](auto p, auto panels) {
    constexpr int kPanels = decltype(panels)::value;
    context.launch(gradient_kernel<decltype(p), kPanels>,
                   {ceil_div(head.centres.classes, kTile), kBlock, kSharedBytes<kPanels>}, head,
                   to);
  });
}

size_t workspace(const HeadArgs& args) {
  const int64_t width = padded(args.width, kWidthUnit), classes = padded(args.classes, kTile);
  const int64_t sample_tiles = ceil_div(args.batch, kTile);
  const int64_t slots = kTile * std::min(sample_tiles * std::max<int64_t>(classes / kTile, 1),
                                         sample_tiles + kMaxSpareTiles);
  const int64_t chunk = std::min(limits.head_chunk_bytes, classes * width * 2);
  return room_for<Progress>(slots) + room_for<float>(slots * width) + room_for<char>(chunk) +
         room_for<bool>(chunk / (2 * kWidthUnit));
}

}  // namespace

const Sweeps& warpgroup_sweeps() {
  static constexpr Sweeps sweeps{kWidthUnit, true, workspace, attend, gradient};
  return sweeps;
}

bool warpgroups_fit(const HeadArgs& args) {
  return args.products != DType::kFloat32 && args.width <= limits.head_warpgroup_width &&
         args.width % 4 == 0 &&
         pack_aligned(args.embeddings.data, args.centres.data, args.moment.data,
                      args.centres_out.data, args.moment_out.data);
}

// Only the code for sm_90a has a body, and with it static shared memory.
bool warpgroups_run_here() {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, attend_kernel<__half, 4>), "reading a kernel's size");
  return attributes.sharedSizeBytes > 0;
}

}  // namespace arctune::cuda::head
