// Classifies feature vectors, and learns from its user's corrections across restarts.
// usage: corrections BUNDLE STATE
//
// Each line of the input is one of:
//   0.5 -1 2.25    a vector to classify
//   is NAME        the class of the last vector, which may be a new one
//   forget NAME    a class to remove
#include <onnxruntime_c_api.h>

#include <arctune_learner.hpp>
#include <atomic>
#include <cstdlib>
#include <iostream>
#include <sstream>
#include <thread>

// Trains and saves on a thread of its own, while the learner goes on predicting.
class Background {
 public:
  explicit Background(arctune::Learner& learner) : learner_(learner) {}
  ~Background() { wait(); }

  // A change would wait for the training, which it outdates anyway. So that starts again.
  void change(const std::function<void()>& apply) {
    cancelled_ = true;
    wait();
    try {
      apply();
      learner_.save();
    } catch (...) {
      start();
      throw;
    }
    start();
  }

 private:
  void start() {
    cancelled_ = false;
    thread_ = std::thread([this] {
      try {
        if (learner_.train([this](auto...) { return cancelled_.load(); })) learner_.save();
      } catch (const std::exception& error) {
        std::cerr << error.what() << "\n";
      }
    });
  }

  void wait() {
    if (thread_.joinable()) thread_.join();
  }

  arctune::Learner& learner_;
  std::atomic<bool> cancelled_{false};
  std::thread thread_;
};

std::vector<float> parse(const std::string& line) {
  std::istringstream words(line);
  std::vector<float> values;
  while (!(words >> std::ws).eof()) {
    if (!(words >> values.emplace_back())) throw std::runtime_error("Not a vector: " + line);
    if (words.eof()) break;
  }
  return values;
}

arctune::Input one_row(const std::vector<float>& values) {
  if (values.empty()) throw std::runtime_error("Give a vector first.");
  return {values.data(), {1, static_cast<int64_t>(values.size())}};
}

int main(int argc, char** argv) try {
  if (argc != 3) throw std::runtime_error("usage: corrections BUNDLE STATE");
  setenv("ORT_DISABLE_TELEMETRY", "1", 0);
  arctune::Learner learner(OrtGetApiBase(), argv[1], argv[2]);
  Background background(learner);

  std::vector<float> last;
  for (std::string line; std::getline(std::cin >> std::ws, line);) {
    line.erase(line.find_last_not_of(" \t\r") + 1);
    try {
      if (line.rfind("is ", 0) == 0) {
        background.change([&] { learner.add({one_row(last)}, {line.substr(3)}); });
      } else if (line.rfind("forget ", 0) == 0) {
        background.change([&] { learner.remove(line.substr(7)); });
      } else {
        last.clear();  // a correction must not fall on an earlier vector
        last = parse(line);
        const arctune::Prediction found = learner.predict({one_row(last)})[0];
        std::cout << (found.accepted ? found.classes[0] : "unknown") << std::endl;
      }
    } catch (const std::runtime_error& error) {
      std::cerr << error.what() << "\n";
    }
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
