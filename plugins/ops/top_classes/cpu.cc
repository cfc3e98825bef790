// Fast products with a bound on their error rule out most classes. The rest are scored, one by
// one and always by the same sum. So no result depends on the batch, the threads or the codes.
#include <limits>
#include <memory>
#include <mutex>
#include <new>
#include <utility>

#include "cpu/dispatch.h"
#include "ops/top_classes/cpu_queries.h"
#include "ops/top_classes/top_classes.h"

namespace arctune::cpu {
namespace {

using namespace arctune::top_classes;

constexpr float kEndless = std::numeric_limits<float>::infinity();
constexpr int64_t kBlock = 48;             // centres; whole tiles on every instruction set
constexpr int64_t kQueryValues = 1 << 17;  // of a block of embeddings, which stays in L2
constexpr int64_t kMostKept = 1 << 20;     // classes that one thread keeps for such a block
constexpr int64_t kFewRows = 5;            // that are faster one by one than in a panel
constexpr int64_t kPairsForOneScore = 16;  // codes that rule out fewer do not pay
constexpr double kCodeError = 0.5 + 0x1p-10;

struct Found {
  float score;
  int64_t label;
};

bool better(const Found& a, const Found& b) {
  return a.score > b.score || (a.score == b.score && a.label < b.label);
}

// One block of embeddings against all centres.
struct Search {
  Search(const Call& call, int64_t first_row, int64_t rows)
      : centres(call.in[kCentres]),
        scales(call.in[kScale]),
        rows(rows),
        width(centres.shape[1]),
        each(call.integer(kSubCentres)),
        kept(std::min(call.integer(kCount), centres.shape[0] / each)),
        panel(rows <= kFewRows ? 1 : table.matrix.panel),
        x(call.in[kEmbedding].as<float>() + first_row * width),
        own_codes(centres.type == DType::kInt8),
        codes((own_codes ? centres : call.in[kCodes]).as<int8_t>()),
        steps(own_codes ? nullptr : call.in[kSteps].as<float>()) {
    if (codes && width <= IntegerQueries::kWidest) {
      integers =
          std::make_unique<IntegerQueries>(x, rows, width, panel, own_codes ? 0 : kCodeError);
    }
    if (panel > 1 && !own_codes) floats = std::make_unique<FloatQueries>(x, rows, width, panel);
  }

  float scale(int64_t centre) const { return scales.as<float>()[scales.shape.rank ? centre : 0]; }

  float product(const float* from, int64_t centre) const {
    const ScreeningKernels& dots = table.screening;
    const int64_t at = centre * width;
    if (own_codes) return dots.dot_codes(from, codes + at, width);
    if (centres.type == DType::kFloat32)
      return dots.dot_float(from, centres.as<float>() + at, width);
    return dots.dot_half(from, centres.as<Float16>() + at, width);
  }

  float score(int64_t row, int64_t label) const {
    float best = -kEndless;
    for (int64_t centre = label * each; centre < (label + 1) * each; ++centre) {
      const float value = product(x + row * width, centre) * scale(centre);
      best = std::isnan(value) ? kEndless : std::max(best, value);
    }
    return best;
  }

  const KernelTable& table = kernels();
  const Tensor &centres, &scales;
  const int64_t rows, width, each, kept, panel;
  const float* const x;
  const bool own_codes;
  const int8_t* const codes;
  const float* const steps;
  std::unique_ptr<IntegerQueries> integers;
  std::unique_ptr<FloatQueries> floats;
};

// The best classes of all the ranges that one thread has taken.
class Searcher {
 public:
  explicit Searcher(const Search& search)
      : s_(search),
        heaps_(s_.rows * s_.kept, {-kEndless, INT64_MAX}),
        floors_(round_up(s_.rows, s_.panel), kEndless),
        last_(s_.rows, -1),
        wide_codes_(s_.integers && s_.panel > 1 ? kBlock * round_up(s_.width, 2) : 0),
        wide_centres_(s_.floats ? kBlock * s_.width : 0),
        spare_pairs_(64 * kPairsForOneScore * s_.rows * s_.kept) {
    std::fill_n(floors_.begin(), s_.rows, -kEndless);
  }

