#include "ops/margin_head/cpu_head.h"

#include <cfloat>
#include <cstring>

#include "core/checks.h"

namespace arctune::cpu {
namespace {

// Room for whole panels and tiles, in an odd number of cache lines so that rows share no sets.
int64_t padded_width(int64_t width, const MatrixKernels& kernels) {
  const int64_t needed =
      std::max(round_up(width, kernels.panel), round_up(width, kernels.tile_rows));
  return (ceil_div(needed, kLineFloats) | 1) * kLineFloats;
}

}  // namespace

void check_indices(const Call& call, const HeadArgs& args) {
  const bool sharded = args.shard.active();  // then the exchange checks the labels
  if (!sharded) expect_in_range(call, args.label_input, args.classes, &args.ignore_index);
  if (!args.rows.present()) return;
  constexpr int64_t kEmpty = -1;
  expect_in_range(call, args.rows_input, args.centres.shape[0], &kEmpty);
  const Indices rows = args.rows.indices(), labels = args.label.indices();
  std::vector<bool> named(args.centres.shape[0]);
  for (int64_t i = 0; i < args.classes; ++i) {
    if (rows[i] == kEmpty) continue;
    if (named[rows[i]]) {
      reject(call, "Rows", "distinct rows", text(rows[i], " again at Rows[", i, "]"));
    }
    named[rows[i]] = true;
  }
  for (int64_t i = 0; !sharded && i < args.batch; ++i) {
    if (labels[i] == args.ignore_index || rows[labels[i]] != kEmpty) continue;
    fail(call.op->name, ": Label[", i,
         "] is out of range: expected a slot of Rows that is not empty, got ", labels[i]);
  }
}

Head::Head(const HeadArgs& given, const Context& context)
    : args(given),
      kernels(cpu::kernels().matrix),
      panel(kernels.panel),
      padded_batch(round_up(args.batch, panel)),
      stride(padded_width(args.width, kernels)),
      block_rows(round_up(kBlockClasses, kernels.tile_rows)),
      block_floats(block_rows * stride),
      examples(padded_batch),
      memory_(padded_batch * (stride + args.width)),
      units_(memory_.data()),
      panels_(units_ + padded_batch * stride) {
  parallel_ranges(context, padded_batch / panel, 4 * panel * args.width,
                  [&](int64_t begin, int64_t end) {
                    for (int64_t row = begin * panel; row < end * panel; ++row)
                      prepare_example(row);
                  });
}

void Head::prepare_example(int64_t row) {
  float* unit = units_ + row * stride;
  if (row >= args.batch || args.label.indices()[row] == args.ignore_index) {
    std::fill_n(unit, stride, 0.f);
  } else {
    Example& example = examples[row];
    const int64_t slot = args.shard.place_of(args.label.indices()[row], args.classes);
    example.label = slot >= 0 && row_of(slot) >= 0 ? slot : Example::kElsewhere;
    example.inverse_norm = normalise(args.embeddings.as<float>() + row * args.width, unit);
    if (example.has_centre()) {
      const float* own = centre(example.label);
      example.centre_inverse_norm = inverse_norm(own);
      example.target =
          args.margin.target(kernels.dot(unit, own, args.width) * example.centre_inverse_norm);
    }
  }
  float* column = panels_ + (row - row % panel) * args.width + row % panel;
  const float scale = args.margin.scale;
  for (int64_t i = 0; i < args.width; ++i) column[i * panel] = scale * unit[i];
}

float Head::inverse_norm(const float* row) const {
  return 1 / std::sqrt(kernels.dot(row, row, args.width) + kNormFloor);
}

float Head::normalise(const float* row, float* unit) const {
  const float inverse = inverse_norm(row);
  kernels.combine(inverse, row, 0, row, args.width, unit);
  std::fill(unit + args.width, unit + stride, 0.f);
  return inverse;
}

int64_t Head::count_parts(int64_t ample, int64_t most) const {
  const int64_t wanted =
      std::min(ceil_div(args.classes, 32), std::max<int64_t>(8, args.classes / ample));
  return std::max<int64_t>(1, std::min(wanted, most));
}

void Head::load(Block& block) const {
  for (int64_t i = 0; i < round_up(block.count, kernels.tile_rows); ++i) {
    float* unit = block.units + i * stride;
    if (i < block.count && row_of(block.first + i) >= 0) {
      block.inverse_norms[i] = normalise(centre(block.first + i), unit);
    } else {
      std::fill_n(unit, stride, 0.f);
    }
  }
}

void Head::other_logits(const Block& block, int64_t row, float* out, int64_t out_stride) const {
  kernels.multiply({block.units, stride, 1, block.count, args.width, panels_ + row * args.width,
                    out, out_stride, nullptr});
  for (int64_t i = 0; args.rows.present() && i < block.count; ++i) {
    if (row_of(block.first + i) < 0) std::fill_n(out + i * out_stride, panel, -INFINITY);
  }
  for (int64_t lane = 0; lane < panel; ++lane) {
    const int64_t i = examples[row + lane].label - block.first;
    if (i >= 0 && i < block.count) out[i * out_stride + lane] = -INFINITY;
  }
}

void Head::through_norm(const float* gradient, const float* unit, float inverse_norm,
                        float* out) const {
  const float along = kernels.dot(gradient, unit, args.width);
  kernels.combine(inverse_norm, gradient, -along * inverse_norm, unit, args.width, out);
}

CentreGradient::CentreGradient(const Head& head, const float* log_sum, const Context& context)
    : head_(head),
      parts_(head.count_parts(kBlockClasses, kMaxScratchTasks)),
      shift_(head.padded_batch),
      weight_(head.padded_batch),
      at_target_(head.padded_batch),
      columns_(head.padded_batch * head.stride) {
  const HeadArgs& args = head.args;
  for (int64_t row = 0; row < args.batch; ++row) {
    const Example& example = head.examples[row];
    if (example.label < 0) continue;
    // Against a max of LogSum the other classes sum to 1, unless there are none.
    const bool alone = log_sum[row] == -INFINITY;
    shift_[row] = alone ? -FLT_MAX : log_sum[row];
    const RowSoftmax<float> softmax =
        join_target(example.target.logit, shift_[row], alone ? 0.f : 1.f);
    const float factor = args.d_loss.as<float>()[row] * args.margin.scale;
    weight_[row] = factor * softmax.others_probability;
    at_target_[row] = -weight_[row] * example.target.slope;
    finite_ = finite_ && std::isfinite(at_target_[row]);
  }
  const int64_t panel = head.panel, batch = head.padded_batch;
  parallel_ranges(context, ceil_div(args.width, panel), batch * panel,
                  [&](int64_t begin, int64_t end) {
                    for (int64_t column = begin * panel; column < end * panel; column += panel) {
                      for (int64_t row = 0; row < batch; ++row) {
                        std::memcpy(columns_.data() + column * batch + row * panel,
                                    head.unit_embedding(row) + column, panel * sizeof(float));
                      }
                    }
                  });
}

void CentreGradient::differentiate(const Block& block, float* gradients, float* weights) const {
  const int64_t panel = head_.panel, batch = head_.padded_batch, stride = head_.stride;
  float ones[kMaxPanel];
  std::fill_n(ones, kMaxPanel, 1.f);
  for (int64_t first = 0; first < batch; first += kChunkRows) {
    const int64_t rows = std::min(kChunkRows, batch - first);
    for (int64_t row = first; row < first + rows; row += panel) {
      float* logits = weights + (row - first);
      head_.other_logits(block, row, logits, kWeightStride);
      head_.kernels.weighted_powers(logits, block.count, kWeightStride, &shift_[row],
                                    &weight_[row]);
      for (int64_t lane = 0; lane < panel; ++lane) {
        const int64_t i = head_.examples[row + lane].label - block.first;
        if (i >= 0 && i < block.count) logits[i * kWeightStride + lane] = at_target_[row + lane];
      }
    }
    for (int64_t column = 0; column < head_.args.width; column += panel) {
      head_.kernels.multiply({weights, kWeightStride, 1, block.count, rows,
                              columns_.data() + column * batch + first * panel, gradients + column,
                              stride, first ? ones : nullptr});
    }
  }
  for (int64_t i = 0; i < block.count; ++i) {
    float* gradient = gradients + i * stride;
    head_.through_norm(gradient, block.units + i * stride, block.inverse_norms[i], gradient);
  }
}

}  // namespace arctune::cpu
