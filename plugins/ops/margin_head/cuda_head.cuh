// What the head's CUDA kernels share. They make two sweeps over the classes:
//   attend    each sample's sum of exponentials, and the centres weighted by them
//   gradient  each centre's gradient, which goes straight into Adagrad or into a norm
// Hopper fuses each sweep into one kernel; elsewhere cuBLAS multiplies one block at a time.
#pragma once

#include "cuda/statistics.cuh"
#include "ops/margin_head/margin_head.h"

namespace arctune::cuda::head {

constexpr int kTile = 64;  // samples and classes are padded to whole tiles

// Operands are scaled up to 2^14 before they are rounded: float16 then keeps 38 bits below the
// largest, where a million classes' probabilities would otherwise vanish.
constexpr int kHeadroomBits = 14;
constexpr float kNoMaximum = -1e30f;
constexpr int kNormGroup = 8;  // classes that share one partial sum of squares

constexpr int64_t padded(int64_t count, int64_t unit) { return ceil_div(count, unit) * unit; }

// Rows of float32, four values at a time, with zeros past the end and for a null row.
struct RowAccess {
  int64_t width;
  bool packed;  // every row starts on a pack boundary

  // Predicated, not branched: after a branch the compiler waits for each load before the next.
  __device__ float4 load_packed(const float* row, int64_t at) const {
    float4 values{};
    asm volatile(
        "{ .reg .pred p;"
        "  setp.ne.u32 p, %5, 0;"
        "  @p ld.global.v4.f32 {%0, %1, %2, %3}, [%4]; }"
        : "+f"(values.x), "+f"(values.y), "+f"(values.z), "+f"(values.w)
        : "l"(reinterpret_cast<uintptr_t>(row) + at * sizeof(float)), "r"(int{row && at < width}));
    return values;
  }

  __device__ float4 load(const float* row, int64_t at) const {
    if (packed) return load_packed(row, at);
    const auto value = [&](int i) { return row && at + i < width ? row[at + i] : 0; };
    return {value(0), value(1), value(2), value(3)};
  }

  __device__ void store(float* row, int64_t at, float4 v) const {
    if (!packed) {
      if (row && at < width)
        store_elements(row + at, bit_cast<Pack>(v), 0,
                       static_cast<int>(min(width - at, int64_t{4})));
      return;
    }
    asm volatile(
        "{ .reg .pred p;"
        "  setp.ne.u32 p, %5, 0;"
        "  @p st.global.cs.v4.f32 [%4], {%0, %1, %2, %3}; }" ::"f"(v.x),
        "f"(v.y), "f"(v.z), "f"(v.w), "l"(reinterpret_cast<uintptr_t>(row) + at * sizeof(float)),
        "r"(int{row && at < width}));
  }
};

__device__ inline float dot(float4 a, float4 b) {
  return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
}
__device__ inline float4 operator*(float4 a, float b) {
  return {a.x * b, a.y * b, a.z * b, a.w * b};
}

// From each lane's share of a row's sum of squares.
__device__ inline float inverse_norm(float squares) {
  return rsqrtf(lane_sum(squares) + kNormFloor);
}

struct Centres {
  const float* data;
  Indices rows;  // with null data, class j is row j
  int64_t classes;
  RangeCheck row_range;

  // Where a class's centre starts; negative for padding, an empty slot or a bad row.
  __device__ int64_t offset(int64_t index, int64_t width) const {
    if (index >= classes) return -1;
    const int64_t row = rows.data ? rows[index] : index;
    if (row != -1 && !row_range.holds(row)) row_range.report(index, row);
    return row_range.holds(row) ? row * width : -1;
  }

  __device__ const float* at(int64_t offset) const { return offset < 0 ? nullptr : data + offset; }
};

// Unit rows as operands of the products: row-major, or in the tiles that wgmma reads. A tile is
// panels of 64 x 64 values, and a row's 16-byte pieces are swizzled over the banks.
struct Operand {
  void* data;
  DType type;
  int64_t width;  // padded
  bool tiled;

  static __device__ unsigned in_tile(unsigned row, unsigned column) {
    return column / 64 * (kTile * 64) + row * 64 + (column % 64 ^ row % 8 * 8);
  }

  template <class P>
  static __device__ void put(P* to, float4 v) {
    *reinterpret_cast<Array<P, 4>*>(to) = {P(v.x), P(v.y), P(v.z), P(v.w)};
  }

