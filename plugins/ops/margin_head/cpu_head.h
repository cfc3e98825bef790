// What the CPU kernels of both ops share. Logits are held transposed, [classes, panel of the
// batch], so that a softmax runs down the vector lanes and the centres need no packing.
#pragma once

#include <vector>

#include "cpu/kernels.h"
#include "cpu/scratch.h"
#include "ops/margin_head/margin_head.h"

namespace arctune::cpu {

// A block of unit centres stays in the L2 cache while a chunk of the batch passes over it.
constexpr int64_t kBlockClasses = 128;
constexpr int64_t kChunkRows = 256;

// Raises the error for a bad entry of Rows or Label.
void check_indices(const Call& call, const HeadArgs& args);

// At most kBlockClasses classes, and their unit centres; an empty slot has zeros.
struct Block {
  int64_t first, count;
  float* units;
  float inverse_norms[kBlockClasses];
};

// A row of the batch. One that is ignored has label -1 and a unit embedding of zeros.
// One whose target another rank holds has a label past the classes.
struct Example {
  static constexpr int64_t kElsewhere = INT64_MAX;

  bool has_centre() const { return label >= 0 && label != kElsewhere; }

  int64_t label = -1;
  float inverse_norm = 0, centre_inverse_norm = 0;
  Target<float> target{-INFINITY, 0};
};

class Head {
 public:
  Head(const HeadArgs& args, const Context& context);

  // The row of Centres that a class is, or -1.
  int64_t row_of(int64_t slot) const {
    return args.rows.present() ? args.rows.indices()[slot] : slot;
  }
  const float* centre(int64_t slot) const {
    return args.centres.as<float>() + row_of(slot) * args.width;
  }
  const float* unit_embedding(int64_t row) const { return units_ + row * stride; }

  // Into how many parts to cut the classes: eight if they are not tiny, more if each gets `ample`.
  int64_t count_parts(int64_t ample, int64_t most) const;

  // Calls visit(block) for each block of one part, which it loads into `block_floats` of `memory`.
  template <class Visit>
  void each_block(int64_t part, int64_t parts, float* memory, Visit visit) const {
    const int64_t begin = args.classes * part / parts, end = args.classes * (part + 1) / parts;
    const int64_t blocks = ceil_div(end - begin, kBlockClasses);
    for (int64_t first = begin; first < end;) {
      Block block{first, std::min(ceil_div(end - begin, blocks), end - first), memory, {}};
      load(block);
      visit(block);
      first += block.count;
    }
  }

  // The block's logits for the panel of the batch at `row`; -inf at targets and empty slots.
  void other_logits(const Block& block, int64_t row, float* out, int64_t out_stride) const;

  // out = (gradient - unit (unit . gradient)) * inverse_norm
  void through_norm(const float* gradient, const float* unit, float inverse_norm, float* out) const;

  const HeadArgs& args;
  const MatrixKernels& kernels;
  const int64_t panel, padded_batch;
  const int64_t stride;      // between unit rows, which are padded with zeros
  const int64_t block_rows;  // kBlockClasses, padded to whole tiles
  const int64_t block_floats;
  std::vector<Example> examples;  // [padded_batch]

 private:
  float inverse_norm(const float* row) const;
  float normalise(const float* row, float* unit) const;
  void load(Block& block) const;
  void prepare_example(int64_t row);

  Scratch memory_;
  float* units_;   // [padded_batch, stride]
  float* panels_;  // scale * units_, as [panels, width, panel]
};

// Finds dLoss / dCentres from `log_sum`, and hands it over one class at a time.
class CentreGradient {
 public:
  CentreGradient(const Head& head, const float* log_sum, const Context& context);

  bool finite() const { return finite_; }
  int64_t parts() const { return parts_; }

  // Calls visit(part, row of Centres, gradient), in order within each part. By then nothing reads
  // that row any more, so `visit` may overwrite it.
  template <class Visit>
  void run(const Context& context, Visit visit) const {
    const int64_t floats = 2 * head_.block_floats + head_.block_rows * kWeightStride;
    const int64_t work = head_.args.classes / parts_ * head_.args.width;
    parallel_with_scratch(context, parts_, work * head_.padded_batch / kLineFloats, floats,
                          [&](int64_t part, float* memory) { run_part(part, memory, visit); });
  }

 private:
  static constexpr int64_t kWeightStride = kChunkRows + kLineFloats;

  template <class Visit>
  void run_part(int64_t part, float* memory, Visit& visit) const {
    float* gradients = memory + head_.block_floats;
    head_.each_block(part, parts_, memory, [&](const Block& block) {
      differentiate(block, gradients, gradients + head_.block_floats);
      for (int64_t i = 0; i < block.count; ++i) {
        const int64_t row = head_.row_of(block.first + i);
        if (row >= 0) visit(part, row, gradients + i * head_.stride);
      }
    });
  }

  void differentiate(const Block& block, float* gradients, float* weights) const;

  const Head& head_;
  int64_t parts_;
  bool finite_ = true;
  // For each row of the batch: G = weight * exp(logit - shift), but for at_target.
  std::vector<float> shift_, weight_, at_target_;
  Scratch columns_;  // the unit embeddings, as [panels of the width, padded_batch, panel]
};

}  // namespace arctune::cpu
