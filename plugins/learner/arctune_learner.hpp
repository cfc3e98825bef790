// arctune_learner.h for C++17, where errors are std::runtime_error.
#ifndef ARCTUNE_LEARNER_HPP_
#define ARCTUNE_LEARNER_HPP_

#include <algorithm>
#include <exception>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "arctune_learner.h"

namespace arctune {

// Points at the caller's values. The shape's first size counts the rows.
struct Input {
  Input(const float* values, std::vector<int64_t> sizes, std::string input = "")
      : Input(values, 1, std::move(sizes), std::move(input)) {}
  Input(const uint8_t* values, std::vector<int64_t> sizes, std::string input = "")
      : Input(values, 2, std::move(sizes), std::move(input)) {}
  Input(const int64_t* values, std::vector<int64_t> sizes, std::string input = "")
      : Input(values, 7, std::move(sizes), std::move(input)) {}
  Input(const void* values, int32_t onnx_type, std::vector<int64_t> sizes, std::string input)
      : data(values), type(onnx_type), shape(std::move(sizes)), name(std::move(input)) {}

  const void* data;
  int32_t type;
  std::vector<int64_t> shape;
  std::string name;
};

struct Prediction {
  std::vector<std::string> classes;  // the best first
  std::vector<float> scores;
  bool accepted = false;
};

class Learner {
 public:
  // Hears the steps done, all the steps, and the loss. True cancels.
  using Progress = std::function<bool(int64_t, int64_t, float)>;

  Learner(const OrtApiBase* runtime, const std::string& bundle, const std::string& state = "",
          const ArctuneLearnerOptions& options = {}) {
    ArctuneLearner* opened = nullptr;
    check(arctune_learner_open(runtime, bundle.c_str(), or_null(state), &options, &opened));
    learner_.reset(opened);
  }

  std::vector<Prediction> predict(const std::vector<Input>& inputs, int32_t top = 1) const {
    const auto views = view(inputs);
    top = std::min<int64_t>(top, std::max<int64_t>(arctune_learner_classes(get(), nullptr, 0), 1));
    std::vector<Prediction> found(rows(inputs));
    std::vector<ArctuneGuess> guesses(found.size() * std::max(top, 0));
    check(arctune_learner_predict(get(), views.data(), views.size(), top, guesses.data()));
    for (size_t i = 0; i < guesses.size(); ++i) {
      if (!guesses[i].name) continue;
      Prediction& row = found[i / top];
      row.classes.push_back(guesses[i].name);
      row.scores.push_back(guesses[i].score);
      row.accepted = row.accepted || guesses[i].accepted;
    }
    return found;
  }

  void add(const std::vector<Input>& inputs, const std::vector<std::string>& labels) {
    if (labels.size() != rows(inputs)) throw std::runtime_error("Give one label for each row.");
    std::vector<const char*> names;
    for (const std::string& label : labels) names.push_back(whole(label));
    const auto views = view(inputs);
    check(arctune_learner_add(get(), views.data(), views.size(), names.data()));
  }

  void remove(const std::string& name) { check(arctune_learner_remove(get(), whole(name))); }

  // Returns whether the training finished. An exception from `progress` cancels it, and passes on.
  bool train(const Progress& progress = nullptr) {
    struct Call {
      const Progress& progress;
      bool cancelled;
      std::exception_ptr error;
    } call{progress, false, nullptr};
    const auto report = [](void* context, int64_t done, int64_t steps, float loss) -> int32_t {
      Call& own = *static_cast<Call*>(context);
      try {
        return own.cancelled = own.progress && own.progress(done, steps, loss);
      } catch (...) {
        own.error = std::current_exception();
        return 1;
      }
    };
    check(arctune_learner_train(get(), report, &call));
    if (call.error) std::rethrow_exception(call.error);
    return !call.cancelled;
  }

  void save() const { check(arctune_learner_save(get())); }

  std::vector<std::string> classes() const {
    for (std::vector<const char*> names;;) {
      const size_t count = arctune_learner_classes(get(), names.data(), names.size());
      if (count <= names.size()) return {names.begin(), names.begin() + count};
      names.resize(count);
    }
  }

  int64_t examples() const { return arctune_learner_examples(get()); }

  ArctuneLearner* get() const { return learner_.get(); }

 private:
  static void check(const char* error) {
    if (error) throw std::runtime_error(error);
  }

  static const char* or_null(const std::string& text) {
    return text.empty() ? nullptr : text.c_str();
  }

  static const char* whole(const std::string& name) {
    if (name.find('\0') != name.npos) throw std::runtime_error("A class's name has a zero byte.");
    return name.c_str();
  }

  static size_t rows(const std::vector<Input>& inputs) {
    return inputs.empty() || inputs[0].shape.empty() ? 0 : std::max<int64_t>(inputs[0].shape[0], 0);
  }

  static std::vector<ArctuneInput> view(const std::vector<Input>& inputs) {
    std::vector<ArctuneInput> views;
    for (const Input& input : inputs) {
      const auto rank = static_cast<int32_t>(input.shape.size());
      views.push_back({or_null(input.name), input.data, input.type, rank, input.shape.data()});
    }
    return views;
  }

  std::unique_ptr<ArctuneLearner, void (*)(ArctuneLearner*)> learner_{nullptr,
                                                                      arctune_learner_close};
};

}  // namespace arctune

#endif  // ARCTUNE_LEARNER_HPP_