  __device__ void store(int64_t row, int64_t column, float4 values) const {
    const int64_t at =
        tiled ? row / kTile * kTile * width + in_tile(row % kTile, column) : row * width + column;
    if (type == DType::kFloat16) return put(static_cast<__half*>(data) + at, values);
    if (type == DType::kBFloat16) return put(static_cast<__nv_bfloat16*>(data) + at, values);
    put(static_cast<float*>(data) + at, values);
  }
};

// One sample's part in G: weight * 2^(rate * cosine - offset), and target_gradient at the target.
struct alignas(16) Sample {
  float offset, weight, target_gradient;
  int target;  // -1 for a sample that does not count
};

// One sample's progress over one part of the classes: sums of 2^(rate * cosine - max + headroom).
struct Progress {
  float max;  // a whole number, so that rescaling is exact
  float sums[2];
};

struct Head {
  RowAccess access;
  Centres centres;
  int64_t batch, padded_batch;
  float rate;          // scale * log2(e)
  Operand embeddings;  // [padded_batch], with zeros for samples that do not count
  Sample* samples;     // [padded_batch]
};

// The attend sweep's result, in parts that the last kernel merges.
struct Attention {
  int parts;
  Progress* progress;  // [parts][padded_batch]
  float* mixtures;     // [parts][padded_batch][padded width]: the centres, weighted like the sums
};

// Where the gradient sweep sends each centre's gradient.
struct Destination {
  const float* peak;  // the largest magnitude in G
  float* squares;     // [padded classes / kNormGroup]; if null, Adagrad takes the gradient
  const float *moment, *learning_rate, *grad_scale;
  float *centres_out, *moment_out;
  float epsilon;

  __device__ bool has_work() const {
    return *peak > 0 && isfinite(*peak) && (!grad_scale || *grad_scale != 0);
  }

  // The power of two that brings the peak just below 2^kHeadroomBits.
  __device__ float gain() const { return ldexpf(1, kHeadroomBits - 1 - max(ilogbf(*peak), -100)); }
};

// From the gradient of a unit centre, times the gain, to what becomes of the centre. It has no
// branches, so that the work on several centres can overlap.
class CentreUpdate {
 public:
  // dw = along_unit * du - along_centre * w
  struct Row {
    float along_unit, along_centre;
    float *centre_out, *moment_out;
  };

  __device__ CentreUpdate(const RowAccess& access, const Destination& to)
      : access_(access),
        to_(to),
        scale_((to.grad_scale ? *to.grad_scale : 1) / to.gain()),
        rate_(to.squares ? 0 : *to.learning_rate) {}

  // Takes each lane's share of w . w and of w . du.
  __device__ Row begin(int64_t offset, float squares, float along) const {
    const float inverse = inverse_norm(squares);
    const float factor = inverse * scale_;
    return {factor, lane_sum(along) * inverse * inverse * factor, of(to_.centres_out, offset),
            of(to_.moment_out, offset)};
  }

  // Returns the sum of the new moments, which without old ones is that of the gradient's squares.
  __device__ float apply(const Row& row, int64_t at, float4 centre, float4 d_unit,
                         float4 moment) const {
    step(row, centre.x, d_unit.x, moment.x);
    step(row, centre.y, d_unit.y, moment.y);
    step(row, centre.z, d_unit.z, moment.z);
    step(row, centre.w, d_unit.w, moment.w);
    access_.store(row.centre_out, at, centre);
    access_.store(row.moment_out, at, moment);
    return moment.x + moment.y + moment.z + moment.w;
  }

  __device__ const float* moments(int64_t offset) const { return of(to_.moment, offset); }

 private:
  // Null, which reads as zeros and takes no writes, where there is no centre or no update.
  template <class Value>
  __device__ Value* of(Value* rows, int64_t offset) const {
    return to_.squares || offset < 0 ? nullptr : rows + offset;
  }

  __device__ void step(const Row& row, float& centre, float d_unit, float& moment) const {
    const float gradient = d_unit * row.along_unit - centre * row.along_centre;
    moment += gradient * gradient;
    float inverse;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(FastMath::sqrt(moment) + epsilon_));
    centre -= rate_ * gradient * inverse;
  }

  const RowAccess& access_;
  const Destination& to_;
  float scale_, rate_;
  const float epsilon_ = fmaxf(to_.epsilon, 1.1e-19f);  // the root of a moment that is flushed to 0
};

// Writes the unit centres of classes [first, first + count), and which of them are absent.
void write_unit_centres(const Head& head, int64_t first, int64_t count, const Operand& to,
                        bool* absent, Context& context);

// The two ways to make the sweeps.
struct Sweeps {
  int64_t width_unit;
  bool tiled;
  size_t (*workspace)(const HeadArgs&);
  Attention (*attend)(const Head&, Context&);
  void (*gradient)(const Head&, const Destination&, Context&);
};

const Sweeps& blas_sweeps();
const Sweeps& warpgroup_sweeps();
bool warpgroups_fit(const HeadArgs& args);
bool warpgroups_run_here();

}  // namespace arctune::cuda::head
