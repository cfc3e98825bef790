#include <charconv>

#include "learner/driver.h"

struct ArctuneLearner : arctune::learner::Driver {
  using Driver::Driver;
};

namespace {

using namespace arctune;
using namespace arctune::learner;

template <class Body>
const char* guarded(Body body) noexcept {
  thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const std::bad_alloc&) {
    return "Out of memory.";
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  } catch (...) {  // from a progress function
    return "An exception of an unknown type was thrown.";
  }
}

Driver& opened(ArctuneLearner* learner) {
  if (!learner) fail("The learner is not open.");
  return *learner;
}

Inputs listed(const ArctuneInput* inputs, int32_t count) {
  return inputs && count > 0 ? Inputs(inputs, inputs + count) : Inputs();
}

int gpu_of(std::string_view device) {
  if (device == "cpu") return -1;
  if (device == "cuda") return 0;
  int gpu = -1;
  const char* end = device.data() + device.size();
  if (device.substr(0, 5) != "cuda:" || std::from_chars(device.data() + 5, end, gpu).ptr != end ||
      gpu < 0) {
    fail("The device must be cpu, cuda or cuda:N, not '", device, "'.");
  }
  return gpu;
}

}  // namespace

const char* arctune_learner_open(const OrtApiBase* runtime, const char* bundle, const char* state,
                                 const ArctuneLearnerOptions* options, ArctuneLearner** learner) {
  return guarded([&] {
    if (learner) *learner = nullptr;
    if (!learner || !bundle || !*bundle)
      fail("Give a bundle's folder, and a place for the learner.");
    const ArctuneLearnerOptions own = options ? *options : ArctuneLearnerOptions{};
    if (own.threads < 0) fail("threads must be at least 0, not ", own.threads, ".");
    const Placement placement{gpu_of(own.device ? own.device : "cpu"), own.threads, !own.stock_ops};
    const auto* base = reinterpret_cast<const ort::ApiBase*>(runtime);
    *learner = new ArctuneLearner(base, bundle, state ? state : "", placement);
  });
}

void arctune_learner_close(ArctuneLearner* learner) { delete learner; }

const char* arctune_learner_predict(ArctuneLearner* learner, const ArctuneInput* inputs,
                                    int32_t input_count, int32_t top, ArctuneGuess* guesses) {
  return guarded([&] { opened(learner).predict(listed(inputs, input_count), top, guesses); });
}

const char* arctune_learner_add(ArctuneLearner* learner, const ArctuneInput* inputs,
                                int32_t input_count, const char* const* labels) {
  return guarded([&] { opened(learner).add(listed(inputs, input_count), labels); });
}

const char* arctune_learner_remove(ArctuneLearner* learner, const char* name) {
  return guarded([&] { opened(learner).remove(name ? name : ""); });
}

const char* arctune_learner_train(ArctuneLearner* learner, ArctuneProgress progress,
                                  void* context) {
  return guarded([&] { opened(learner).train(progress, context); });
}

const char* arctune_learner_save(ArctuneLearner* learner) {
  return guarded([&] { opened(learner).save(); });
}

int64_t arctune_learner_classes(ArctuneLearner* learner, const char** names, int64_t most) {
  if (!learner) return 0;
  const auto state = learner->current();
  int64_t count = 0;
  for (const char* name : state->slots) {
    if (*name && names && count < most) names[count] = name;
    count += *name != '\0';
  }
  return count;
}

int64_t arctune_learner_examples(ArctuneLearner* learner) {
  return learner ? learner->current()->examples : 0;
}
