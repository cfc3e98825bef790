#include "core/checks.h"
#include "ops/margin_cross_entropy/margin_cross_entropy.h"
#include "ops/margin_head/margin_head.h"

namespace arctune {
namespace {

// Where each op has the inputs that both take.
struct Positions {
  int embeddings, centres, label, d_loss, rows;
  int shard;  // the first of its attributes
};

constexpr Positions kHead{0, 1, 2, 3, 4, HeadArgs::kProducts + 1};
constexpr Positions kUpdate{2, 0, 3, 4, 8, HeadArgs::kEpsilon + 1};
enum { kMoment = 1, kLogSum = 5, kLearningRate, kGradScale };

// In the order of HeadArgs' enumeration.
std::vector<Attribute> attributes() {
  std::vector<Attribute> list = margin_attributes();
  list.push_back(integer_attribute("detach_margin", 0, Range::kFlag));
  list.push_back(integer_attribute("products", static_cast<int>(DType::kFloat16)));
  return list;
}

void check_products(const Call& call) {
  const int64_t given = call.integer(HeadArgs::kProducts);
  for (const DType type : {DType::kFloat32, DType::kFloat16, DType::kBFloat16}) {
    if (given == static_cast<int>(type)) return;
  }
  reject(call, "products", "1 (float32), 10 (float16) or 16 (bfloat16)", text(given));
}

template <const Positions& kAt>
void check_values(const Call& call) {
  check_products(call);
  Shard::check(call, kAt.shard);
}

void check_shared(const Call& call, const Positions& at) {
  expect_rank(call, at.embeddings, 2);
  expect_rank(call, at.centres, 2);
  expect_rank(call, at.rows, 1);
  const Shape embeddings = call.in[at.embeddings].shape;
  if (embeddings[1] == 0) reject(call, "Embeddings", "a width of 1 or more", embeddings.str());
  const int64_t centres[] = {call.in[at.centres].shape[0], embeddings[1]};
  expect_shape(call, at.centres, {centres, 2});
  expect_shape(call, at.label, embeddings.leading());
  expect_shape(call, at.d_loss, embeddings.leading());
}

void check_head(const Call& call) { check_shared(call, kHead); }

void check_update(const Call& call) {
  check_shared(call, kUpdate);
  expect_same_shape(call, kMoment, kUpdate.centres);
  expect_same_shape(call, kLogSum, kUpdate.label);
  expect_one_element(call, kLearningRate);
  expect_one_element(call, kGradScale);
}

}  // namespace

HeadArgs::HeadArgs(const Call& call, bool updates)
    : ignore_index(call.integer(kIgnoreIndex)),
      margin(call.real(kMargin1), call.real(kMargin2), call.real(kMargin3), call.real(kScale),
             call.integer(kDetachMargin)),
      products(static_cast<DType>(call.integer(kProducts))),
      epsilon(updates ? static_cast<float>(call.real(kEpsilon)) : 0),
      shard(call, (updates ? kUpdate : kHead).shard) {
  const Positions& at = updates ? kUpdate : kHead;
  expect_rank(call, at.embeddings, 2);  // a workspace may be asked for before the checks
  expect_rank(call, at.centres, 2);
  embeddings = call.in[at.embeddings];
  centres = call.in[at.centres];
  label = call.in[label_input = at.label];
  d_loss = call.in[at.d_loss];
  rows = call.in[rows_input = at.rows];
  batch = embeddings.shape[0];
  width = embeddings.shape[1];
  classes = rows.present() ? rows.size() : centres.shape[0];
  if (updates) {
    moment = call.in[kMoment];
    log_sum = call.in[kLogSum];
    learning_rate = call.in[kLearningRate];
    grad_scale = call.in[kGradScale];
    centres_out = call.out[0];
    moment_out = call.out[1];
  } else {
    loss = call.out[0];
    d_embeddings = call.out[1];
    log_sum = call.out[2];
    squared_norm = call.out[3];
  }
}

Op margin_head_op() {
  Op op{"MarginHead",
        {{"Embeddings", Accepts::kFloat32},
         {"Centres", Accepts::kFloat32},
         {"Label", Accepts::kIndex},
         {"dLoss", Accepts::kFloat32},
         {"Rows", Accepts::kIndex, kOptional}},
        {{"Loss", kRequired, ARCTUNE_TYPE_DATA, ARCTUNE_SHAPE_LEADING, -1},
         {"dEmbeddings", kRequired, ARCTUNE_TYPE_DATA, ARCTUNE_SHAPE_SAME, -1},
         {"LogSum", kRequired, ARCTUNE_TYPE_DATA, ARCTUNE_SHAPE_LEADING, -1},
         {"SquaredNorm", kOptional, ARCTUNE_TYPE_DATA, ARCTUNE_SHAPE_ONE, -1}},
        attributes(),
        check_head,
        cpu::margin_head,
        ARCTUNE_CUDA_KERNEL(margin_head),
        check_values<kHead>};
  Shard::add_attributes(op.attributes);
  return op;
}

Op margin_head_adagrad_op() {
  Op op{"MarginHeadAdagrad",
        {{"Centres", Accepts::kFloat32},
         {"Moment", Accepts::kFloat32},
         {"Embeddings", Accepts::kFloat32},
         {"Label", Accepts::kIndex},
         {"dLoss", Accepts::kFloat32},
         {"LogSum", Accepts::kFloat32},
         {"LearningRate", Accepts::kFloat32},
         {"GradScale", Accepts::kFloat32, kOptional},
         {"Rows", Accepts::kIndex, kOptional}},
        {{"CentresOut", kRequired, ARCTUNE_TYPE_DATA, ARCTUNE_SHAPE_SAME, kUpdate.centres},
         {"MomentOut", kRequired, ARCTUNE_TYPE_DATA, ARCTUNE_SHAPE_SAME, kMoment}},
        attributes(),
        check_update,
        cpu::margin_head_adagrad,
        ARCTUNE_CUDA_KERNEL(margin_head_adagrad),
        check_values<kUpdate>};
  op.attributes.push_back(real_attribute("epsilon", 1e-6f, Range::kNonNegative));
  Shard::add_attributes(op.attributes);
  op.updates_state = true;
  return op;
}

}  // namespace arctune