  void visit(int64_t first_class, int64_t end_class) {
    for (int64_t first = first_class * s_.each; first < end_class * s_.each; first += kBlock) {
      const int64_t count = std::min(kBlock, end_class * s_.each - first);
      spare_pairs_ += count * s_.rows;
      if (s_.integers && (s_.own_codes || spare_pairs_ > 0)) {
        const int64_t before = scored_;
        screen_codes(first, count);
        spare_pairs_ -= (scored_ - before) * s_.each * kPairsForOneScore;
      } else if (s_.floats) {
        screen_floats(first, count);
      } else {
        for (int64_t centre = first; centre < first + count; ++centre) {
          for (int64_t row = 0; row < s_.rows; ++row) consider(row, centre);
        }
      }
    }
  }

  // Each row's are a heap, with the worst in front.
  Found* best(int64_t row) { return heaps_.data() + row * s_.kept; }

  void offer(int64_t row, const Found& found) {
    Found *heap = best(row), *end = heap + s_.kept;
    if (!better(found, *heap)) return;
    std::pop_heap(heap, end, better);
    end[-1] = found;
    std::push_heap(heap, end, better);
    floors_[row] = heap->score;
  }

 private:
  // A row meets the centres of a class in a run, and scores the class once.
  void consider(int64_t row, int64_t centre) {
    const int64_t label = s_.each == 1 ? centre : centre / s_.each;
    if (std::exchange(last_[row], label) == label) return;
    ++scored_;
    offer(row, {s_.score(row, label), label});
  }

  void screen_codes(int64_t first, int64_t count) {
    const ScreeningKernels& kernels = s_.table.screening;
    const IntegerQueries& queries = *s_.integers;
    const int8_t* codes = s_.codes + first * s_.width;
    const int64_t even = round_up(s_.width, 2);
    for (int64_t i = 0; i < count; ++i) {
      factor_[i] = s_.scale(first + i) * (s_.steps ? s_.steps[first + i] : 1);
      reach_[i] = std::abs(factor_[i]);
      if (s_.panel > 1)
        kernels.widen_codes(codes + i * s_.width, s_.width, wide_codes_.data() + i * even);
    }
    for (int64_t row = 0; row < s_.rows; row += s_.panel) {
      const int16_t* x = queries.panels.data() + row * even;
      if (s_.panel == 1) {
        kernels.multiply_row(codes, count, s_.width, x, products_);
        for (int64_t i = 0; i < count; ++i) {
          const float estimate = factor_[i] * (queries.step[row] * products_[i]);
          if (!(estimate + reach_[i] * queries.slack[row] < floors_[row])) consider(row, first + i);
        }
      } else {
        kernels.multiply_codes(wide_codes_.data(), count, even / 2, x, products_);
        screen(queries, row, first, count);
      }
    }
  }

  void screen_floats(int64_t first, int64_t count) {
    const int64_t width = s_.width;
    const float* centres = wide_centres_.data();
    if (s_.centres.type == DType::kFloat16) {
      s_.table.Kernels<Float16>::widen(s_.centres.as<Float16>() + first * width, count * width,
                                       wide_centres_.data());
    } else if (count == kBlock) {
      centres = s_.centres.as<float>() + first * width;
    } else {  // the last tile would read past the end
      std::copy_n(s_.centres.as<float>() + first * width, count * width, wide_centres_.data());
    }
    for (int64_t i = 0; i < count; ++i) {
      const float* centre = centres + i * width;
      const float underflow = width * std::numeric_limits<float>::min();
      factor_[i] = s_.scale(first + i);
      reach_[i] = std::abs(factor_[i]) *
                  std::sqrt(s_.table.screening.dot_float(centre, centre, width) + underflow);
    }
    for (int64_t row = 0; row < s_.rows; row += s_.panel) {
      const float* x = s_.floats->panels.data() + row * width;
      s_.table.matrix.multiply({centres, width, 1, count, width, x, products_, s_.panel, nullptr});
      screen(*s_.floats, row, first, count);
    }
  }

