// Integer codes are multiplied in 16 bits, which takes half of float32's multiplications and,
// unlike the 8-bit instructions, cannot saturate.
#pragma once

#include "cpu/matrix_kernels.h"
#include "ops/top_classes/screening.h"

namespace arctune::cpu {
namespace {

using Ints = Vector<int32_t>;
using Shorts = Vector<int16_t>;
using IntrinsicInts = Vector<long long>;

template <class V, class T>
ARCTUNE_INLINE V bits_at(const T* from) {
  V x;
  __builtin_memcpy(&x, from, sizeof x);
  return x;
}

ARCTUNE_INLINE Shorts load_codes(const int8_t* from) {
#if defined(__AVX2__)
  return Shorts(ARCTUNE_X86(cvtepi8_epi16)(bits_at<IntrinsicHalves>(from)));
#else
  return __builtin_convertvector(bits_at<Vector<int8_t, kVectorBytes / 2>>(from), Shorts);
#endif
}

// Lane i is a[2i] * b[2i] + a[2i + 1] * b[2i + 1].
ARCTUNE_INLINE Ints multiply_pairs(Shorts a, Shorts b) {
#if defined(ARCTUNE_X86)
  return Ints(ARCTUNE_X86(madd_epi16)(IntrinsicInts(a), IntrinsicInts(b)));
#elif defined(__aarch64__)
  return vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
#else
  Ints sums = {};
  for (int i = 0; i < kLanes<int16_t>; ++i) sums[i / 2] += a[i] * b[i];
  return sums;
#endif
}

// Bit i is set where lane i of a comparison is true.
ARCTUNE_INLINE uint32_t true_lanes(Ints truth) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask(IntrinsicInts(truth));
#elif defined(ARCTUNE_X86)
  return ARCTUNE_X86(movemask_ps)(Floats(truth));
#else
  uint32_t bits = 0;
  for (int lane = 0; lane < kLanes<float>; ++lane) bits |= truth[lane] & 1 << lane;
  return bits;
#endif
}

template <class Extent>
ARCTUNE_INLINE Floats load_centre(const int8_t* from, Extent extent) {
  Vector<int8_t, kLanes<float>> codes = {};
  if constexpr (std::is_same_v<Extent, Whole>) {
    codes = bits_at<decltype(codes)>(from);
  } else {
    for (int lane = 0; lane < extent.lanes; ++lane) codes[lane] = from[lane];
  }
  return __builtin_convertvector(__builtin_convertvector(codes, Ints), Floats);
}

template <class T, class Extent>
ARCTUNE_INLINE Floats load_centre(const T* from, Extent extent) {
  return load(from, extent);
}

template <class T>
float dot_centre(const float* x, const T* centre, int64_t width) {
  constexpr int kStep = kLanes<float>;
  Floats a = {}, b = {}, c = {}, d = {};
  const auto add = [&](Floats& sum, int64_t i, auto extent) ARCTUNE_INLINE_LAMBDA {
    sum = multiply_add(load(x + i, extent), load_centre(centre + i, extent), sum);
  };
  int64_t i = 0;
  for (; i + 4 * kStep <= width; i += 4 * kStep) {
    add(a, i, Whole{}), add(b, i + kStep, Whole{});
    add(c, i + 2 * kStep, Whole{}), add(d, i + 3 * kStep, Whole{});
  }
  each_vector<float>(i, width,
                     [&](int64_t at, auto extent) ARCTUNE_INLINE_LAMBDA { add(a, at, extent); });
  return sum_of_lanes((a + b) + (c + d));
}

void multiply_row(const int8_t* codes, int64_t centres, int64_t width, const int16_t* x,
                  float* out) {
  constexpr int kStep = kLanes<int16_t>, kLine = 64, kAhead = 2048;
  for (int64_t centre = 0; centre < centres; ++centre, codes += width) {
    Ints sums = {};
    const auto add = [&](int64_t i) ARCTUNE_INLINE_LAMBDA {
      sums += multiply_pairs(load_codes(codes + i), bits_at<Shorts>(x + i));
    };
    int64_t i = 0;
    for (; i + kLine <= width; i += kLine) {
      prefetch(codes, i + kAhead);
      for (int part = 0; part < kLine; part += kStep) add(i + part);
    }
    for (; i + kStep <= width; i += kStep) add(i);
    int32_t sum = sum_of_lanes(sums);
    for (; i < width; ++i) sum += codes[i] * x[i];
    out[centre] = sum;
  }
}

void widen_codes(const int8_t* codes, int64_t count, int16_t* out) {
  int64_t i = 0;
  for (; i + kLanes<int16_t> <= count; i += kLanes<int16_t>) {
    const Shorts wide = load_codes(codes + i);
    __builtin_memcpy(out + i, &wide, sizeof wide);
  }
  for (; i < count; ++i) out[i] = codes[i];
}

template <int... kRow>
ARCTUNE_INLINE void multiply_code_tile(const int16_t* codes, int64_t pairs, const int16_t* x,
                                       float* out, std::integer_sequence<int, kRow...>) {
  Ints low[kTileRows] = {}, high[kTileRows] = {};
  for (int64_t k = 0; k < pairs; ++k, codes += 2, x += 2 * kPanel) {
    const Shorts x_low = bits_at<Shorts>(x), x_high = bits_at<Shorts>(x + kPanel);
    const auto add_row = [&](int row) ARCTUNE_INLINE_LAMBDA {
      const Shorts pair = Shorts(broadcast(bits_at<int32_t>(codes + row * 2 * pairs)));
      low[row] += multiply_pairs(pair, x_low);
      high[row] += multiply_pairs(pair, x_high);
#if defined(ARCTUNE_X86)
      // Without this, GCC multiplies for all rows first, and spills the sums.
      __asm__ volatile("" : "+v"(low[row]), "+v"(high[row]));
#endif
    };
    (add_row(kRow), ...);
  }
  const auto finish = [&](int at, Ints sum) ARCTUNE_INLINE_LAMBDA {
    store(out + at, __builtin_convertvector(sum, Floats));
  };
  ((finish(kRow * kPanel, low[kRow]), finish(kRow * kPanel + kLanes<float>, high[kRow])), ...);
}

void multiply_codes(const int16_t* codes, int64_t centres, int64_t pairs, const int16_t* x,
                    float* out) {
  for (int64_t row = 0; row < centres; row += kTileRows) {
    multiply_code_tile(codes + row * 2 * pairs, pairs, x, out + row * kPanel,
                       std::make_integer_sequence<int, kTileRows>{});
  }
}

int screen_products(const Screen& given, int32_t* places) {
  const Screen screen = given;  // a copy that stores cannot alias
  constexpr uint32_t kAll = (1u << kLanes<float>)-1;
  int count = 0;
  for (int column = 0; column < kPanel; column += kLanes<float>) {
    const Floats step = load(screen.step + column), slack = load(screen.slack + column);
    const Floats floor = load(screen.floor + column);
    for (int64_t centre = 0; centre < screen.centres; ++centre) {
      const int at = centre * kPanel + column;
      const Floats most =
          multiply_add(broadcast(screen.factor[centre]), step * load(screen.products + at),
                       screen.reach[centre] * slack);
      for (uint32_t lanes = kAll ^ true_lanes(most < floor); lanes; lanes &= lanes - 1) {
        places[count++] = at + __builtin_ctz(lanes);
      }
    }
  }
  return count;
}

constexpr ScreeningKernels kScreeningKernels = {
    dot_centre<float>, dot_centre<Float16>, dot_centre<int8_t>, multiply_row,
    widen_codes,       multiply_codes,      screen_products};

}  // namespace
}  // namespace arctune::cpu
