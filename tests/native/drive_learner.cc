// Drives the learner for tests/device/test_native.py.
// usage: drive_learner LIBONNXRUNTIME BUNDLE STATE DEVICE STOCK_OPS COMMAND...
// A command that fails prints its error, and the next one runs.
#include <dlfcn.h>

#include <arctune_learner.hpp>
#include <atomic>
#include <fstream>
#include <iostream>
#include <iterator>
#include <list>
#include <sstream>
#include <thread>

namespace {

using arctune::Input;
using arctune::Learner;
using Names = std::vector<std::string>;

Names split(const std::string& list) {
  std::istringstream items(list);
  Names names;
  for (std::string name; std::getline(items, name, ',');) names.push_back(name);
  return names;
}

std::string predicted(const Learner& learner, const std::vector<Input>& inputs, int top) {
  std::ostringstream out;
  out.precision(9);
  for (const arctune::Prediction& row : learner.predict(inputs, top)) {
    out << "row," << row.accepted;
    for (size_t i = 0; i < row.classes.size(); ++i)
      out << "," << row.classes[i] << "," << row.scores[i];
    out << "\n";
  }
  return out.str();
}

// Other threads predict and save while one trains, and must see the old state or the new.
void race(Learner& learner, const std::vector<Input>& inputs) {
  const std::string before = predicted(learner, inputs, 2);
  std::atomic<bool> running{true};
  std::atomic<int> predictions{0}, saves{0};
  Names seen[2];
  std::vector<std::thread> threads;
  for (Names& own : seen) {
    threads.emplace_back([&] {
      for (; running; ++predictions) own.push_back(predicted(learner, inputs, 2));
      own.push_back(predicted(learner, inputs, 2));
    });
  }
  threads.emplace_back([&] {
    for (; running; ++saves) learner.save(), learner.classes();
  });
  learner.train([&](int64_t done, int64_t steps, float) {
    const int predictions_before = predictions, saves_before = saves;
    while (done == steps / 2 &&
           (predictions < predictions_before + 4 || saves < saves_before + 2)) {
      std::this_thread::yield();
    }
    return false;
  });
  running = false;
  for (std::thread& thread : threads) thread.join();
  const std::string after = predicted(learner, inputs, 2);
  int counts[3] = {};
  for (const Names& own : seen) {
    for (const std::string& result : own) ++counts[result == before ? 0 : result == after ? 1 : 2];
  }
  std::cout << "race," << counts[0] << "," << counts[1] << "," << counts[2] << "\n";
}

// Each thread makes a class of one row, trains, and removes it.
void crowd(Learner& learner, const std::vector<Input>& inputs) {
  std::vector<std::thread> threads;
  for (const int number : {0, 1}) {
    threads.emplace_back([&, number] {
      const int64_t width = inputs[0].shape[1];
      const std::string name = std::to_string(number);
      const Input row(static_cast<const float*>(inputs[0].data) + number * width, {1, width});
      learner.add({row}, {name});
      learner.predict(inputs);
      learner.train();
      learner.remove(name);
    });
  }
  for (std::thread& thread : threads) thread.join();
}

// What the C++ wrapper cannot pass.
void pass_nulls(ArctuneLearner* learner, const Input& given) {
  const int64_t negative[] = {1, -1}, huge[] = {int64_t{1} << 62, 16};
  const ArctuneInput good{nullptr, given.data, given.type, 2, given.shape.data()};
  const std::vector<const char*> no_labels(given.shape[0]);
  std::vector<ArctuneGuess> guesses(given.shape[0]);
  const auto report = [](const char* error) { std::cout << (error ? "refused" : "taken") << "\n"; };
  for (const ArctuneInput& bad : {ArctuneInput{nullptr, nullptr, 1, 2, good.shape},
                                  {nullptr, good.data, 1, 2, nullptr},
                                  {nullptr, good.data, 1, 0, good.shape},
                                  {nullptr, good.data, 8, 2, good.shape},
                                  {nullptr, good.data, 99, 2, good.shape},
                                  {nullptr, good.data, 1, 2, negative},
                                  {nullptr, good.data, 1, 2, huge}}) {
    report(arctune_learner_predict(learner, &bad, 1, 1, guesses.data()));
  }
  report(arctune_learner_predict(learner, nullptr, 1, 1, guesses.data()));
  report(arctune_learner_predict(learner, &good, 1, 1, nullptr));
  report(arctune_learner_predict(nullptr, &good, 1, 1, guesses.data()));
  report(arctune_learner_add(learner, &good, 1, nullptr));
  report(arctune_learner_add(learner, &good, 1, no_labels.data()));
  report(arctune_learner_remove(learner, nullptr));
  report(arctune_learner_train(
      learner, [](void*, int64_t, int64_t, float) -> int32_t { throw 1; }, nullptr));
  report(arctune_learner_open(nullptr, ".", nullptr, nullptr, &learner));
  arctune_learner_close(nullptr);
}

}  // namespace