  template <class Queries>
  void screen(const Queries& queries, int64_t row, int64_t first, int64_t count) {
    const int passed = s_.table.screening.screen(
        {products_, count, factor_, reach_, &queries.step[row], &queries.slack[row], &floors_[row]},
        places_);
    for (int i = 0; i < passed; ++i) {
      const int64_t own = row + places_[i] % s_.panel;
      if (own < s_.rows) consider(own, first + places_[i] / s_.panel);
    }
  }

  const Search& s_;
  std::vector<Found> heaps_;
  std::vector<float> floors_;
  std::vector<int64_t> last_;
  std::vector<int16_t> wide_codes_;
  std::vector<float> wide_centres_;
  int64_t spare_pairs_, scored_ = 0;  // the first allowance covers the rise of the floors
  alignas(64) float products_[kBlock * kMaxPanel];
  float factor_[kBlock], reach_[kBlock];
  int32_t places_[kBlock * kMaxPanel];
};

// A range takes a searcher that is idle, whose floors are already high, or else a new one.
std::unique_ptr<Searcher> search_all(const Search& search, const Context& context) {
  std::mutex mutex;
  std::vector<std::unique_ptr<Searcher>> idle;
  std::atomic<bool> exhausted{false};
  const auto take = [&] {
    const std::lock_guard lock(mutex);
    if (idle.empty()) return std::make_unique<Searcher>(search);
    auto searcher = std::move(idle.back());
    idle.pop_back();
    return searcher;
  };
  const int64_t classes = search.centres.shape[0] / search.each;
  const int64_t work = kBlock * search.each * search.width * ceil_div(search.rows, 8);
  parallel_ranges(context, ceil_div(classes, kBlock), work, [&](int64_t begin, int64_t end) {
    try {
      auto searcher = take();
      searcher->visit(begin * kBlock, std::min(end * kBlock, classes));
      const std::lock_guard lock(mutex);
      idle.push_back(std::move(searcher));
    } catch (const std::bad_alloc&) {
      exhausted = true;
    }
  });
  if (exhausted) throw std::bad_alloc();
  auto all = take();
  for (const auto& other : idle) {
    for (int64_t row = 0; row < search.rows; ++row) {
      for (int64_t i = 0; i < search.kept; ++i) all->offer(row, other->best(row)[i]);
    }
  }
  return all;
}

}  // namespace

void top_classes(const Call& call, const Context& context) {
  const int64_t rows = call.in[kEmbedding].shape[0], width = call.in[kEmbedding].shape[1];
  const int64_t k = call.integer(kCount);
  const int64_t fitting = std::min(kQueryValues / std::max<int64_t>(width, 1), kMostKept / k);
  const int64_t step = std::max<int64_t>(fitting / kMaxPanel, 1) * kMaxPanel;
  for (int64_t first = 0; first < rows; first += step) {
    const Search search(call, first, std::min(step, rows - first));
    const auto searcher = search_all(search, context);
    for (int64_t row = 0; row < search.rows; ++row) {
      Found* best = searcher->best(row);
      std::sort_heap(best, best + search.kept, better);
      for (int64_t i = 0, at = (first + row) * k; i < k; ++i, ++at) {
        const bool found = i < search.kept;
        call.out[kScores].as<float>()[at] = found ? best[i].score : -kEndless;
        call.out[kClasses].as<int64_t>()[at] =
            found ? best[i].label + call.integer(kFirstClass) : -1;
      }
    }
  }
}

}  // namespace arctune::cpu