int main(int argc, char** argv) try {
  void* runtime = argc > 5 ? dlopen(argv[1], RTLD_NOW) : nullptr;
  if (!runtime) throw std::logic_error(argc > 5 ? dlerror() : "too few arguments");
  const auto base = reinterpret_cast<const OrtApiBase* (*)()>(dlsym(runtime, "OrtGetApiBase"));
  // One thread: ThreadSanitizer cannot see how the runtime's own threads wait for each other.
  Learner learner(base(), argv[2], argv[3], {argv[4], 1, std::stoi(argv[5])});

  std::list<std::string> buffers;
  std::vector<Input> inputs;
  for (int i = 6; i < argc;) try {
      const auto next = [&] { return std::string(i < argc ? argv[i++] : ""); };
      const std::string command = next();
      if (command == "input") {  // NAME TYPE SIZES FILE
        Input& input = inputs.emplace_back(nullptr, 0, std::vector<int64_t>(), next());
        input.type = std::stoi(next());
        for (const std::string& size : split(next())) input.shape.push_back(std::stoll(size));
        std::ifstream file(next(), std::ios::binary);
        input.data =
            buffers.emplace_back(std::istreambuf_iterator(file), std::istreambuf_iterator<char>())
                .data();
      } else if (command == "clear") {
        inputs.clear();
      } else if (command == "predict") {
        std::cout << predicted(learner, inputs, std::stoi(next()));
      } else if (command == "add") {
        learner.add(inputs, split(next()));
      } else if (command == "remove") {
        learner.remove(next());
      } else if (command == "train") {
        learner.train(
            [](auto, auto, float loss) { return !(std::cout << "loss," << loss << "\n"); });
      } else if (command == "cancel") {
        std::cout << "finished," << learner.train([](auto done, auto...) { return done == 3; })
                  << "\n";
      } else if (command == "reenter") {
        learner.train([&](auto...) { return learner.train(); });
      } else if (command == "save") {
        learner.save();
      } else if (command == "rival") {  // another learner of the same file removes a class
        Learner rival(base(), argv[2], argv[3], {argv[4], 1, 0});
        rival.remove(next());
        rival.save();
      } else if (command == "say") {
        std::cout << next() << std::endl;
      } else if (command == "count") {
        std::cout << "count," << learner.classes().size() << "," << learner.examples() << "\n";
      } else if (command == "race") {
        race(learner, inputs);
      } else if (command == "crowd") {
        crowd(learner, inputs);
      } else if (command == "nulls") {
        pass_nulls(learner.get(), inputs.at(0));
      } else {
        throw std::logic_error("no command " + command);
      }
    } catch (const std::runtime_error& error) {
      std::cout << "error," << error.what() << "\n";
    }
} catch (const std::runtime_error& error) {
  std::cout << "error," << error.what() << "\n";
}
